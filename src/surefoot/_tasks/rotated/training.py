"""Rotated detection as the trainer sees it."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from surefoot._engine.scores import Scores
from surefoot._engine.task import Gallery
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World
from surefoot._tasks.checking import open_and_check, open_checked
from surefoot._tasks.facts import data_fact, model_fact
from surefoot._tasks.fine_tuning import start_from, starting_run
from surefoot._tasks.pixels import Normalizer
from surefoot._tasks.rotated.crops import TrainingCrops
from surefoot._tasks.rotated.evaluation import evaluate
from surefoot._tasks.rotated.gallery import make_gallery
from surefoot._tasks.rotated.inference import Inference
from surefoot._tasks.rotated.objective import RotatedObjective
from surefoot._tasks.rotated.settings import RotatedSettings
from surefoot.models import create_model

NAME = "rotated"
_ARCHITECTURE = ("width", "head_width", "anchor_size")
_MODEL_OPTIONS = ("backbone", "freeze", *_ARCHITECTURE, "proposals", "samples")


class RotatedTask:
    """Checks the dataset, and builds the model for its classes.

    Args:
        stored_options: Those of the checkpoint that will be loaded, which makes pretrained weights needless.
    """

    def __init__(
        self,
        model_name: str,
        data: Path,
        format: str | None,
        settings: RotatedSettings,
        stored_options: dict[str, Any] | None,
        world: World,
        terminal: Terminal,
    ) -> None:
        start = None if stored_options else starting_run(settings.pretrained, model_name, terminal)
        if start:
            stored_options = start.header["options"]
            settings = replace(settings, **{name: stored_options[name] for name in _ARCHITECTURE})
        self.dataset, report = open_checked(partial(open_and_check, NAME), data, format, terminal)
        settings = settings.for_images(report.median_size, report.object_sides[-1])
        source = self.dataset._cached(cache) if (cache := settings.cache("decoded")) else self.dataset
        self.data = TrainingCrops(source.split("train"), settings)
        self.settings, self.world, self._model_name = settings.for_epoch_of(len(self.data)), world, model_name
        self._has_val = any(not sample.difficult.all() for sample in self.dataset.splits.get("val", ()))
        if not self._has_val:
            terminal.warn("there are no val objects to score: use `surefoot eval --split train` afterwards")

        torch.manual_seed(settings.seed)
        asked = {name: value for name in _MODEL_OPTIONS if (value := getattr(settings, name)) is not None}
        options = stored_options or {"pretrained": settings.pretrained}
        self.model = create_model(model_name, len(self.dataset.classes), **(options | asked))
        if start:
            start_from(start, self.model, self.dataset.classes, r"head\.(classify|regress)\.", terminal)
        self.model.to(world.device, memory_format=torch.channels_last)
        self.objective = RotatedObjective(world.device)
        self._normalize = Normalizer(world.device)
        self._inference = Inference(self.model, self._normalize, settings, world.device)

    def description(self) -> dict[str, Any]:
        return {
            "task": NAME,
            "model": self._model_name,
            "options": self.model.options,
            "classes": self.dataset.classes,
            "mean": self._normalize.mean,
            "std": self._normalize.std,
        }

    def facts(self) -> dict[str, str]:
        settings, dataset = self.settings, self.dataset
        assert settings.crop
        resized = "" if settings.factor == 1 else f", from images resized by {settings.factor:g}"
        return {
            "Model": model_fact(self._model_name, self.model, settings.pretrained),
            "Data": data_fact(dataset),
            "Crops": f"{len(self.data):,} an epoch, of {settings.crop[0]} x {settings.crop[1]}{resized}",
        }

    def lr_scale(self, parameter_name: str) -> float:
        pretrained = self.settings.pretrained and parameter_name.startswith("backbone.")
        return self.settings.pretrained_lr_scale if pretrained else 1.0

    def validate(self) -> Scores | None:
        return evaluate(self._inference, self.dataset, "val", self.world) if self._has_val else None

    def gallery(self) -> Gallery:
        return make_gallery(self._inference, self.dataset, "val" if self._has_val else "train")
