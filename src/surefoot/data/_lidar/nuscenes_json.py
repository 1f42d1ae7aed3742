"""nuScenes' tables, from gigabytes of JSON to the few arrays that LiDAR detection needs."""

import codecs
import mmap
from collections.abc import Iterable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta
from scipy.spatial.transform import Rotation

from surefoot.data._io.text import reading
from surefoot.data._lidar.nuscenes import ATTRIBUTES, CATEGORIES, Tables, level
from surefoot.errors import InputError

_CHANNEL = "LIDAR_TOP"
_MOST_SECONDS_APART = 1.5  # Of annotations that give a velocity, as in the devkit.
_UNPACK = "Unpack the archive of the metadata again."

_Number = Annotated[float, Meta(ge=-1e8, le=1e8)]
_Side = Annotated[float, Meta(ge=1e-6, le=1e8)]
_Count = Annotated[int, Meta(ge=0, le=2**62)]


class _Record(msgspec.Struct, gc=False):
    """Fields that a record does not declare are skipped, which saves most of the time and memory."""

    token: str


class _Named(_Record):
    name: str


class _Sensor(_Record):
    channel: str


class _Pose(_Record):
    translation: tuple[_Number, _Number, _Number]
    rotation: tuple[_Number, _Number, _Number, _Number]


class _Calibration(_Pose):
    sensor_token: str


class _Instance(_Record):
    category_token: str


class _Sample(_Record):
    timestamp: _Count
    scene_token: str


class _Data(_Record):
    sample_token: str
    ego_pose_token: str
    calibrated_sensor_token: str
    timestamp: _Count
    is_key_frame: bool
    filename: Annotated[str, Meta(pattern=r"^[^\x00]+$")]
    prev: str


class _Annotation(_Pose):
    sample_token: str
    instance_token: str
    attribute_tokens: Annotated[tuple[str, ...], Meta(max_length=1)]
    size: tuple[_Side, _Side, _Side]
    prev: str
    next: str
    num_lidar_pts: _Count
    num_radar_pts: _Count


class _Table:
    def __init__(self, folder: Path, name: str, kind: Any) -> None:
        self.path = path = folder / f"{name}.json"
        with reading(path), path.open("rb") as file:
            size = path.stat().st_size
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b"")
        start = len(codecs.BOM_UTF8) * (content[:3] == codecs.BOM_UTF8)
        try:
            self.records: list[Any] = msgspec.json.decode(content[start:], type=list[kind], strict=False)
        except (ValueError, RecursionError) as error:
            problem = f"is not nuScenes' table, in UTF-8: {error}"
            raise InputError(problem, source=path, hint=_UNPACK) from None

    def keep(self, field: str, values: Iterable[str]) -> "_Table":
        wanted, get = set(values), attrgetter(field)
        self.records = [record for record in self.records if get(record) in wanted]
        return self

    def __getitem__(self, field: str) -> list[Any]:
        return list(map(attrgetter(field), self.records))

    def rows(self, tokens: Sequence[str], user: "_Table", *, optional: bool = False) -> np.ndarray:
        """Of the records that the `user` table refers to. An `optional` token that is empty gives -1."""
        places = {token: row for row, token in enumerate(self["token"])} | ({"": -1} if optional else {})
        try:
            return np.fromiter(map(places.__getitem__, tokens), np.int64, len(tokens))
        except KeyError as error:
            problem = f"has no record with the token {error.args[0]!r}, to which {user.path.name} refers"
            hint = f"Are all the tables of one version? {_UNPACK}"
            raise InputError(problem, source=self.path, hint=hint) from None

    def numbers(self, field: str, width: int) -> np.ndarray:
        return np.fromiter(map(attrgetter(field), self.records), (np.float64, width), len(self.records))

    def poses(self) -> np.ndarray:
        """`(N, 4, 4)`."""
        quaternions, poses = self.numbers("rotation", 4), np.tile(np.eye(4), (len(self.records), 1, 1))
        for row in np.flatnonzero(np.abs(np.linalg.norm(quaternions, axis=1) - 1) > 0.1):
            problem = f"the rotation of {self.records[row].token!r} is not a unit quaternion"
            raise InputError(problem, source=self.path, hint=_UNPACK)
        if len(poses):
            poses[:, :3, :3] = Rotation.from_quat(np.roll(quaternions, -1, 1)).as_matrix()
        poses[:, :3, 3] = self.numbers("translation", 3)
        return poses


