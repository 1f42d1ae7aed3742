"""Reading every frame of a LiDAR dataset, and what `surefoot check` says of it."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median_low

import numpy as np

from surefoot.data._clouds import Given, digest_of
from surefoot.data._dataset import Dataset
from surefoot.data._io.cache import Progress, Scanner
from surefoot.data._io.clouds import read_points, verify_raw
from surefoot.data._io.images import verify_image
from surefoot.data._lidar.boxes import corners, points_of_boxes
from surefoot.data._lidar.dataset import Facts, Frame, LidarDataset, all_boxes, finite, objects_of, points_of
from surefoot.data._report import DatasetReport, Finding, Severity, absent_classes, count_columns, first_few
from surefoot.errors import InputError

_LEAST_BOXES_JUDGED = 10
_FAR_METRES = 1000
_POINTS_JUDGED = 2048
_STRAY_PERCENT = 1
_BOXES_NAMED = 10  # in each frame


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


def check(dataset: Dataset, progress: Progress | None = None, *, only: str | None = None) -> LidarDataset:
    """With a `report`, which may hold errors. Every split is read, whichever is the `only` one needed."""
    own = copy(dataset) if isinstance(dataset, LidarDataset) else LidarDataset({}, dataset.classes)
    own._take(dataset, partial(_is_own, classes=own.classes), partial(_adopt, classes=own.classes), progress)
    listed = dict.fromkeys(chain.from_iterable(own.splits.values()))
    in_files = [frame for frame in listed if frame.files]
    scan = _SCANNER(own.root, in_files, progress=progress)
    own._findings += scan.failures
    findings: list[Finding] = []
    frames = {}
    for frame in listed:
        if facts := scan.facts.get(frame) if frame.files else frame.facts:
            findings += _boxes_without_points(frame, facts, own.classes)
            if facts.full_scan_problem:
                hint = "It is not used, since the frame has a reduced scan."
                findings.append(Finding("warning", frame.files.full_scan, facts.full_scan_problem, hint))
            counts = np.array(facts.box_points, np.int64)
            frames[frame] = replace(frame.sized(facts.image_size), box_points=counts, facts=facts)
    own.splits = {split: tuple(filter(None, map(frames.get, part))) for split, part in own.splits.items()}
    own.defaults = own._measured_defaults() | dataset.defaults
    own.report = _report(own, findings, cached=scan.cached and len(in_files) == len(listed))
    return own


def _is_own(sample: object, classes: Sequence[str]) -> bool:
    """A frame, even of another dataset, keeps its camera, by which KITTI's rules score it."""
    if not (isinstance(sample, Frame) and (sample.files or sample.facts)):
        return False
    return bool((sample.labels < len(classes)).all())


def _adopt(given: Given, classes: Sequence[str]) -> Frame | None:
    with given.open() as sample:
        if given.split == "test" and sample.boxes is None and sample.labels is None:
            return None
        points, (boxes, labels) = points_of(sample), objects_of(sample, classes)
    digest = digest_of(points, boxes, labels)
    read = partial(_read_again, given, classes, digest)
    frame = Frame(given.name, Path(given.name), boxes=boxes, labels=labels, read=read, digest=digest)
    frame.facts = _facts(frame, points, [])
    return frame


def _read_again(given: Given, classes: Sequence[str], digest: str) -> np.ndarray:
    with given.open() as sample:
        points, objects = points_of(sample), objects_of(sample, classes)
    if digest_of(points, *objects) != digest:
        raise given.changed()
    return points


def _read_files(frame: Frame) -> Facts | list[Finding]:
    try:
        points = read_points(frame.source)
        return _facts(frame, points, list(verify_image(frame.image_file).size) if frame.image_file else [])
    except InputError as error:
        return [Finding.of(Path(error.source or frame.source), error)]


