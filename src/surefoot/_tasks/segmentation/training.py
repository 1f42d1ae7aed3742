"""Segmentation as the trainer sees it."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from surefoot._engine.scores import Scores
from surefoot._engine.task import Gallery
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World
from surefoot._tasks.checking import open_and_check, open_checked
from surefoot._tasks.facts import data_fact, model_fact
from surefoot._tasks.fine_tuning import start_from, starting_run
from surefoot._tasks.pixels import Normalizer
from surefoot._tasks.segmentation.crops import TrainingCrops
from surefoot._tasks.segmentation.drawing import comparison
from surefoot._tasks.segmentation.evaluation import evaluate, load
from surefoot._tasks.segmentation.inference import MOST_PIXELS_WHOLE, Inference
from surefoot._tasks.segmentation.objective import SegmentationObjective, choose_class_weights
from surefoot._tasks.segmentation.settings import SegmentationSettings
from surefoot.data._segmentation import SegmentationReport
from surefoot.models import create_model
from surefoot.nn import SyncBatchNorm

NAME = "segmentation"
_SIDE_SHOWN = 2048
_PICTURES = 6
_MOST_BYTES_CACHED_UNASKED = 2 * 2**30


class SegmentationTask:
    """Checks the dataset, and builds the model for its classes.

    Args:
        stored_options: Those of the checkpoint that will be loaded, which makes pretrained weights needless.
    """

    def __init__(
        self,
        model_name: str,
        data: Path,
        format: str | None,
        settings: SegmentationSettings,
        stored_options: dict[str, Any] | None,
        world: World,
        terminal: Terminal,
    ) -> None:
        start = None if stored_options else starting_run(settings.pretrained, model_name, terminal)
        if start:
            mean, std = (tuple(start.header[name]) for name in ("mean", "std"))
            settings = replace(settings, mean=settings.mean or mean, std=settings.std or std)
            stored_options = start.header["options"]
        self.dataset, report = open_checked(partial(open_and_check, NAME), data, format, terminal)
        settings = settings.for_dataset(self.dataset.defaults, report.median_size)
        self.data = TrainingCrops(
            self.dataset, settings, _decoded_cache(settings, report, world), huge=_is_huge(report.median_size)
        )
        self.settings, self.world, self._model_name = settings, world, model_name

        torch.manual_seed(settings.seed)
        backbone = settings.backbone or (stored_options or {}).get("backbone")
        self.model = create_model(
            model_name,
            len(self.dataset.classes),
            backbone=backbone,
            pretrained=None if stored_options else settings.pretrained,
            auxiliary=None if settings.auxiliary else False,
            align_corners=(stored_options or {}).get("align_corners"),
        )
        if start:
            start_from(start, self.model, self.dataset.classes, r".*\.classifier\.", terminal)
        self.model.to(world.device, memory_format=torch.channels_last)
        _keep_statistics_fresh(self.model, settings.total_steps(len(self.data)))

        weights = choose_class_weights(settings, report.class_pixels["train"])
        self.objective = SegmentationObjective(
            self.model, settings, world, self.dataset.ignore_index, weights
        )
        self._normalize = Normalizer(world.device, *settings.normalisation)
        self._inference = Inference(self.model, self._normalize, settings, world.device)
        self._pretrained = set(self.model.backbone_parameters()) if settings.pretrained else set()

    def description(self) -> dict[str, Any]:
        return {
            "task": NAME,
            "model": self._model_name,
            "options": self.model.options,
            "classes": self.dataset.classes,
            "palette": self.dataset.palette,
            "mask_values": self.dataset.mask_values,
            "ignore_index": self.dataset.ignore_index,
            "mean": self._normalize.mean,
            "std": self._normalize.std,
        }

    def facts(self) -> dict[str, str]:
        model = model_fact(self._model_name, self.model, self.settings.pretrained)
        return {"Model": model, "Data": data_fact(self.dataset)}

    def lr_scale(self, parameter_name: str) -> float:
        pretrained = self.model.get_parameter(parameter_name) in self._pretrained
        return self.settings.pretrained_lr_scale if pretrained else 1.0

    def validate(self) -> Scores | None:
        return (
            evaluate(self._inference, self.dataset, "val", self.world)
            if "val" in self.dataset.splits
            else None
        )

    def gallery(self) -> Gallery:
        split = "val" if "val" in self.dataset.splits else "train"
        samples, palette = self.dataset.split(split), self.dataset.palette
        pictures = []
        for index in np.unique(np.linspace(0, len(samples) - 1, _PICTURES).round().astype(int)):
            image, truth = map(_part_shown, load(samples[index]))
            pictures.append(
                (samples[index].name, comparison(image, truth, self._inference.labels(image), palette))
            )
        note = f"Images of the {split} split, each with its labels and the prediction."
        return Gallery(pictures, note, list(zip(self.dataset.classes, palette, strict=True)))


def _is_huge(size: tuple[int, ...]) -> bool:
    return size[0] * size[1] > MOST_PIXELS_WHOLE


def _part_shown(pixels: np.ndarray) -> np.ndarray:
    """The middle of a huge image, since three panels of all of it would not fit in memory."""
    if not _is_huge(pixels.shape):
        return pixels
    top, left = (max(0, side - _SIDE_SHOWN) // 2 for side in pixels.shape[:2])
    return pixels[top : top + _SIDE_SHOWN, left : left + _SIDE_SHOWN].copy()


def _decoded_cache(settings: SegmentationSettings, report: SegmentationReport, world: World) -> Path | None:
    """Unasked, huge images are kept decoded, and a small dataset where decoding could hold a GPU up."""
    if _is_huge(report.median_size):
        return settings.cache("decoded")
    pixels = sum(report.class_pixels.get("train", ())) + report.ignored_pixels.get("train", 0)
    worthwhile = 4 * pixels <= _MOST_BYTES_CACHED_UNASKED and world.device.type == "cuda"
    return settings.cache("decoded") if worthwhile or settings.decoded_cache != "auto" else None


def _keep_statistics_fresh(model: torch.nn.Module, steps: int) -> None:
    """Some models average batch norm over hundreds of steps, which in a short run is most of training."""
    for module in model.modules():
        if isinstance(module, SyncBatchNorm) and module.momentum is not None:
            module.momentum = max(module.momentum, min(0.1, 50 / steps))
