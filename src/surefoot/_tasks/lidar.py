"""Detection of 3D boxes in LiDAR scans."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import cv2
import numpy as np
from torch import Tensor, nn

from surefoot._engine.loader import Batch, Draw, TrainingData, padded
from surefoot._engine.settings import Settings, setting
from surefoot._engine.task import Fit, Legend, Writer
from surefoot._engine.user_code import Source
from surefoot._tasks.detection import Detection, above, select
from surefoot._tasks.drawing import write_picture
from surefoot._tasks.drawing_clouds import LABEL_COLOUR, BirdsEye, draw_on_image
from surefoot._tasks.inputs import given_array
from surefoot._tasks.results import ResultWriter, names_detected
from surefoot.data._inputs import find_frames
from surefoot.data._lidar.dataset import OTHER, Frame, all_boxes
from surefoot.data._lidar.geometry import within
from surefoot.data._lidar.kitti_files import read_objects, write_objects
from surefoot.data._report import first_few
from surefoot.data._samples import checked_points, naming
from surefoot.data.transforms._points import Augmentation, ObjectDatabase, training_scene
from surefoot.errors import InputError
from surefoot.metrics import Box3DAP, KittiAP, Metric
from surefoot.metrics._kitti import objects_counted, warn_of_few_objects
from surefoot.models._spec import ModelSpec
from surefoot.structures import Detections

Scan = tuple[Any, np.ndarray]  # A frame, if it is one, and its `(P, 4)` points.

_POINT_ROWS, _BOX_ROWS = 1024, 16  # Padded lengths are multiples of these.
_MOST_BOX_ROWS_UNNEEDED = 256
_MARGIN = 0.05
_NEAR_THE_MIDDLE = (0.75, 0.25, 1)  # In sides of the range. A sensor may face along x, from high above.
_LEAST_FRACTION_IN_RANGE = 0.9
_ODD_INTENSITY = 10  # Times more or less than in training.
_SCANS_A_BATCH = {"cuda": 4, "cpu": 1}
_GALLERY_SIDE, _PICTURE_SIDE = 800, 1280


@dataclass(frozen=True)
class LidarSettings(Settings):
    """docs/lidar.md says what each means."""

    ALIASES: ClassVar = {**Settings.ALIASES, "rotate": "max_rotation", "paste": "ground_truth_sampling"}
    NO_AUGMENTATION: ClassVar = {
        "ground_truth_sampling": 0,
        "flip": False,
        "max_rotation": 0,
        "scale": (1, 1),
    }

    batch_size: int = setting(6, min=1, inference=True)
    lr: float = setting(3e-3, above=0)
    weight_decay: float = setting(0.01, min=0)
    warmup: float = setting(0.2, min=0, max=1)
    clip_norm: float | None = setting(35, above=0)

    classes: tuple[str, ...] | None = setting(None, fitted=True)
    point_range: tuple[float, float, float, float, float, float] | None = setting(None, fitted=True)

    ground_truth_sampling: tuple[int, ...] = setting((15,), min=0, max=1000)
    flip: bool = True
    max_rotation: float = setting(round(math.pi / 4, 4), min=0, max=3.1416)
    scale: tuple[float, float] = setting((0.95, 1.05), above=0)

    score_threshold: float = setting(0.1, min=0, max=1, inference=True)
    nms_threshold: float = setting(0.01, min=0, max=1, inference=True)
    candidates: int = setting(2000, min=1, inference=True)
    max_detections: int = setting(300, min=1, inference=True)
    metric: Literal["auto", "kitti", "iou"] = setting("auto", inference=True)
    draw_threshold: float = setting(0.3, min=0, max=1, inference=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (bounds := self.point_range) and not all(bounds[axis] < bounds[axis + 3] for axis in range(3)):
            hint = "Give the least x, y and z, then the greatest: [0,-39.68,-3,69.12,39.68,1]."
            raise InputError(f"point_range is {bounds}, which is empty", argument="point_range", hint=hint)


class LidarData(TrainingData):
    """Nearly every batch has the same shape: room for a large frame, and for all that may be sampled in."""

    def __init__(self, source: Source, how: Augmentation, database: ObjectDatabase | None) -> None:
        self._source, self._how, self._database, report = source, how, database, source.dataset.report
        points, boxes = float(min(report.most_points, 2 * report.median_points)), report.most_objects
        if database:
            for label, choices in database.choices.items():
                count = min(how.paste[label], len(choices))
                points, boxes = points + count * np.diff(database.starts)[choices].mean(), boxes + count
        self._point_rows = max(math.ceil(points / _POINT_ROWS), 1) * _POINT_ROWS
        self._box_rows = max(math.ceil(min(boxes, _MOST_BOX_ROWS_UNNEEDED) / _BOX_ROWS), 1) * _BOX_ROWS

    def __len__(self) -> int:
        return len(self._source)

    def name(self, index: int) -> str:
        return self._source.name(index)

    def batch(self, draws: Sequence[Draw]) -> Batch:
        """Points are `(N, P, 4)`, padded with NaN; boxes `(N, G, 7)`; labels `(N, G)`, padded with -1."""
        points, boxes, labels = zip(*(self._transform(*draw) for draw in draws), strict=True)
        return {
            "points": padded(points, self._point_rows, math.nan),
            "boxes": padded(boxes, self._box_rows, 0),
            "labels": padded(labels, self._box_rows, -1),
        }

    def _transform(self, index: int, rng: np.random.Generator) -> Any:
        frame = self._source.samples[index]
        if self._source.transform:
            frame = self._source.transformed(frame, rng, frame.name)
        return training_scene(frame, rng, self._how, self._database)


class LidarDetection(Detection):
    name, noun = "lidar", "scan"
    settings_type = LidarSettings
    box_width = 7
    contract = (
        "In training, a detector takes points (N, P, 4) padded with NaN, boxes (N, G, 7) and labels "
        "(N, G) padded with -1, and returns a dict of losses. Otherwise it takes the points with the "
        "keywords score_threshold and nms_threshold, and returns Detections."
    )
    training_advice = "Lower --batch-size. A new run can also take a coarser grid or a smaller point_range=."
    inference_advice = "Lower batch_size= or candidates=, or use --device cpu."

    @classmethod
    def inherited(cls, settings: Any, start: Mapping[str, Any], dataset: Any) -> dict[str, Any]:
        is_usable = not settings.classes and set(start["classes"]) <= set(dataset.classes)
        return {"classes": start["classes"]} if is_usable else {}

    @classmethod
    def choose_classes(cls, settings: Any, dataset: Any) -> Any:
        return dataset._with_classes(dataset.choose_classes(settings.classes))

    @classmethod
    def fit(cls, spec: ModelSpec, settings: Any, source: Source) -> Fit:
        dataset, (boxes, labels) = source.dataset, _learnable(source.samples)
        if (counts := len(settings.ground_truth_sampling)) not in (1, len(dataset.classes)):
            hint = f"Give one for all classes, or one for each of {first_few(dataset.classes)}."
            name = "ground_truth_sampling"
            raise InputError(f"{name} has {counts} counts", argument=name, hint=hint)
        own_range = dataset.defaults.get("point_range") or _extent(dataset.report.point_range, boxes)
        # A model may round the data's own range to its grid, but must keep one that was asked for.
        options = (
            {"point_range": settings.point_range or own_range} if settings.point_range or not spec.fit else {}
        )
        return Fit(
            replace(settings, classes=dataset.classes, point_range=settings.point_range or tuple(own_range)),
            {"max_intensity": dataset.report.max_intensity},
            options,
            {"boxes": boxes, "labels": labels, "point_range": tuple(own_range)},
        )

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if bounds := getattr(self.model, "point_range", None) or self.description["options"].get(
            "point_range"
        ):
            self.settings = replace(self.settings, point_range=tuple(map(float, bounds)))

    def training_data(self, source: Source) -> TrainingData:
        settings, bounds, database = self.settings, self.settings.point_range, None
        self._check_coverage(source)
        counts = settings.ground_truth_sampling * (len(self.classes) // len(settings.ground_truth_sampling))
        if any(counts):
            folder = settings.cache("objects")
            database = self.world.main_first(
                partial(ObjectDatabase.build, source.samples, folder, voice=self.terminal)
            )
        how = Augmentation(
            bounds, counts, settings.flip, settings.max_rotation, settings.scale, pivot_of(bounds)
        )
        return LidarData(source, how, database)

    def _check_coverage(self, source: Source) -> None:
        boxes, bounds, warn = _learnable(source.samples)[0], self.settings.point_range, self.terminal.warn
        hint = f"The data spans {list(source.dataset.report.point_range)}."
        if not len(boxes):
            warn(f"no training frame has a box of {first_few(self.classes)} with points in it")
        elif not (inside := within(boxes, bounds).mean()):
            problem = f"no training object lies within point_range {list(bounds)}"
            raise InputError(problem, argument="point_range", value=bounds, hint=hint)
        elif inside < _LEAST_FRACTION_IN_RANGE:
            warn(
                f"{1 - inside:.0%} of the training objects lie outside point_range, and are left out. {hint}"
            )

    def usual_length(self) -> tuple[int, int]:
        return 80, 24_000

    def loss(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return self.losses(network(batch["points"], batch["boxes"], batch["labels"]))

    def facts(self, data: TrainingData) -> dict[str, str]:
        bounds = self.settings.point_range
        spans = ", ".join(f"{'xyz'[axis]} {bounds[axis]:g} to {bounds[axis + 3]:g}" for axis in range(3))
        return {"Range": f"{spans} m"}

    def preprocess(self, sample: Frame) -> Scan:
        return sample, sample.points

    def from_arrays(self, sample: object, views: Sequence[Any]) -> Scan:
        with naming("predict"):
            points = checked_points(given_array(sample, "points"), (3, 4), "x, y, z and perhaps intensity")
        points = np.pad(points.astype(np.float32), ((0, 0), (0, 4 - points.shape[1])))
        if len(points):
            self.warn_of_intensity(float(np.nan_to_num(points[:, 3], posinf=0).max()))
        return None, points

    def batch_share(self, loaded: Scan) -> tuple[Hashable, float]:
        return None, 1 / _SCANS_A_BATCH[self.device.type]

    def predict_batch(self, batch: Sequence[Scan], probabilities: bool = False) -> list[Detections]:
        clouds, most = [points for _, points in batch], self.settings.max_detections
        points = padded(clouds, max(map(len, clouds)), math.nan).to(self.device)
        found = self.detect(points, [points[:1]], max_detections=most, candidates=self.settings.candidates)
        return [select(one, slice(most)) for one in found]

    def warn_of_intensity(self, most: float) -> None:
        trained = self.description["max_intensity"]
        if max(most, trained) > _ODD_INTENSITY * min(most, trained):
            self.terminal.warn(
                f"intensities reach {most:g} here, but {trained:g} in training. "
                "They are used as stored, so give them the same scale."
            )

    def why_not_scored(self, dataset: Any, split: str) -> str | None:
        if not len(_learnable(dataset.split(split))[0]):
            return f"{split} has no box of {first_few(dataset.classes)} with points"
        return None

    def metric(self, dataset: Any, split: str) -> Metric:
        """By KITTI's rules where they apply, and else by 3D IoU."""
        self.warn_of_intensity(dataset.report.max_intensity)
        asked, labels = (
            self.settings.metric,
            [one.objects for one in dataset.split(split) if one.objects is not None],
        )
        if asked == "kitti" and not labels:
            hint = "Its difficulties need KITTI's labels and calibration. Use metric=iou."
            raise InputError("cannot be scored with metric=kitti", source=dataset.root, hint=hint)
        if asked != "iou" and labels:
            counted = objects_counted(labels, self.classes)
            if asked == "kitti" or any(counted.values()):
                warn_of_few_objects(counted, self.terminal.warn)
                return KittiAP(self.classes, device=self.device)
            self.terminal.warn(
                "no label's 2D box is tall and visible enough for KITTI's AP, so scoring is by 3D IoU alone"
            )
        return Box3DAP(self.classes, device=self.device)

    def draw(self, loaded: Scan) -> tuple[str, np.ndarray]:
        (frame, points), found = loaded, above(self.predict(loaded), self.settings.draw_threshold)
        view = BirdsEye(self.settings.point_range, _GALLERY_SIDE)
        picture = view.draw(points, found, self.classes, frame.boxes[frame.labels != OTHER])
        if not frame.camera or (image := frame.image) is None:
            return frame.name, picture
        image = draw_on_image(image, frame.camera, found, self.classes)
        size = picture.shape[1], max(1, round(len(image) * picture.shape[1] / image.shape[1]))
        return frame.name, np.concatenate([cv2.resize(image, size, interpolation=cv2.INTER_AREA), picture])

    def gallery_key(self, split: str) -> tuple[str, Legend]:
        note = f"Frames of the {split} split: the ground truth in white, and detections that score at least"
        return f"{note} {self.settings.draw_threshold:g}.", [*self.legend, ("ground truth", LABEL_COLOUR)]

    def writer(self, inputs: Sequence[Path], out: Path) -> Writer:
        return _ScanWriter(self, inputs, out)


