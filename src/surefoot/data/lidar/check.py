"""What `surefoot check` says of a LiDAR dataset."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import median_low

import numpy as np

from surefoot.data._report import DatasetReport, Finding, absent_classes, count_columns, first_few
from surefoot.data.lidar.boxes import corners
from surefoot.data.lidar.dataset import Frame, LidarDataset, all_boxes
from surefoot.data.lidar.scan import Facts

_LEAST_BOXES_JUDGED = 10
_FAR_METRES = 1000
_MISPLACED = {
    "kitti": "Check that calib/ belongs to these scans. Labels are in the camera's frame, and in its view.",
    "clouds": "Boxes must be in the frame and the unit of the cloud, with z at the centre.",
}


@dataclass(frozen=True, kw_only=True)
class LidarReport(DatasetReport):
    """Those fields that are not by split describe the training frames.

    Attributes:
        frames: The number of frames in each split.
        empty_frames: How many of them have no object.
        unlabelled_frames: The scans of a test split without labels, which are not read.
        class_objects: For each split, the number of objects of each class.
        empty_boxes: How many of each split's boxes hold no points.
        median_points: In a frame, after cropping to the camera's view.
        most_points: Likewise.
        most_objects: In one frame.
        point_range: The least x, y and z, then the greatest, of the boxes and of a typical frame's points.
        class_sizes: The mean (dx, dy, dz) of each class, or of all boxes for a class with none.
        class_bottoms: The mean z of the undersides, likewise.
    """

    frames: dict[str, int]
    empty_frames: dict[str, int]
    unlabelled_frames: int
    class_objects: dict[str, tuple[int, ...]]
    empty_boxes: dict[str, int]
    median_points: int
    most_points: int
    most_objects: int
    max_intensity: float
    point_range: tuple[float, ...]
    class_sizes: tuple[tuple[float, ...], ...]
    class_bottoms: tuple[float, ...]

    def summary(self) -> str:
        counts = [f"{count:,} {split}" for split, count in self.frames.items()]
        counts += [f"{self.unlabelled_frames:,} unlabelled"] if self.unlabelled_frames else []
        objects = sum(map(sum, self.class_objects.values()))
        return f"{', '.join(counts)} frames, typically {self.median_points:,} points; {objects:,} objects"

    def class_columns(self) -> dict[str, list[str]]:
        columns = count_columns(self.class_objects)
        trained = self.class_objects.get("train", [0] * len(self.classes))
        sizes = [" x ".join(f"{side:.2f}" for side in size) for size in self.class_sizes]
        return columns | {"mean size": [size if n else "" for size, n in zip(sizes, trained, strict=True)]}


def check_dataset(
    dataset: LidarDataset, facts: Mapping[Path, Facts], *, unlabelled: int, cached: bool
) -> LidarReport:
    """`facts` are by cloud."""
    splits = dataset.splits
    counts = {split: dataset.class_counts(split) for split in splits}
    training = splits.get("train") or tuple(chain.from_iterable(splits.values()))
    scans = [facts[frame.cloud] for frame in training]
    boxes, labels, box_points = all_boxes(training)
    means = np.array([_mean_box(boxes, labels == label) for label in range(len(dataset.classes))])
    means = means.reshape(-1, 7)
    findings = [
        *_odd_scans(dataset.root, facts),
        *_misplaced_boxes(dataset),
        *absent_classes(
            dataset, counts.get("train"), sample="frame", if_none="warning" if dataset.classes else "error"
        ),
        *dataset.findings,
    ]
    return LidarReport(
        format=dataset.format,
        root=dataset.root,
        classes=dataset.classes,
        frames={split: len(part) for split, part in splits.items()},
        empty_frames={split: sum(not len(one.labels) for one in part) for split, part in splits.items()},
        unlabelled_frames=unlabelled,
        class_objects={split: tuple(own.tolist()) for split, own in counts.items()},
        empty_boxes={split: _empty_boxes(part) for split, part in splits.items()},
        median_points=median_low([scan.used for scan in scans] or [0]),
        most_points=max((scan.used for scan in scans), default=0),
        most_objects=max((len(frame.labels) for frame in training), default=0),
        max_intensity=max((scan.max_intensity for scan in scans), default=0.0),
        point_range=_point_range(scans, boxes[box_points > 0]),
        class_sizes=tuple(map(tuple, means[:, 3:6].round(3).tolist())),
        class_bottoms=tuple((means[:, 2] - means[:, 5] / 2).round(3).tolist()),
        findings=tuple(sorted(findings, key=lambda finding: finding.severity != "error")),
        cached=cached,
    )


def _empty_boxes(frames: Sequence[Frame]) -> int:
    return sum(int((frame.box_points == 0).sum()) for frame in frames)


def _mean_box(boxes: np.ndarray, own: np.ndarray) -> np.ndarray:
    return (boxes[own] if own.any() else boxes).mean(0, np.float64) if len(boxes) else np.ones(7)


def _point_range(scans: Sequence[Facts], boxes: np.ndarray) -> tuple[float, ...]:
    typical = np.median([scan.extent for scan in scans if scan.extent] or [[0.0] * 6], axis=0)
    places = np.concatenate([typical.reshape(2, 3), corners(boxes).reshape(-1, 3)])
    return tuple(np.concatenate([places.min(0), places.max(0)]).round(2).tolist())


def _odd_scans(root: Path, facts: Mapping[Path, Facts]) -> Iterator[Finding]:
    for cloud, scan in facts.items():
        if not scan.stored:
            yield Finding("warning", cloud, "has no points")
        elif not scan.finite:
            yield Finding("warning", cloud, f"none of its {scan.stored:,} points is finite")
        elif not scan.used:
            yield Finding("warning", cloud, f"the camera sees none of its {scan.stored:,} points")
    if partly := [cloud.name for cloud, scan in facts.items() if 0 < scan.finite < scan.stored]:
        yield Finding("warning", root, f"points that are not finite are dropped from {first_few(partly, 3)}")
    if far := [cloud.name for cloud, scan in facts.items() if _distance(scan.extent) > _FAR_METRES]:
        problem = f"scans lie more than {_FAR_METRES:,} from the origin: {first_few(far, 3)}"
        yield Finding("warning", root, problem, "Use metres, and an origin near the scans.")
    unit = [cloud.name for cloud, scan in facts.items() if 0 < scan.max_intensity <= 1]
    if unit and (large := [cloud.name for cloud, scan in facts.items() if scan.max_intensity > 16]):
        problem = f"intensities end at 1 in {first_few(unit, 3)}, but are far larger in {first_few(large, 3)}"
        yield Finding("warning", root, problem, "They are used as stored, so give them one scale.")


def _distance(extent: list[float]) -> float:
    return max(map(abs, extent), default=0)


def _misplaced_boxes(dataset: LidarDataset) -> Iterator[Finding]:
    frames = list(chain.from_iterable(dataset.splits.values()))
    total, empty = sum(len(frame.labels) for frame in frames), _empty_boxes(frames)
    if total >= _LEAST_BOXES_JUDGED and 2 * empty > total:
        problem = f"{empty:,} of {total:,} boxes hold no points"
        yield Finding(
            "error" if empty == total else "warning", dataset.root, problem, _MISPLACED[dataset.format]
        )
