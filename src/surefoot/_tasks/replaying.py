"""Replaying the batch that stopped a training run, whatever the task."""

import torch

from surefoot._engine.overrides import override
from surefoot._engine.replaying import fault_in_step, weights_for
from surefoot._engine.weights import restore_weights
from surefoot._engine.world import World
from surefoot._guard.block import guard
from surefoot._guard.replay import Replayed, understanding
from surefoot._stored import Stored
from surefoot._tasks.jobs import kind_named
from surefoot.errors import _unknown_name
from surefoot.models import create_model


def replay_batch(batch: Stored, device: torch.device) -> Replayed:
    header, world = batch.header, World(device)
    with understanding(batch.path):
        kind, name, step = kind_named(header["task"], batch.path), header["model"], header["step"]
        if name not in kind.recipes:
            raise _unknown_name("model", name, kind.recipes, str(batch.path))
        settings = override(kind.recipes[name], header["settings"], str(batch.path))
        torch.manual_seed(settings.seed)
        # Whatever the file says, no other file is opened and nothing is downloaded.
        model = create_model(name, len(header["classes"]), **{**header["options"], "pretrained": None})
        if weights := weights_for(batch):
            restore_weights(model, weights)
        model.to(device)
        objective = kind.objective(model, settings, header, world)
        facts = {
            "Recorded": header["error"],
            "Step": f"{step:,} of {name}",
            "Samples": ", ".join(dict.fromkeys(header["samples"])),
            "Weights": weights.path.name if weights else "new ones: no earlier checkpoint is beside it",
        }
        with guard():
            fault = fault_in_step(batch, model, objective, settings, world)

    if weights and (weights is batch or weights.header["step"] == step - 1):
        otherwise = (
            "These are the weights that the step had, so it may need the same device, or all the ranks."
        )
    else:
        otherwise = (
            "The batch is sound, so look at the weights, which are not those that the step had. "
            "To save those, train again with --resume --checkpoint-every 1."
        )
    return Replayed(facts, fault, otherwise)