def _facts(frame: Frame, stored: np.ndarray, image_size: list[int]) -> Facts:
    good = finite(stored)
    used = frame.sized(image_size).in_view(good)
    extent, intensity = [], 0.0
    if len(used):
        some = used[:: -(-len(used) // _POINTS_JUDGED), :3].astype(np.float64)
        extent = np.percentile(some, [_STRAY_PERCENT, 100 - _STRAY_PERCENT], axis=0).round(2).ravel().tolist()
        intensity = float(used[:, 3].max())
    box_points = [len(rows) for rows in points_of_boxes(used, frame.boxes)]
    problem = _full_scan_problem(frame.files.full_scan if frame.files else None)
    return Facts(len(stored), len(good), len(used), extent, intensity, box_points, image_size, problem)


def _full_scan_problem(path: Path | None) -> str | None:
    try:
        if path and path.suffix.lower() == ".bin":
            verify_raw(path)
    except InputError as error:
        return error.problem
    return None


def _files(frame: Frame) -> list[Path]:
    return [path for path in frame.files or () if isinstance(path, Path)]


_SCANNER = Scanner("frames.v3", _files, _read_files, Facts)


def _report(dataset: LidarDataset, of_frames: Sequence[Finding], *, cached: bool) -> LidarReport:
    splits = dataset.splits
    counts = {
        split: np.bincount(all_boxes(part)[1] + 1, minlength=len(dataset.classes) + 1)[1:]
        for split, part in splits.items()
    }
    training = splits.get("train") or tuple(chain.from_iterable(splits.values()))
    scans = [frame.facts for frame in training]
    boxes, labels, box_points = all_boxes(training)
    means = np.array([_mean_box(boxes, labels == label) for label in range(len(dataset.classes))])
    means = means.reshape(-1, 7)
    findings = [
        *_odd_scans(dataset._source, dict.fromkeys(chain.from_iterable(splits.values()))),
        *_misplaced_boxes(dataset),
        *absent_classes(
            dataset, counts.get("train"), sample="frame", if_none="warning" if dataset.classes else "error"
        ),
        *dataset._findings,
        *of_frames,
    ]
    return LidarReport(
        format=dataset.format,
        root=dataset.root,
        classes=dataset.classes,
        frames={split: len(part) for split, part in splits.items()},
        empty_frames={split: sum(not len(one.labels) for one in part) for split, part in splits.items()},
        unlabelled_frames=len(dataset.unlabelled),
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


def _odd_scans(root: Path | str, frames: Iterable[Frame]) -> Iterator[Finding]:
    facts = [(frame.source, frame.facts) for frame in frames if frame.facts]
    for cloud, scan in facts:
        if not scan.stored:
            yield Finding("warning", cloud, "has no points")
        elif not scan.finite:
            yield Finding("warning", cloud, f"none of its {scan.stored:,} points is finite")
        elif not scan.used:
            yield Finding("warning", cloud, f"the camera sees none of its {scan.stored:,} points")
    if partly := [cloud.name for cloud, scan in facts if 0 < scan.finite < scan.stored]:
        yield Finding("warning", root, f"points that are not finite are dropped from {first_few(partly, 3)}")
    if far := [cloud.name for cloud, scan in facts if _distance(scan.extent) > _FAR_METRES]:
        problem = f"scans lie more than {_FAR_METRES:,} from the origin: {first_few(far, 3)}"
        yield Finding("warning", root, problem, "Use metres, and an origin near the scans.")
    unit = [cloud.name for cloud, scan in facts if 0 < scan.max_intensity <= 1]
    if unit and (large := [cloud.name for cloud, scan in facts if scan.max_intensity > 16]):
        problem = f"intensities end at 1 in {first_few(unit, 3)}, but are far larger in {first_few(large, 3)}"
        yield Finding("warning", root, problem, "They are used as stored, so give them one scale.")


def _distance(extent: list[float]) -> float:
    return max(map(abs, extent), default=0)


def _misplaced_boxes(dataset: LidarDataset) -> Iterator[Finding]:
    frames = list(chain.from_iterable(dataset.splits.values()))
    total, empty = sum(len(frame.labels) for frame in frames), _empty_boxes(frames)
    if total >= _LEAST_BOXES_JUDGED and 2 * empty > total:
        problem = f"{empty:,} of {total:,} boxes hold no points"
        severity: Severity = "error" if empty == total else "warning"
        yield Finding(severity, dataset._source, problem, dataset._misplaced_hint)


def _boxes_without_points(frame: Frame, facts: Facts, classes: Sequence[str]) -> Iterator[Finding]:
    rows = [row for row, count in enumerate(facts.box_points) if not count]
    for row in rows[:_BOXES_NAMED]:
        place, name = frame.lines[row] if frame.lines else (row, [*classes, "other"][frame.labels[row]])
        box = f"{'line' if frame.lines else 'box'} {place}: the {name!r} box"
        problem = f"{box}, {np.hypot(*frame.boxes[row, :2]):.0f} m away, holds no points"
        if row == rows[:_BOXES_NAMED][-1] and len(rows) > _BOXES_NAMED:
            problem += f"; likewise {len(rows) - _BOXES_NAMED:,} more"
        hint = "Such a box is scored, but not trained on. A few are usual, far away or hidden."
        yield Finding("warning", frame.files.labels if frame.files else frame.source, problem, hint)
