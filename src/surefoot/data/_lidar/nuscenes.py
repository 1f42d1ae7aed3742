"""nuScenes' key frames with their sweeps, and its form of results, which are in the map's frame."""

import json
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from surefoot._files import atomic_path
from surefoot.data._classes import class_key
from surefoot.data._dataset import as_array
from surefoot.data._io.clouds import MAX_CLOUD_BYTES
from surefoot.data._io.columns import AXES, Columns
from surefoot.data._io.text import read_bytes
from surefoot.data._lidar.dataset import Frame
from surefoot.data._lidar.geometry import with_width
from surefoot.data._lidar.scans import INTENSITY, TIME_LAG, Reading
from surefoot.errors import InputError

_VEHICLE, _CYCLE = ("vehicle.parked", "vehicle.moving"), ("cycle.without_rider", "cycle.with_rider")
# In the order of the published detectors, each with the attribute that results give it at rest and in motion.
CLASSES = {
    "car": _VEHICLE,
    "truck": _VEHICLE,
    "construction_vehicle": _VEHICLE,
    "bus": ("vehicle.stopped", "vehicle.moving"),
    "trailer": _VEHICLE,
    "barrier": ("", ""),
    "motorcycle": _CYCLE,
    "bicycle": _CYCLE,
    "pedestrian": ("pedestrian.standing", "pedestrian.moving"),
    "traffic_cone": ("", ""),
}
ATTRIBUTES = (*sorted({name for pair in CLASSES.values() for name in pair}), "pedestrian.sitting_lying_down")
BICYCLE_RACK = "static_object.bicycle_rack"  # Cycles in one are not scored.
CATEGORIES = {
    **{f"vehicle.{name}": name for name in ("car", "truck", "trailer", "motorcycle", "bicycle")},
    **{f"vehicle.bus.{kind}": "bus" for kind in ("bendy", "rigid")},
    **{
        f"human.pedestrian.{kind}": "pedestrian"
        for kind in ("adult", "child", "construction_worker", "police_officer")
    },
    "vehicle.construction": "construction_vehicle",
    "movable_object.barrier": "barrier",
    "movable_object.trafficcone": "traffic_cone",
    BICYCLE_RACK: "",
}
READING = Reading(features=(INTENSITY, TIME_LAG))
RESULTS = "results_nusc.json"

_WIDTH = 5  # x, y, z, intensity and ring
_OWN_ROOF = 1  # metres from the sensor, in x and y
_LEAST_SPEED = 0.2
_LEAST_POINTS_EXPECTED = 10  # Fewer may all lie on the box's faces.
_MOST_RESULTS = 500
_META = {"use_camera": False, "use_lidar": True, "use_radar": False, "use_map": False, "use_external": False}


class Tables(NamedTuple):
    """One version's, as arrays. The first four have a row for each scan, the next five for each sample, and
    the rest for each annotation, sample by sample. Text is `(N, longest)` uint8.

    Attributes:
        poses: `(S, 4, 4)`, from the LiDAR's frame to the map's.
        previous: The scan before, or -1.
        egos: Where the vehicle is on the map.
        starts: A sample's first annotation, and then their count.
        places: Each one's position in its file.
        boxes: `(N, 9)`, in the LiDAR's frame.
        cuboids: `(N, 12)`: the translation, size, rotation and velocity on the map.
        categories: Places in `CATEGORIES`, or -1. Likewise `attributes`.
        points: `(N, 2)`: how many the LiDAR and the radars have in it.
    """

    files: np.ndarray
    times: np.ndarray
    poses: np.ndarray
    previous: np.ndarray
    tokens: np.ndarray
    scenes: np.ndarray
    scans: np.ndarray
    egos: np.ndarray
    starts: np.ndarray
    places: np.ndarray
    boxes: np.ndarray
    cuboids: np.ndarray
    categories: np.ndarray
    attributes: np.ndarray
    points: np.ndarray


@dataclass(eq=False)
class Download:
    """A version's tables, and the folder that their file names start from.

    Attributes:
        missing: The scans whose files were not there when it was opened.
        has_sweeps: If not, only the key frames were downloaded.
    """

    root: Path
    tables: Tables
    missing: Container[int]
    has_sweeps: bool

    def path(self, scan: int) -> Path:
        return self.root / self.tables.files[scan].tobytes().rstrip(b"\0").decode()


