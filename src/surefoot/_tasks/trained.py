"""A run's model and settings, as `eval` and `predict` need them."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch

from surefoot._engine.overrides import override, setting_name
from surefoot._engine.weights import restore_weights
from surefoot._stored import Stored
from surefoot.errors import InputError
from surefoot.models import create_model


def trained_settings(kind: type, stored: Stored, overrides: Mapping[str, object]) -> Any:
    """A `kind` of settings, with the run's values but for `overrides`. Newer ones keep their defaults."""
    names = {field.name for field in fields(kind)}
    for name in map(setting_name, overrides):
        if name in stored.header["settings"] and name not in names:
            hint = f"Leave it out. A trained run can change: {', '.join(sorted(names))}."
            raise InputError(f"{name} can be set only in training", argument=name, hint=hint)
    trained = {name: value for name, value in stored.header["settings"].items() if name in names}
    return override(kind(), {**trained, **overrides})


def trained_model(stored: Stored, device: torch.device, **changed_options: object) -> Any:
    header = stored.header
    model = create_model(header["model"], len(header["classes"]), **(header["options"] | changed_options))
    restore_weights(model, stored)
    return model.eval().to(device, memory_format=torch.channels_last)
