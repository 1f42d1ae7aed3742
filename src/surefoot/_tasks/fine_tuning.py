"""Starting a run from the weights of another, which `pretrained` names."""

import re
from collections.abc import Sequence

from torch import nn

from surefoot._engine.run_folder import load_weights
from surefoot._engine.terminal import Terminal
from surefoot._engine.weights import MODEL_PREFIX
from surefoot._files import user_path
from surefoot._stored import Stored, is_stored
from surefoot.errors import InputError
from surefoot.models._pretrained import misfit_error, misfits
from surefoot.models._spec import model_spec

_OPTIONAL = "auxiliary_heads."


def starting_run(pretrained: str | None, model: str, terminal: Terminal) -> Stored | None:
    """None if `pretrained` names nothing, or a backbone's weights."""
    if not pretrained:
        return None
    path = user_path(pretrained)
    if "pretrained" in model_spec(model).options and not (path.is_dir() or is_stored(path)):
        return None
    if not path.exists():
        hint = f"{model} has no backbone to download: give the folder of one of its runs."
        raise InputError("does not exist", source=pretrained, argument="pretrained", hint=hint)
    start = load_weights(path, terminal.warn)
    if (other := start.header["model"]) != model:
        hint = f"Train {other}, or start from a run of {model}."
        raise InputError(f"holds {other}, not {model}", source=pretrained, argument="pretrained", hint=hint)
    return start


def start_from(
    start: Stored, model: nn.Module, classes: Sequence[str], class_layers: str, terminal: Terminal
) -> None:
    """Copy the weights. Those whose names match `class_layers` stay as they are unless the classes agree."""
    weights = start.tensors if start.kind == "model" else start.under(MODEL_PREFIX)
    own = model.state_dict()
    fresh = {key for key in own.keys() ^ weights.keys() if key.startswith(_OPTIONAL)}
    if [name.casefold() for name in classes] != [name.casefold() for name in start.header["classes"]]:
        terminal.say(f"{start.path} has other classes, so the last layers start afresh.")
        fresh |= {key for key in own if re.match(class_layers, key)}
    given, wanted = ({key: each[key] for key in each if key not in fresh} for each in (weights, own))
    if faults := misfits(given, wanted):
        hint = "Leave out backbone: the run decides it."
        raise misfit_error(str(start.path), f"this {start.header['model']}", faults, hint)
    model.load_state_dict(own | given)
