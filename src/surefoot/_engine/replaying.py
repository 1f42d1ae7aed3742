"""Taking a stopped run's last step again, from the batch that it saved."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from surefoot._engine.inspector import Inspector, sample_at_fault
from surefoot._engine.optimizer import Optimizer
from surefoot._engine.run_folder import RunFolder
from surefoot._engine.settings import TrainSettings
from surefoot._engine.stepper import Stepper, seed_step
from surefoot._engine.task import Objective
from surefoot._engine.weights import MODEL_PREFIX
from surefoot._engine.world import World
from surefoot._runtime.checks import deferred_checks
from surefoot._runtime.internals import tree_leaves
from surefoot._stored import Stored, load_tensors
from surefoot.errors import InputError


def weights_for(batch: Stored) -> Stored | None:
    """The batch itself if it has weights, or else the newest earlier checkpoint of its model beside it."""
    if batch.under(MODEL_PREFIX):
        return batch
    for path in RunFolder(batch.path.parent).checkpoints():
        try:
            checkpoint = load_tensors(path, "checkpoint")
        except InputError:
            continue
        same = all(checkpoint.header[key] == batch.header[key] for key in ("model", "options", "classes"))
        if same and checkpoint.header["step"] < batch.header["step"]:
            return checkpoint
    return None


def fault_in_step(
    batch: Stored, model: nn.Module, objective: Objective, settings: TrainSettings, world: World
) -> InputError | None:
    """What the trainer's own checks find in one step, which leaves the weights as they are."""
    settings = replace(settings, cuda_graph=False)
    stepper = Stepper(model.train(), objective, Optimizer(model, settings, lambda _: 1.0), settings, world)
    inputs = {name: value for name, value in batch.tensors.items() if not name.startswith(MODEL_PREFIX)}
    seed_step(settings.seed, batch.header["step"] - 1, world.device)
    with _watching_outputs(model) as not_finite:
        try:
            with deferred_checks() as checks:
                inspector = Inspector(checks, lambda _step, _batch, error: error)
                values = stepper(inputs, rate=0.0)
                inspector.add(batch.header["step"], inputs, stepper.names, values)
                list(inspector.passed(everything=True))
            _require_finite_buffers(model)
        except InputError as error:
            lines = [
                error.hint,
                *(f"The first module to return NaN or infinity is {name}." for name in not_finite),
                *sample_at_fault(error, batch.header["samples"]),
            ]
            error.hint = "\n  ".join(filter(None, lines))
            return error
    return None


def _require_finite_buffers(model: nn.Module) -> None:
    for name, value in model.named_buffers():
        if not value.isfinite().all():
            raise InputError(f"{name} is not finite")


@contextmanager
def _watching_outputs(model: nn.Module) -> Iterator[list[str]]:
    """Yields a list that gets the name of the first module to return NaN or infinity."""
    first: list[str] = []

    def look(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        tensors = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
        if not first and not all(tensor.isfinite().all() for tensor in tensors):
            first.append(name or "the model")

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(look, name)))
        yield first
