"""Point segmentation as the trainer sees it."""

from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import torch

from surefoot._engine.scores import Scores
from surefoot._engine.task import Gallery
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World
from surefoot._tasks.checking import open_checked
from surefoot._tasks.facts import data_fact, model_fact
from surefoot._tasks.fine_tuning import start_from, starting_run
from surefoot._tasks.points.caching import SceneCache
from surefoot._tasks.points.evaluation import evaluate
from surefoot._tasks.points.fitting import fitted, inherited, model_options, usual_image_size, with_length
from surefoot._tasks.points.gallery import make_gallery
from surefoot._tasks.points.inference import Inference
from surefoot._tasks.points.objective import PointObjective
from surefoot._tasks.points.pipeline import pipeline_of
from surefoot._tasks.points.scenes import TrainingScenes
from surefoot._tasks.points.settings import PointSettings
from surefoot.data._points.checking import check
from surefoot.data._points.store import Entry
from surefoot.data._registry import read_dataset
from surefoot.errors import InputError
from surefoot.models import create_model

NAME = "points"


class PointTask:
    """Checks the dataset and builds the model, which ranks do in turn. Scenes are prepared when `data` or
    `settings` is first asked for, which all ranks do together, and so can share the work."""

    def __init__(
        self,
        model_name: str,
        data: Path,
        format: str | None,
        settings: PointSettings,
        stored_options: dict[str, Any] | None,
        world: World,
        terminal: Terminal,
    ) -> None:
        start = None if stored_options else starting_run(settings.pretrained, model_name, terminal)
        if start:
            settings = inherited(settings, start.header)
        choice = settings.photo_choice(model_name)
        dataset, report = open_checked(partial(_open_and_check, choice=choice), data, format, terminal)
        self.dataset, self.world, self._model_name = dataset, world, model_name
        self._settings = settings = fitted(settings, model_name, dataset, report)
        self._image_size = usual_image_size(dataset) if choice else None
        preparation, self._cropping, self._how = pipeline_of(settings, dataset.table, self._image_size)
        self._cache = SceneCache(preparation, choice, settings.decoded_cache, world, terminal)

        torch.manual_seed(settings.seed)
        options = model_options(settings) | ({"pretrained": None} if stored_options or start else {})
        self.model = create_model(model_name, len(dataset.classes), **options)
        if start:
            start_from(start, self.model, dataset.classes, r"head\.", terminal)
        self.model.to(world.device, memory_format=torch.channels_last)
        self.objective = PointObjective(world)
        self._inference = Inference(self.model, settings, self._cropping, self._how, world)
        self._scored = "val" if report.has_labels("val") else "train"
        if self._scored != "val":
            terminal.warn("there are no val points to score: use `surefoot eval --split train` afterwards")

    @cached_property
    def settings(self) -> PointSettings:
        return with_length(self._settings, len(self.data))

    @cached_property
    def data(self) -> TrainingScenes:
        entries = self._entries["train"]
        if self._cropping and not any(len(entry.open().views.images) for entry in entries):
            hint = (
                "Poses go from the camera to the cloud's frame, with x right, y down and z forward. "
                f"Points further than max_range, {self._settings.max_range:g} m, are not seen."
            )
            raise InputError("no camera sees any training point", source=self.dataset.root, hint=hint)
        return TrainingScenes(entries, cast(float | None, self._settings.radius), self._cropping, self._how)

    @cached_property
    def _entries(self) -> dict[str, list[Entry]]:
        splits = dict.fromkeys(("train", self._scored))
        return {split: self._cache.entries(self.dataset.split(split)) for split in splits}

    def description(self) -> dict[str, Any]:
        return {
            "task": NAME,
            "model": self._model_name,
            "options": self.model.options,
            "classes": self.dataset.classes,
            "labels": self.dataset.table.to_json(),
            "data_format": self.dataset.format,
            "image_size": self._image_size,
        }

    def facts(self) -> dict[str, str]:
        settings, cropping = self._settings, self._cropping
        shape = f"cylinders of radius {settings.radius:g} m" if settings.radius else "whole clouds"
        images = (
            f", with up to {cropping.most} crops of {cropping.size[1]} x {cropping.size[0]}"
            if cropping
            else ""
        )
        return {
            "Model": model_fact(self._model_name, self.model, settings.pretrained),
            "Data": data_fact(self.dataset),
            "Samples": f"{shape} in voxels of {settings.voxel_size:g} m{images}",
        }

    def lr_scale(self, parameter_name: str) -> float:
        return (
            cast(float, self._settings.backbone_lr_scale) if parameter_name.startswith("backbone.") else 1.0
        )

    def validate(self) -> Scores | None:
        if self._scored != "val":
            return None
        return evaluate(self._inference, self._entries["val"], self.dataset.classes)

    def gallery(self) -> Gallery:
        return make_gallery(self._inference, self._entries[self._scored], self.dataset.table, self._scored)


def _open_and_check(data: Path, format: str | None, progress: Any, choice: Any) -> tuple[Any, Any]:
    dataset = check(read_dataset(data, "points", format), progress, choice=choice)
    return dataset, dataset.report
