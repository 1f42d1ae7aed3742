"""Samples and datasets, whatever the task."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np

from surefoot._files import user_path
from surefoot.data._classes import class_key
from surefoot.data._io.clouds.files import read_points
from surefoot.data._io.images import read_image
from surefoot.data._report import DatasetReport, Finding, first_few
from surefoot.data._splits import SPLIT_NAMES
from surefoot.errors import InputError

_FIELDS = ("image", "mask", "points", "boxes", "labels", "difficult", "views", "name")


class Sample:
    """One image or cloud, with its ground truth. What it does not have is None.

    `image`, `mask` and `points` may each be given as an array, as the path of a file, or as a function of
    no arguments. The last two are read each time that the attribute is.

    Attributes:
        image: `(H, W, 3)` uint8 RGB.
        mask: `(H, W)` classes, or the dataset's `ignore_index`.
        points: `(P, 3)` x, y and z; `(P, 4)` with intensity. For the points task, red, green and blue from
            0 to 255 may follow either.
        boxes: `(N, 5)` rotated boxes, `(cx, cy, w, h, theta)`, or `(N, 7)` 3D ones, `(x, y, z, dx, dy, dz,
            yaw)` with `z` at the centre. Angles are in radians.
        labels: The class of each box, `(N,)`, or else of each point, `(P,)`, with -1 for none.
        difficult: `(N,)` bool: boxes that are trained on but not scored.
        views: Pairs of a `structures.Camera` and its image, for a cloud.
        name: What errors and reports call it.

    Example:
        >>> sample = Sample(np.zeros((48, 64, 3), np.uint8), boxes=[[20, 20, 10, 6, 0.3]], labels=[0])
        >>> sample.boxes.shape, sample.mask
        ((1, 5), None)
    """

    def __init__(
        self,
        image: Any = None,
        mask: Any = None,
        *,
        points: Any = None,
        boxes: Any = None,
        labels: Any = None,
        difficult: Any = None,
        views: Sequence[tuple[Any, Any]] = (),
        name: str = "",
    ) -> None:
        self._image, self._mask, self._points = image, mask, points
        self.boxes, self.labels, self.difficult = map(_array, (boxes, labels, difficult))
        self.views, self.name = views, name

    @property
    def image(self) -> Any:
        return _read(self._image, read_image)

    @property
    def mask(self) -> Any:
        from surefoot.data.segmentation.masks import read_mask

        return _read(self._mask, lambda path: read_mask(path).values)

    @property
    def points(self) -> Any:
        return _read(self._points, read_points)

    def replace(self, **changes: Any) -> "Sample":
        """A copy in memory, with `changes` to its attributes. A transform returns this."""
        return Sample(**{name: getattr(self, name) for name in _FIELDS if name not in changes}, **changes)

    def __repr__(self) -> str:
        return f"<Sample {self.name!r}>"


def _array(value: Any) -> Any:
    return None if value is None else np.asarray(value)


def _read(source: Any, read_file: Callable[[Path], np.ndarray]) -> Any:
    if isinstance(source, str | PathLike):
        return read_file(user_path(source))
    return _array(source() if callable(source) else source)


class Dataset:
    """Labelled samples in splits named "train", "val" and "test".

    Args:
        splits: For each, any sequence or torch Dataset of `Sample`. For segmentation, `(image, mask)` pairs
            will do.
        classes: Their names. Labels are places in this.
        defaults: Settings that suit this data, such as `{"crop": (512, 1024)}`. The user's outrank them.

    Attributes:
        task: This and the next three are filled in by `open_dataset`.
        format: The name under which its format is registered.
        root: Its folder.
        report: What `surefoot check` says of it.

    Example:
        >>> pair = np.zeros((48, 64, 3), np.uint8), np.zeros((48, 64), np.uint8)
        >>> len(Dataset({"train": [pair] * 3, "val": [pair]}, ["road"]).split("trainval"))
        4
    """

    # Against a model's classes, the dataset's must be the same in order, lie within them, or share some.
    _class_rule: ClassVar[Literal["same", "within", "shared"]] = "same"
    task: str | None = None
    format: str | None = None
    root: Path | None = None
    report: DatasetReport | None = None
    _findings: tuple[Finding, ...] = ()  # What was noticed before the check.

    def __init__(
        self, splits: Mapping[str, Any], classes: Sequence[str], *, defaults: Mapping[str, Any] | None = None
    ) -> None:
        self.splits = {SPLIT_NAMES.get(name.lower(), name): samples for name, samples in splits.items()}
        self.classes = tuple(classes)
        self.defaults = dict(defaults or {})

    def split(self, name: str) -> Sequence[Any]:
        """The samples of one split. "trainval" joins two."""
        if name.lower() == "trainval" and "trainval" not in self.splits:
            return _Joined(self.split("train"), self.split("val"))
        if len(samples := self.splits.get(SPLIT_NAMES.get(name.lower(), name), ())):
            return samples
        allowed = ", ".join(self.splits)
        hint = f"Its labelled splits are: {allowed}."
        problem = f"has no labelled split {name!r}"
        raise InputError(problem, source=self._source, value=name, allowed=allowed, hint=hint)

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(samples):,} {name}" for name, samples in self.splits.items())
        return f"<Dataset of {len(self.classes)} classes; {counts}>"

    @property
    def _source(self) -> Path | str:
        return self.root or "the dataset"

    def _with_classes(self, classes: Sequence[str]) -> Self:
        """The same dataset, with its labels numbered as a model's `classes` are."""
        if self._class_rule == "same":
            self._require_same_classes(classes)
            return self
        known = {class_key(name): number for number, name in enumerate(classes)}
        numbers = np.array([known.get(class_key(name), -1) for name in self.classes], np.int64)
        hint = f"The model's classes are {first_few(classes, 20)}."
        if self._class_rule == "within":
            used = {label for samples in self.splits.values() for one in samples for label in one.labels}
            if unknown := [self.classes[label] for label in sorted(used) if numbers[label] < 0]:
                problem = f"has objects of classes that the model lacks: {first_few(unknown)}"
                raise InputError(problem, source=self._source, hint=hint)
        elif self.classes and (numbers < 0).all():
            problem = f"has none of the model's classes: {first_few(classes, 20)}"
            raise InputError(problem, source=self._source, hint=f"It has {first_few(self.classes, 20)}.")
        return self._renumbered(np.append(numbers, -1), tuple(classes))

    def _require_same_classes(self, classes: Sequence[str]) -> None:
        hint = "Score a run on data with the classes that it was trained on, in the same order."
        if len(classes) != len(self.classes):
            problem = f"has {len(self.classes)} classes, but the model has {len(classes)}"
            raise InputError(problem, source=self._source, hint=hint)
        for index, (ours, theirs) in enumerate(zip(self.classes, classes, strict=True)):
            if class_key(ours) != class_key(theirs):
                problem = f"class {index} is {ours!r}, but the model's is {theirs!r}"
                raise InputError(problem, source=self._source, hint=hint)

    def _renumbered(self, numbers: np.ndarray, classes: tuple[str, ...]) -> Self:
        """`numbers[label]` is each new label. Its last entry keeps -1 as it is."""
        raise NotImplementedError

    def _conform(self, sample: Any, source: str) -> Any:
        """Check a sample that `source`, such as a transform, made, and return it as this dataset's own are."""
        raise NotImplementedError


class _Joined(Sequence[Any]):
    """Two splits end to end, read only as they are indexed."""

    def __init__(self, first: Sequence[Any], second: Sequence[Any]) -> None:
        self._first = first
        # KITTI's lists may name a frame twice.
        shared = set(map(id, first)) if isinstance(first, tuple) and isinstance(second, tuple) else None
        self._second = second if shared is None else [one for one in second if id(one) not in shared]

    def __len__(self) -> int:
        return len(self._first) + len(self._second)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        index = range(len(self))[index]
        return self._first[index] if index < len(self._first) else self._second[index - len(self._first)]