@dataclass(eq=False, repr=False, kw_only=True)
class KeyFrame(Frame):
    """The sample at `row` of the tables. Its cloud is its own scan, and then the sweeps before it."""

    download: Download
    row: int
    reading: Reading = READING

    @property
    def token(self) -> str:
        return strings(self.download.tables.tokens[self.row][None])[0]

    @property
    def pose(self) -> np.ndarray:
        return self.download.tables.poses[self.download.tables.scans[self.row]]

    @property
    def annotations(self) -> slice:
        return slice(*self.download.tables.starts[self.row : self.row + 2])

    @property
    def files(self) -> list[Path]:
        """A sweep counts only while it is missing, which spares each check 300,000 looks at the disk."""
        return [
            self.source,
            *(self.download.path(one) for one in self._scans() if one in self.download.missing),
        ]

    @property
    def oddly_empty(self) -> np.ndarray:
        expected = self.download.tables.points[self.annotations, 0] >= _LEAST_POINTS_EXPECTED
        return (self.box_points == 0) & expected

    def place_of(self, box: int) -> str:
        return f"object {self.download.tables.places[self.annotations][box] + 1}"

    def cloud(self) -> Any:
        if self.read:
            return self.read()
        tables, (own, *sweeps) = self.download.tables, self._scans()
        parts, to_key = [_read_scan(self.source)], np.linalg.inv(self.pose)
        for scan in sweeps:
            values = _read_scan(self.download.path(scan))
            values = values.compress(~(np.abs(values[:2]) < _OWN_ROOF).all(0), axis=1)
            (x, y, z), matrix = values[:3], (to_key @ tables.poses[scan])[:3].tolist()
            # Not a matrix product, for which BLAS would start threads in every loader worker.
            with np.errstate(all="ignore"):
                values[:3] = [a * x + b * y + c * z + d for a, b, c, d in matrix]
            parts.append(values)
        lags = ((tables.times[own] - tables.times[[own, *sweeps]]) / 1e6).astype(np.float32)
        fields = [*np.concatenate(parts, axis=1), lags.repeat([part.shape[1] for part in parts])]
        cloud = Columns.of_fields(zip((*AXES, INTENSITY, "ring", TIME_LAG), fields, strict=True), self.source)
        if self.reading.sweeps > 1 and not self.download.has_sweeps:
            cloud.assumed = "is used alone, since there is no sweeps/LIDAR_TOP folder"
            cloud.hint = "Published detectors take ten scans. Download the sweeps, or set sweeps=1."
        return cloud

    def _scans(self) -> list[int]:
        """Its own, and then back in time. The first frames of a scene have fewer."""
        tables = self.download.tables
        scans, most = [int(tables.scans[self.row])], self.reading.sweeps if self.download.has_sweeps else 1
        while len(scans) < most and (earlier := int(tables.previous[scans[-1]])) >= 0:
            scans.append(earlier)
        return scans


def _read_scan(path: Path) -> np.ndarray:
    """`(5, P)`."""
    hint = "Unpack its archive again."
    if not path.exists():
        raise InputError("is in the tables, but not on the disk", source=path, hint=hint)
    if len(content := read_bytes(path, MAX_CLOUD_BYTES)) % (4 * _WIDTH):
        problem = f"is cut short: {len(content):,} bytes are not whole points of {_WIDTH} float32 values"
        raise InputError(problem, source=path, hint=hint)
    return np.frombuffer(content, "<f4").reshape(-1, _WIDTH).T.copy()


def strings(text: np.ndarray) -> list[str]:
    return [one.decode() for one in text.view(f"S{text.shape[1]}").ravel().tolist()]


def level(poses: np.ndarray) -> np.ndarray:
    """`(..., 2, 2)`: from a level direction's (x, y) on the map to its (x, y) for the LiDAR."""
    return poses[..., :2, :2].swapaxes(-1, -2)


class Found(NamedTuple):
    """One sample's detections, best first and in the LiDAR's frame. `pose` is the LiDAR's."""

    token: str
    pose: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, frame: KeyFrame, detections: Iterable[Any]) -> "Found":
        return cls(frame.token, frame.pose, *map(as_array, detections))

    def records(self, classes: Sequence[str]) -> list[dict[str, Any]]:
        """As a submission has them. Classes that nuScenes lacks are left out."""
        names = official_names(classes)
        rows = [row for row, label in enumerate(self.labels.tolist()) if names[label]][:_MOST_RESULTS]
        boxes, to_map = with_width(self.boxes[rows].astype(np.float64), 9), np.linalg.inv(level(self.pose))
        x, y = to_map @ [np.cos(boxes[:, 6]), np.sin(boxes[:, 6])]
        half, velocities = np.arctan2(y, x) / 2, np.nan_to_num(boxes[:, 7:]) @ to_map.T
        columns = {
            "translation": boxes[:, :3] @ self.pose[:3, :3].T + self.pose[:3, 3],
            "size": boxes[:, [4, 3, 5]].clip(min=1e-6),  # The devkit refuses a side of 0.
            "rotation": np.column_stack([np.cos(half), 0 * half, 0 * half, np.sin(half)]),
            "velocity": velocities,
            "detection_score": self.scores[rows].astype(np.float64),
        }
        values = zip(*(column.round(6).tolist() for column in columns.values()), strict=True)
        moves = (np.hypot(*velocities.T) > _LEAST_SPEED).tolist()
        return [
            {"sample_token": self.token, **dict(zip(columns, own, strict=True))}
            | {"detection_name": names[label], "attribute_name": CLASSES[names[label]][is_moving]}
            for own, label, is_moving in zip(values, self.labels[rows].tolist(), moves, strict=True)
        ]


def official_names(classes: Sequence[str]) -> list[str]:
    """Empty for a class that nuScenes lacks."""
    known = {class_key(name): name for name in CLASSES}
    return [known.get(class_key(name), "") for name in classes]


def write_results(path: Path, samples: Iterable[Found], classes: Sequence[str]) -> None:
    """A sample a line. All of them at once would take gigabytes."""
    with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.write(f'{{"meta": {json.dumps(_META)}, "results": {{')
        for place, found in enumerate(samples):
            file.write(
                f"{',' * bool(place)}\n{json.dumps(found.token)}: {json.dumps(found.records(classes))}"
            )
        file.write("\n}}\n")
