"""LiDAR detection as the trainer sees it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from surefoot._engine.scores import Scores
from surefoot._engine.task import Gallery
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World
from surefoot._stored import Stored
from surefoot._tasks.checking import open_checked
from surefoot._tasks.facts import data_fact, model_fact
from surefoot._tasks.fine_tuning import start_from, starting_run
from surefoot._tasks.lidar.evaluation import Evaluation, has_objects
from surefoot._tasks.lidar.fitting import Fitter, pivot_of
from surefoot._tasks.lidar.gallery import make_gallery
from surefoot._tasks.lidar.inference import Inference
from surefoot._tasks.lidar.objective import LidarObjective
from surefoot._tasks.lidar.scenes import TrainingScenes
from surefoot._tasks.lidar.settings import LidarSettings
from surefoot.data._lidar.augment import Augmentation, ObjectDatabase
from surefoot.data._lidar.checking import check
from surefoot.data._registry import read_dataset
from surefoot.models import create_model

NAME = "lidar"


class LidarTask:
    """Checks the dataset, and builds the model for its classes, range and sizes."""

    def __init__(
        self,
        model_name: str,
        data: Path,
        format: str | None,
        settings: LidarSettings,
        stored_options: dict[str, Any] | None,
        world: World,
        terminal: Terminal,
    ) -> None:
        start = None if stored_options else starting_run(settings.pretrained, model_name, terminal)
        dataset, self._report = open_checked(_open_and_check, data, format, terminal)
        if start:
            settings = _inherited(settings, start, dataset.classes)
        self.dataset = dataset = dataset._with_classes(dataset.choose_classes(settings.classes))
        self._frames = dataset.split(settings.train_split)
        fitter = Fitter(self._frames, dataset.classes, self._report, dataset.defaults)
        self.settings, self.world, self._model_name = (
            fitter.settings(settings, terminal.warn),
            world,
            model_name,
        )

        torch.manual_seed(settings.seed)
        options = fitter.model_options(self.settings, stored_options)
        if start and list(dataset.classes) == start.header["classes"] and settings.fit_anchors == "auto":
            options["anchors"] = start.header["options"]["anchors"]  # The head's boxes are relative to them.
        self.model = create_model(model_name, len(dataset.classes), **options)
        if start:
            start_from(start, self.model, dataset.classes, r"head\.", terminal)
        self.model.to(world.device, memory_format=torch.channels_last)
        self.objective = LidarObjective()
        self._inference = Inference(self.model, dataset.classes, self.settings, world)
        self._evaluation = None
        if has_objects(dataset.splits.get("val", ())):
            self._evaluation = Evaluation(self._inference, dataset, "val", terminal.warn)
        else:
            terminal.warn("there are no val objects to score: use `surefoot eval --split train` afterwards")
        self.data = self._scenes(terminal)

    def _scenes(self, terminal: Terminal) -> TrainingScenes:
        settings, bounds, database = self.settings, self.model.point_range, None
        paste = settings.paste * (len(self.dataset.classes) // len(settings.paste))
        if any(paste):
            with terminal.bar("Cutting out objects") as progress:
                database = ObjectDatabase.build(self._frames, settings.cache("objects"), progress=progress)
        how = Augmentation(bounds, paste, settings.flip, settings.rotate, settings.scale, pivot_of(bounds))
        return TrainingScenes(self._frames, how, database, self._report)

    def description(self) -> dict[str, Any]:
        return {
            "task": NAME,
            "model": self._model_name,
            "options": self.model.options,
            "classes": self.dataset.classes,
            "max_intensity": self._report.max_intensity,
        }

    def facts(self) -> dict[str, str]:
        settings, bounds = self.settings, self.model.point_range
        spans = ", ".join(f"{'xyz'[axis]} {bounds[axis]:g} to {bounds[axis + 3]:g}" for axis in range(3))
        return {
            "Model": model_fact(self._model_name, self.model, settings.pretrained),
            "Data": data_fact(self.dataset)
            + "; val is trained on too" * (settings.train_split == "trainval"),
            "Range": f"{spans} m, in pillars of {settings.pillar_size:g} m",
        }

    def lr_scale(self, parameter_name: str) -> float:
        return 1.0

    def validate(self) -> Scores | None:
        return self._evaluation.scores() if self._evaluation else None

    def gallery(self) -> Gallery:
        split = "val" if self._evaluation else "train"
        return make_gallery(self._inference, self.dataset.split(split), split)


def _inherited(settings: LidarSettings, start: Stored, present: tuple[str, ...]) -> LidarSettings:
    """A run's architecture. Its pillar size and its classes, if the data has them, become the defaults."""
    options, classes = start.header["options"], tuple(start.header["classes"])
    return replace(
        settings,
        classes=settings.classes or (classes if set(classes) <= set(present) else None),
        pillar_size=settings.pillar_size or options["pillar_size"],
        max_points=options["max_points"],
        width=options["width"],
        depths=tuple(options["depths"]),
    )


def _open_and_check(data: Path, format: str | None, progress: Any) -> tuple[Any, Any]:
    dataset = check(read_dataset(data, "lidar", format), progress)
    return dataset, dataset.report