def parse(folder: Path) -> Tables:
    sensors = _Table(folder, "sensor", _Sensor).keep("channel", [_CHANNEL])
    mounts = _Table(folder, "calibrated_sensor", _Calibration).keep("sensor_token", sensors["token"])
    scans = _Table(folder, "sample_data", _Data).keep("calibrated_sensor_token", mounts["token"])
    egos = _Table(folder, "ego_pose", _Pose).keep("token", scans["ego_pose_token"])
    vehicle = egos.poses()[egos.rows(scans["ego_pose_token"], scans)]
    poses = vehicle @ mounts.poses()[mounts.rows(scans["calibrated_sensor_token"], scans)]

    samples, scenes = _Table(folder, "sample", _Sample), _Table(folder, "scene", _Named)
    keys, key_scans = np.flatnonzero(scans["is_key_frame"]), np.full(len(samples.records), -1)
    key_scans[samples.rows([scans.records[row].sample_token for row in keys], scans)] = keys
    for row in np.flatnonzero(key_scans < 0):
        problem = f"has no key frame of {_CHANNEL} for the sample {samples.records[row].token!r}"
        raise InputError(problem, source=scans.path, hint=_UNPACK)
    for row in np.flatnonzero(poses[:, 2, 2] < 0.5):
        problem = f"the LiDAR is not upright in {scans.records[row].filename}"
        raise InputError(problem, source=folder, hint="Rotations are quaternions, as w, x, y, z.")
    return Tables(
        _text(scans["filename"]),
        np.array(scans["timestamp"], np.int64),
        poses,
        scans.rows(scans["prev"], scans, optional=True),
        _text(samples["token"]),
        _text(scenes["name"])[scenes.rows(samples["scene_token"], samples)],
        key_scans,
        vehicle[key_scans, :3, 3],
        *_annotations(folder, samples, poses[key_scans]),
    )


def _annotations(folder: Path, samples: _Table, sensors: np.ndarray) -> list[np.ndarray]:
    """The fields of `Tables` from `starts` on."""
    table, instances = _Table(folder, "sample_annotation", _Annotation), _Table(folder, "instance", _Instance)
    categories, attributes = _Table(folder, "category", _Named), _Table(folder, "attribute", _Named)
    kinds = _places(categories["name"], [*CATEGORIES])[
        categories.rows(instances["category_token"], instances)
    ]
    states = attributes.rows(["".join(one) for one in table["attribute_tokens"]], table, optional=True)
    owners, poses = samples.rows(table["sample_token"], table), table.poses()
    centres, sizes = poses[:, :3, 3], table.numbers("size", 3)

    own, neighbours = (
        np.arange(len(owners)),
        table.rows([*table["prev"], *table["next"]], table, optional=True),
    )
    first, last = np.where(neighbours.reshape(2, -1) < 0, own, neighbours.reshape(2, -1))
    times = np.array(samples["timestamp"], np.int64)[owners]
    seconds, gaps = (times[last] - times[first]) / 1e6, (first != own).astype(int) + (last != own)
    seconds[(seconds <= 0) | (seconds > gaps * _MOST_SECONDS_APART)] = np.nan
    velocities = (centres[last] - centres[first])[:, :2] / seconds[:, None]

    to_sensor, flat = np.linalg.inv(sensors)[owners], level(sensors)[owners]
    places = np.einsum("nij,nj->ni", to_sensor[:, :3], poses[:, :, 3])
    x, y = np.einsum("nij,nj->in", to_sensor[:, :2, :3], poses[:, :3, 0])
    moving = np.einsum("nij,nj->ni", flat, velocities)
    order = np.argsort(owners, kind="stable")
    columns = [
        np.column_stack([places, sizes[:, [1, 0, 2]], np.arctan2(y, x), moving]).astype(np.float32),
        np.column_stack([centres, sizes, table.numbers("rotation", 4), velocities]),
        kinds[instances.rows(table["instance_token"], table)],
        _places([*attributes["name"], ""], ATTRIBUTES)[states],
        np.array([table["num_lidar_pts"], table["num_radar_pts"]], np.int64).T,
    ]
    starts = np.searchsorted(owners[order], np.arange(len(sensors) + 1))
    return [starts, order, *(column[order] for column in columns)]


def _places(names: Sequence[str], known: Sequence[str]) -> np.ndarray:
    return np.array([known.index(name) if name in known else -1 for name in names], np.int16)


def _text(strings: Sequence[str]) -> np.ndarray:
    """`(N, longest)` uint8, which the cache can hold."""
    array = np.array([string.encode() for string in strings], bytes)
    return array.view(np.uint8).reshape(len(strings), array.itemsize)
