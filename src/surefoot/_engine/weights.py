"""Where a run's files keep the weights, and loading them into a model."""

from torch import nn

from surefoot._stored import Stored
from surefoot.errors import InputError

MODEL_PREFIX = "model/"
OPTIMIZER_PREFIX = "optimizer/"


def restore_weights(model: nn.Module, stored: Stored) -> None:
    """Give `model` the weights in a model file, a checkpoint or a stopped batch."""
    weights = stored.tensors if stored.kind == "model" else stored.under(MODEL_PREFIX)
    wanted = {key: value.shape for key, value in model.state_dict().items()}
    if misfits := wanted.items() ^ {key: value.shape for key, value in weights.items()}.items():
        problem = f"does not fit {stored.header['model']}: {min(misfits)[0]} is missing, extra or misshapen"
        raise InputError(problem, source=stored.path)
    model.load_state_dict(weights)
