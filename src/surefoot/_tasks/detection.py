"""What the tasks with boxes share: calling a detector, and checking what it returns."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from surefoot._engine.findings import Analysis
from surefoot._engine.task import Task
from surefoot._engine.transfers import Input
from surefoot._engine.user_code import call_loss, unexpected
from surefoot._runtime.checks import immediate_checks
from surefoot._tasks.box_errors import BoxAnalysis, Boxes
from surefoot.errors import InputError
from surefoot.metrics import Metric
from surefoot.structures import Detections

_MOST_ANALYSED = 300  # Of a sample's detections, unless it has many objects.


class Detection(Task):
    """Its `preprocess` gives a tuple that starts with the sample."""

    targets = "objects"
    box_width: int
    overlap = "an IoU"  # By which a report matches boxes.
    least_side: ClassVar[float | None] = None  # Thinner rotated boxes are dropped.

    @property
    def heading(self) -> bool:
        """Whether the angles of boxes in images point to the objects' fronts."""
        return False

    def losses(self, raw: object) -> dict[str, Tensor]:
        """The model's terms, with their sum or the user's function of them as "loss"."""
        terms = {"loss": raw} if isinstance(raw, Tensor) else raw
        if not (isinstance(terms, Mapping) and {getattr(one, "ndim", 1) for one in terms.values()} == {0}):
            raise unexpected(self.spec.name, raw, f"{self.contract} Each loss is a single number.")
        if self.custom_loss:
            expected = f"For a detector, loss maps the dict of its terms ({', '.join(terms)}) to one number."
            return {**terms, "loss": call_loss(self.custom_loss, expected, dict(terms))}
        return dict(terms) if "loss" in terms else {"loss": torch.stack([*terms.values()]).sum(), **terms}

    def network_inputs(self, given: Tensor) -> tuple[Tensor, Tensor]:
        """What the network takes for a batch on the device, and enough of that for a trial run."""
        return given, given[:1]

    def detect(self, batch: Input, **limits: Any) -> list[Detections]:
        """Each sample's own, best first and on the CPU. The model gets those `limits` that it names."""
        return self.start_detecting(batch, **limits)()

    def start_detecting(self, batch: Input, **limits: Any) -> Callable[[], list[Detections]]:
        """`detect`, up to where it waits for the GPU. Call the result for the rest."""
        settings, count = self.settings, len(batch)
        limits = {key: value for key, value in limits.items() if key in self._keywords}
        limits |= {"score_threshold": settings.score_threshold, "nms_threshold": settings.nms_threshold}
        pending = self.graphs.submit(self._run_network, batch, **limits)

        def result() -> Any:
            try:
                return pending.result()
            except InputError as error:
                if error.argument != "capacities":
                    raise
            # The sample outgrew the room that a graph had left for its voxels.
            with immediate_checks(), torch.no_grad():
                return self._run_network(torch.as_tensor(batch, device=self.device), **limits)

        return lambda: [self._best_first(one) for one in self._per_sample(result(), count)]

    def _run_network(self, batch: Tensor, **limits: Any) -> Any:
        inputs, trial = self.network_inputs(batch)
        return self.network(inputs, trial=[trial], **limits)

    def _per_sample(self, raw: object, count: int) -> list[list[np.ndarray]]:
        """In NumPy, whose small operations cost a fraction of torch's."""
        if isinstance(raw, Detections) and raw.boxes.ndim == 3 and len(raw.boxes) == count:
            fields = _arrays(raw)
            lengths = np.count_nonzero(fields[2] >= 0, axis=1)
            return [[field[sample, :length] for field in fields] for sample, length in enumerate(lengths)]
        if not (isinstance(raw, list) and [type(one) for one in raw] == [Detections] * count):
            expected = f"{self.contract} They are a padded batch, or a list with one a sample."
            raise unexpected(self.spec.name, raw, expected)
        return [*map(_arrays, raw)]

    def _best_first(self, fields: list[np.ndarray]) -> Detections:
        name, classes, (boxes, scores, labels) = self.spec.name, len(self.classes), fields
        if boxes.shape[1:] != (self.box_width,) or not scores.shape == labels.shape == boxes.shape[:1]:
            shapes = ", ".join(str(field.shape) for field in fields)
            problem = f"returned a sample's boxes, scores and labels in the shapes {shapes}"
            raise InputError(problem, source=name, hint=f"They must be (K, {self.box_width}), (K,) and (K,).")
        if labels.dtype.kind == "f" or ((labels < 0) | (labels >= classes)).any():
            raise InputError(f"returned labels that are not all in 0..{classes - 1}", source=name)
        rows = np.argsort(-scores, kind="stable")
        if self.least_side is not None:
            rows = rows[(np.minimum(boxes[:, 2], boxes[:, 3]) >= self.least_side)[rows]]
        return Detections(*(torch.from_numpy(field.take(rows, 0)) for field in fields))

    @cached_property
    def _keywords(self) -> Iterable[str]:
        return set(inspect.signature(self.model.forward).parameters)

    def analysis(self) -> Analysis:
        return BoxAnalysis(self.classes, self.overlap)

    @abstractmethod
    def outlines(self, found: Detections, sample: Any) -> tuple[Boxes, Boxes]:
        """The detections and the ground truth, as they are matched for a report."""

    def score(self, metric: Metric, batch: Sequence[Any], analysis: Any = None) -> None:
        for loaded, found in zip(batch, self.predict_batch(batch), strict=True):
            metric.update(found, sample := loaded[0])
            if analysis:
                best = select(found, slice(max(_MOST_ANALYSED, 3 * len(sample.labels))))
                analysis.add(sample.name, *self.outlines(best, sample))

    def shown(self, found: Detections, threshold: float | None) -> Detections:
        return above(found, self.settings.draw_threshold if threshold is None else threshold)

    def is_worth_drawing(self, samples: Sequence[Any], index: int) -> bool:
        return bool((samples[index].labels >= 0).any())

    def objects(self, found: Detections, **columns: np.ndarray) -> list[dict[str, Any]]:
        """For a result file's JSON."""
        table = {"label": found.labels.numpy(), "score": found.scores.double().numpy().round(6), **columns}
        rows = zip(*(column.tolist() for column in table.values()), strict=True)
        return [{"class": self.classes[row[0]], **dict(zip(table, row, strict=True))} for row in rows]


def _arrays(found: Detections) -> list[np.ndarray]:
    labels = found.labels.float() if found.labels.is_floating_point() else found.labels
    return [field.numpy(force=True) for field in (found.boxes.float(), found.scores.float(), labels)]


def select(found: Detections, rows: Tensor | slice) -> Detections:
    return Detections(*(field[rows] for field in found))


def above(found: Detections, threshold: float) -> Detections:
    return select(found, found.scores >= threshold)
