"""A made-up dataset in nuScenes' layout, which its devkit loads and scores.

A vehicle with a tilted LiDAR drives among objects of every class, half of which move.
"""

import json
import math
from collections.abc import Sequence
from contextlib import ExitStack
from hashlib import md5
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

_VEHICLE, _CYCLE = ("vehicle.parked", "vehicle.moving"), ("cycle.without_rider", "cycle.with_rider")
# Each category's width, length and height, and its attribute at rest and in motion.
KINDS = {
    "vehicle.car": ((1.9, 4.6, 1.7), _VEHICLE),
    "vehicle.truck": ((2.5, 6.9, 2.8), _VEHICLE),
    "vehicle.construction": ((2.8, 6.4, 3.2), _VEHICLE),
    "vehicle.bus.rigid": ((2.9, 11, 3.5), ("vehicle.stopped", "vehicle.moving")),
    "vehicle.trailer": ((2.9, 12, 3.9), _VEHICLE),
    "movable_object.barrier": ((2.5, 0.5, 1), ()),
    "vehicle.motorcycle": ((0.8, 2.1, 1.5), _CYCLE),
    "vehicle.bicycle": ((0.6, 1.7, 1.3), _CYCLE),
    "human.pedestrian.adult": ((0.7, 0.7, 1.8), ("pedestrian.standing", "pedestrian.moving")),
    "movable_object.trafficcone": ((0.4, 0.4, 1.1), ()),
    "animal": ((0.4, 0.9, 0.6), ()),
    "static_object.bicycle_rack": ((3, 3, 1.5), ()),
}
# After one of each come a bicycle in the rack, then cars: unseen, labelled only once, and 60 m away.
IN_RACK, UNSEEN, ONCE, FAR = range(len(KINDS), len(KINDS) + 4)
_TABLES = "attribute calibrated_sensor category ego_pose instance log map sample sample_annotation"
_TABLES += " sample_data scene sensor visibility"
_MOUNT = {"translation": [0.94, 0, 1.84], "rotation": [0.7077955, -0.0064922, 0.0106462, -0.7063073]}
_START, _KEY_GAP = 1_532_402_927_647_951, 500_000  # microseconds


def _token(*parts: object) -> str:
    return md5(repr(parts).encode(), usedforsecurity=False).hexdigest()


def _linked(place: int, count: int, *kind: object) -> dict[str, str]:
    places = {"token": place, "prev": place - 1, "next": place + 1}
    return {key: _token(*kind, one) if 0 <= one < count else "" for key, one in places.items()}


def _rotation(pose: dict[str, Any]) -> Rotation:
    return Rotation.from_quat(np.roll(pose["rotation"], -1))


