"""What `surefoot check` says of a dataset of rotated boxes."""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import chain
from statistics import median_low

import numpy as np

from surefoot.data._report import DatasetReport, Finding, absent_classes, count_columns
from surefoot.data.rotated.dataset import RotatedDataset
from surefoot.data.rotated.polygons import longest_edges

_RARE_SHARE = 0.05
_MOST_CLASSES_COMPARED = 300


@dataclass(frozen=True, kw_only=True)
class RotatedReport(DatasetReport):
    """
    Attributes:
        images: The number of images in each split.
        empty_images: How many of them have no object.
        class_objects: For each split, the number of objects of each class.
        difficult_objects: How many of each split's objects are marked difficult.
        median_size: The (height, width) of a typical training image; (0, 0) if none can be read.
        max_size: The greatest height and the greatest width among the training images.
        most_objects: In one training image.
        object_sides: The 5th, 50th and 95th percentiles of the training objects' longer sides, in pixels.
    """

    images: dict[str, int]
    empty_images: dict[str, int]
    class_objects: dict[str, tuple[int, ...]]
    difficult_objects: dict[str, int]
    median_size: tuple[int, int]
    max_size: tuple[int, int]
    most_objects: int
    object_sides: tuple[float, ...]

    def summary(self) -> str:
        height, width = self.median_size
        counts = ", ".join(f"{count:,} {split}" for split, count in self.images.items())
        objects, difficult = sum(map(sum, self.class_objects.values())), sum(self.difficult_objects.values())
        return f"{counts} images, typically {width}x{height}; {objects:,} objects, {difficult:,} difficult"

    def class_columns(self) -> dict[str, list[str]]:
        return count_columns(self.class_objects)


def check_dataset(dataset: RotatedDataset) -> RotatedReport:
    splits = dataset.splits
    counts = {split: dataset.class_counts(split) for split in splits}
    absent = absent_classes(dataset, counts.get("train"), sample="image")
    findings = [*dataset.findings, *absent, *_misspelt_classes(dataset, counts)]
    training = splits.get("train") or tuple(chain.from_iterable(splits.values()))
    heights, widths = zip(*[sample.size for sample in training] or [(0, 0)], strict=True)
    sides = longest_edges(np.concatenate([np.empty((0, 4, 2)), *(sample.polygons for sample in training)]))
    return RotatedReport(
        format=dataset.format,
        root=dataset.root,
        classes=dataset.classes,
        images={split: len(part) for split, part in splits.items()},
        empty_images={split: sum(not len(one.labels) for one in part) for split, part in splits.items()},
        class_objects={split: tuple(own.tolist()) for split, own in counts.items()},
        difficult_objects={
            split: sum(int(one.difficult.sum()) for one in part) for split, part in splits.items()
        },
        median_size=(median_low(heights), median_low(widths)),
        max_size=(max(heights), max(widths)),
        most_objects=max((len(sample.labels) for sample in training), default=0),
        object_sides=tuple(np.percentile(sides if len(sides) else 0, [5, 50, 95]).round(1).tolist()),
        findings=tuple(sorted(findings, key=lambda finding: finding.severity != "error")),
        cached=dataset.cached,
    )


def _misspelt_classes(dataset: RotatedDataset, counts: dict[str, np.ndarray]) -> Iterator[Finding]:
    """Where the labels give names, a slip of the finger makes a new class."""
    if not dataset.format.startswith("dota") or len(dataset.classes) > _MOST_CLASSES_COMPARED:
        return
    totals = dict(zip(dataset.classes, np.sum(list(counts.values()), axis=0), strict=True))
    for label, (name, count) in enumerate(totals.items()):
        common = [other for other, many in totals.items() if 0 < count <= _RARE_SHARE * many]
        if nearest := get_close_matches(name, common, n=1, cutoff=0.75):
            image = next(one.image for one in chain(*dataset.splits.values()) if label in one.labels)
            problem = (
                f"has an object of the rare class {name!r}, which may be a misspelling of {nearest[0]!r}"
            )
            yield Finding("warning", image, problem)