class _Written(NamedTuple):
    file: str
    labels: np.ndarray
    intensity: float
    in_range: bool
    has_camera: bool


class _ScanWriter(ResultWriter, task_name=LidarDetection.name):
    """`detections/NAME.json`, pictures, and for a scan with a camera KITTI's `NAME.txt`."""

    def __init__(self, task: LidarDetection, inputs: Sequence[Path], out: Path) -> None:
        super().__init__(task, out)
        self.sources, self._view = find_frames(inputs), BirdsEye(task.settings.point_range, _PICTURE_SIDE)
        # Labels and calibration have the same names as results, so a slip in --out would destroy them.
        for frame in self.sources:
            if frame.camera and (path := out / f"{frame.name}.txt").is_file() and not _holds_results(path):
                hint = "Use another --out."
                raise InputError("is not a result file, and would be replaced", source=path, hint=hint)

    @classmethod
    def results_in(cls, out: Path, is_recorded: bool) -> Iterable[Path]:
        for name in names_detected(out):
            yield from (out / f"detections/{name}.json", out / f"birds_eye/{name}.png")
            if _holds_results(out / f"{name}.txt"):
                yield from (out / f"{name}.txt", out / f"camera/{name}.jpg")

    def write(self, sample: Frame, loaded: Scan, prediction: Detections) -> _Written:
        (frame, points), task = loaded, self.task
        image = frame.image if frame.camera and task.settings.pictures else None
        objects = task.objects(prediction, box=prediction.boxes.double().numpy().round(6))
        self.save_detections(frame.name, {"cloud": str(frame.source), "objects": objects})
        if frame.camera:
            names = [each["class"] for each in objects]
            results = frame.camera.to_objects(prediction.boxes.numpy(), names, prediction.scores.numpy())
            write_objects(self.path(f"{frame.name}.txt"), results)
        if task.settings.pictures:
            drawn = above(prediction, task.settings.draw_threshold)
            write_picture(
                self.path("birds_eye", f"{frame.name}.png"), self._view.draw(points, drawn, task.classes)
            )
            if frame.camera and image is not None:
                picture = draw_on_image(image, frame.camera, drawn, task.classes)
                write_picture(self.path("camera", f"{frame.name}.jpg"), picture)
        in_range, intensity = within(points, task.settings.point_range).any(), points[:, 3].max(initial=0)
        return _Written(
            frame.source.name, prediction.labels.numpy(), float(intensity), bool(in_range), bool(frame.camera)
        )

    def summary(self, written: Sequence[_Written]) -> str:
        terminal = self.task.terminal
        if written:
            self.task.warn_of_intensity(max(one.intensity for one in written))
        if empty := [one.file for one in written if not one.in_range]:
            listed = ", ".join(f"{bound:g}" for bound in self.task.settings.point_range)
            terminal.warn(f"no point is within the model's range of [{listed}] in {first_few(empty, 3)}")
        if bare := [one.file for one in written if not one.has_camera]:
            terminal.say(
                f"The boxes of {first_few(bare, 3)} are in {self.out / 'detections'}. "
                "KITTI's result files need a calib folder beside a velodyne folder."
            )
        return self.counted(one.labels for one in written)