class Tree:
    """Writes one version, as a context manager.

    Args:
        samples: In a scene.
        rate: Scans from one key frame to the next.
        cameras: Records of other sensors for each scan. They have no files.
        ground: Points in a scan, besides 12 in each object. With 0, the sweeps are empty files.
    """

    def __init__(
        self,
        root: Path,
        version: str,
        samples: int = 3,
        rate: int = 5,
        objects: int = FAR + 1,
        cameras: int = 1,
        ground: int = 200,
    ) -> None:
        self._root, self._is_labelled, self._samples, self._rate = root, "test" not in version, samples, rate
        self._objects, self._cameras, self._ground, self._stack = objects, cameras, ground, ExitStack()
        for folder in (version, "maps", "samples/LIDAR_TOP", "sweeps/LIDAR_TOP"):
            (root / folder).mkdir(parents=True, exist_ok=True)
        self._files = {
            name: self._stack.enter_context((root / version / f"{name}.json").open("w"))
            for name in _TABLES.split()
        }
        self._started: set[str] = set()

    def __enter__(self) -> "Tree":
        (self._root / "maps/town.png").touch()
        self._add("log", token="log")
        self._add("map", token="map", log_tokens=["log"], filename="maps/town.png")
        for name in KINDS:
            self._add("category", token=_token(name), name=name)
        for name in sorted({name for _, pair in KINDS.values() for name in pair}):
            self._add("attribute", token=_token(name), name=name)
        for channel, modality in (("CAM_FRONT", "camera"), ("LIDAR_TOP", "lidar")):
            self._add("sensor", token=_token(modality), channel=channel, modality=modality)
            self._add("calibrated_sensor", token=_token(channel), sensor_token=_token(modality), **_MOUNT)
        return self

    def __exit__(self, *_: object) -> None:
        for name, file in self._files.items():
            file.write("\n]" if name in self._started else "[]")
        self._stack.close()

    def _add(self, table: str, **record: Any) -> None:
        self._files[table].write((",\n" if table in self._started else "[\n") + json.dumps(record))
        self._started.add(table)

    def scene(self, name: str) -> None:
        rng, count = np.random.default_rng(int(name[-4:])), self._objects
        kinds = [*KINDS, "vehicle.bicycle", *["vehicle.car"] * (count - len(KINDS) - 1)]
        sizes, home = np.array([KINDS[kind][0] for kind in kinds]), rng.uniform(300, 2000, 3) * (1, 1, 0)
        bearings = np.arange(count) * 2 * math.pi / count
        reach = np.where(np.arange(count) == FAR, 60, rng.uniform(14, 24, count))
        starts = home + np.column_stack([reach * np.cos(bearings), reach * np.sin(bearings), sizes[:, 2] / 2])
        starts[IN_RACK, :2] = starts[IN_RACK - 1, :2]
        yaws = rng.uniform(-math.pi, math.pi, count)
        moves = (
            (rng.random(count) < 0.5) & [bool(KINDS[kind][1]) for kind in kinds] & (reach != reach[IN_RACK])
        )
        velocities = 3 * moves[:, None] * np.column_stack([np.cos(yaws), np.sin(yaws), 0 * yaws])
        self._add("scene", token=_token(name), name=name, log_token="log")
        for place, kind in enumerate(kinds * self._is_labelled):
            self._add("instance", token=_token(name, place), category_token=_token(kind))

        scans, heading = (self._samples - 1) * self._rate + 1, rng.uniform(-3, 3)
        for scan in range(scans):
            sample, time = -(-scan // self._rate), scan * _KEY_GAP // self._rate
            seconds, is_key = time / 1e6, scan % self._rate == 0
            turn = Rotation.from_euler("zyx", [heading + 0.02 * seconds, *rng.normal(0, 0.01, 2)])
            ego = {
                "translation": (
                    home + 2 * seconds * np.array([math.cos(heading), math.sin(heading), 0])
                ).tolist(),
                "rotation": np.roll(turn.as_quat(), 1).tolist(),
            }
            stamp, owner = _START + int(name[-4:]) * 10**8 + time, _token(name, "sample", sample)
            for sensor in range(self._cameras + 1):
                channel, own = (
                    "CAM_FRONT" if sensor else "LIDAR_TOP",
                    _linked(scan, scans, name, "data", sensor),
                )
                file = (
                    f"{'samples' if is_key else 'sweeps'}/{channel}/n015-2018-07-24-11-22-45+0800__{channel}"
                )
                file += f"__{stamp}.{'jpg' if sensor else 'pcd.bin'}"
                self._add("ego_pose", token=own["token"], timestamp=stamp, **ego)
                links = {"ego_pose_token": own["token"], "calibrated_sensor_token": _token(channel)}
                facts = {
                    "timestamp": stamp,
                    "is_key_frame": is_key,
                    "filename": file,
                    "height": 0,
                    "width": 0,
                }
                self._add("sample_data", **own, sample_token=owner, **links, **facts, fileformat=file[-3:])
                if not (sensor or is_key or self._ground):
                    (self._root / file).touch()
                elif not sensor:
                    self._scan(self._root / file, ego, starts + seconds * velocities, sizes, yaws, rng)
            if is_key:
                own = _linked(sample, self._samples, name, "sample")
                self._add("sample", **own, timestamp=stamp, scene_token=_token(name))
                centres = (starts + seconds * velocities).tolist()
                for place, kind in enumerate(kinds * self._is_labelled):
                    self._annotate(name, sample, place, kind, centres[place], yaws[place], int(moves[place]))

    def _annotate(
        self, scene: str, sample: int, place: int, kind: str, centre: Sequence[float], yaw: float, moves: int
    ) -> None:
        if place == ONCE and sample:
            return
        size, attributes = KINDS[kind]
        self._add(
            "sample_annotation",
            **_linked(sample, 1 if place == ONCE else self._samples, scene, "annotation", place),
            sample_token=_token(scene, "sample", sample),
            instance_token=_token(scene, place),
            visibility_token="4",
            attribute_tokens=[*map(_token, attributes[moves : moves + 1] if place != ONCE else ())],
            translation=centre,
            size=size,
            rotation=[math.cos(yaw / 2), 0, 0, math.sin(yaw / 2)],
            num_lidar_pts=0 if place == UNSEEN else 12,
            num_radar_pts=0,
        )

    def _scan(
        self, path: Path, ego: Any, centres: np.ndarray, sizes: np.ndarray, yaws: np.ndarray, rng: Any
    ) -> None:
        seen = np.delete(np.arange(len(centres)), UNSEEN).repeat(12)
        inside = rng.uniform(-0.4, 0.4, (len(seen), 3)) * sizes[seen][:, [1, 0, 2]]
        ground = ego["translation"] + rng.normal(0, 15, (self._ground, 3)) * (1, 1, 0) - (0, 0, 0.1)
        places = np.vstack(
            [centres[seen] + Rotation.from_rotvec(yaws[seen, None] * (0, 0, 1)).apply(inside), ground]
        )
        for pose in (ego, _MOUNT):
            places = _rotation(pose).inv().apply(places - pose["translation"])
        places = np.vstack([places, rng.uniform(-0.9, 0.9, (5, 3)) * (1, 1, 0.1)])  # The vehicle's own roof.
        values = rng.integers(0, (256, 32), (len(places), 2))
        np.column_stack([places, values]).astype("<f4").tofile(path)


def generate(root: Path, version: str, scenes: Sequence[str], **sizes: int) -> Path:
    with Tree(root, version, **sizes) as tree:
        for name in scenes:
            tree.scene(name)
    return root
