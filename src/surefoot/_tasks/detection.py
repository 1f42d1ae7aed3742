"""What the tasks with boxes share: calling a detector, and checking what it returns."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from surefoot._engine.task import Legend, Task
from surefoot._engine.user_code import call_loss, unexpected
from surefoot._tasks.drawing import class_colour
from surefoot.errors import InputError
from surefoot.metrics import Metric
from surefoot.structures import Detections


class Detection(Task):
    """Its `preprocess` gives a tuple that starts with the sample."""

    targets = "objects"
    box_width: ClassVar[int]

    def losses(self, raw: object) -> dict[str, Tensor]:
        """The model's terms, with their sum or the user's function of them as "loss"."""
        terms = {"loss": raw} if isinstance(raw, Tensor) else raw
        if not (isinstance(terms, Mapping) and {getattr(one, "ndim", 1) for one in terms.values()} == {0}):
            raise unexpected(self.spec.name, raw, f"{self.contract} Each loss is a single number.")
        if self.custom_loss:
            expected = f"For a detector, loss maps the dict of its terms ({', '.join(terms)}) to one number."
            return {**terms, "loss": call_loss(self.custom_loss, expected, dict(terms))}
        return dict(terms) if "loss" in terms else {"loss": torch.stack([*terms.values()]).sum(), **terms}

    def detect(self, inputs: Tensor, trial: Sequence[Tensor] = (), **limits: Any) -> list[Detections]:
        """Each sample's own, best first and on the CPU. The model gets those `limits` that it names."""
        settings, name = self.settings, self.spec.name
        limits = {key: value for key, value in limits.items() if key in self._keywords}
        limits |= {"score_threshold": settings.score_threshold, "nms_threshold": settings.nms_threshold}
        raw = self.network(inputs, trial=trial, **limits)
        if isinstance(raw, Detections) and raw.boxes.ndim == 3:
            raw = Detections(*(field.cpu() for field in raw)).per_sample()
        if not (isinstance(raw, list) and [type(one) for one in raw] == [Detections] * len(inputs)):
            raise unexpected(
                name, raw, f"{self.contract} They are a padded batch, or a list with one a sample."
            )
        plain = ((field.detach().cpu() for field in one) for one in raw)
        found = [Detections(boxes.float(), scores.float(), labels) for boxes, scores, labels in plain]
        for boxes, scores, labels in found:
            if boxes.shape[1:] != (self.box_width,) or not scores.shape == labels.shape == boxes.shape[:1]:
                shapes = ", ".join(str(tuple(field.shape)) for field in (boxes, scores, labels))
                problem = f"returned a sample's boxes, scores and labels in the shapes {shapes}"
                raise InputError(
                    problem, source=name, hint=f"They must be (K, {self.box_width}), (K,) and (K,)."
                )
            if labels.is_floating_point() or ((labels < 0) | (labels >= len(self.classes))).any():
                raise InputError(
                    f"returned labels that are not all in 0..{len(self.classes) - 1}", source=name
                )
        return [select(one, one.scores.argsort(descending=True, stable=True)) for one in found]

    @cached_property
    def _keywords(self) -> Iterable[str]:
        return set(inspect.signature(self.model.forward).parameters)

    def score(self, metric: Metric, batch: Sequence[Any]) -> None:
        for loaded, found in zip(batch, self.predict_batch(batch), strict=True):
            metric.update(found, loaded[0])

    def is_worth_drawing(self, samples: Sequence[Any], index: int) -> bool:
        return bool((samples[index].labels >= 0).any())

    @property
    def legend(self) -> Legend:
        return [(name, class_colour(label)) for label, name in enumerate(self.classes)]

    def objects(self, found: Detections, **columns: np.ndarray) -> list[dict[str, Any]]:
        """For a result file's JSON."""
        table = {"label": found.labels.numpy(), "score": found.scores.double().numpy().round(6), **columns}
        rows = zip(*(column.tolist() for column in table.values()), strict=True)
        return [{"class": self.classes[row[0]], **dict(zip(table, row, strict=True))} for row in rows]


def select(found: Detections, rows: Tensor | slice) -> Detections:
    return Detections(*(field[rows] for field in found))


def above(found: Detections, threshold: float) -> Detections:
    return select(found, found.scores >= threshold)