def _holds_results(path: Path) -> bool:
    try:
        objects = read_objects(path)
    except InputError:
        return False
    return objects.scored or not objects


def _learnable(frames: Sequence[Frame]) -> tuple[np.ndarray, np.ndarray]:
    """The boxes and labels of the objects that are of a chosen class and have points."""
    boxes, labels, box_points = all_boxes(frames)
    kept = (labels != OTHER) & (box_points > 0)
    return boxes[kept].astype(np.float64), labels[kept]


def _extent(measured: Sequence[float], boxes: np.ndarray) -> tuple[float, ...]:
    places = np.vstack([np.reshape(measured, (2, 3)), boxes[:, :3]])  # Only the train split was measured.
    low, high = places.min(0), places.max(0)
    margin = np.maximum(_MARGIN * (high - low), 0.1)
    return tuple(np.concatenate([low - margin, high + margin]).round(4).tolist())


def pivot_of(bounds: Sequence[float]) -> tuple[float, ...]:
    """Where to mirror, rotate and scale about: the origin, unless that would throw scenes out of range."""
    low, high = np.reshape(bounds, (2, 3))
    middle = (low + high) / 2
    far = np.abs(middle) > (high - low) * _NEAR_THE_MIDDLE
    far[:2] = far[:2].any()
    return tuple(np.where(far, middle, 0).tolist())
