"""The settings of 3D detection."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from surefoot._engine.settings import Settings, Switch, setting
from surefoot.data._io.columns import column_names
from surefoot.data._lidar.scans import NO_SHIFT, SWEEPS
from surefoot.errors import InputError


@dataclass(frozen=True)
class LidarSettings(Settings):
    """Those of 3D detection.

    Attributes:
        pretrained: A run to fine-tune.
        decoded_cache: The folder in which the objects for ground-truth sampling are kept. `auto` is
            Surefoot's cache, and `none` cuts them out at every start.
        classes: The classes to detect, as in `Car,Van`. With `none`, KITTI's three, or all that another
            dataset has.
        point_range: The least x, y and z, then the greatest, in metres. Nothing outside is seen. With `none`,
            the format's, or else it is measured.
        columns: What each column is, in files that do not say, as in `x,y,z,intensity,ring`.
        features: What the model takes besides x, y and z, in order. `auto` is the format's, or else the
            intensity.
        sweeps: How many scans make a frame of nuScenes, its own included.
        fov_only: In KITTI's layout, crop scans to the camera's field of view. `auto` does unless objects are
            labelled outside it.
        origin: Subtracted from every scan: `[x,y,z]`, or `centre` for each scan's own. `auto` is `centre` for
            map coordinates, and else zero.
        class_balanced_sampling: Repeat the frames that have rare classes, which lengthens an epoch.
        ground_truth_sampling: Fill each frame up to this many objects of each class, cut from other training
            frames. One count, or one for each class; 0 turns it off.
        flip: Flip half of the scenes from left to right.
        vertical_flip: Flip half of the scenes from front to back, which is x.
        max_rotation: The greatest rotation about the vertical, in radians.
        scale: The range of the random scaling.
        score_threshold: Detections that score no more than this are dropped.
        nms_threshold: Non-maximum suppression: the most bird's-eye IoU between two detections of a class.
        candidates: How many of a frame's best boxes go into NMS.
        max_detections: The most detections for each frame.
        tta_flip: Test-time augmentation: average over flipped scans.
        metric: `kitti`, `nuscenes`, `iou`, or `auto`: a benchmark's own wherever the labels allow it.
        draw_threshold: Detections that score less are left out of pictures.
    """

    ALIASES: ClassVar = {**Settings.ALIASES, "rotate": "max_rotation", "paste": "ground_truth_sampling"}
    NO_AUGMENTATION: ClassVar = {
        "ground_truth_sampling": 0,
        "flip": False,
        "vertical_flip": False,
        "max_rotation": 0,
        "scale": (1, 1),
    }
    UNRECORDED: ClassVar = {"fov_only": True, "origin": NO_SHIFT}

    batch_size: int = setting(6, min=1, inference=True)
    lr: float = setting(3e-3, above=0)
    weight_decay: float = setting(0.01, min=0)
    warmup: float = setting(0.2, min=0, max=1)
    clip_norm: float | None = setting(35, above=0)

    classes: tuple[str, ...] | None = setting(None, fitted=True)
    point_range: tuple[float, float, float, float, float, float] | None = setting(None, fitted=True)
    columns: tuple[str, ...] | None = setting(None, inference=True, fitted=True)
    features: Literal["auto"] | tuple[str, ...] | None = setting("auto", fitted=True)
    sweeps: int = setting(SWEEPS, min=1, max=1000, inference=True)
    fov_only: Switch = setting("auto", inference=True, fitted=True)
    origin: Literal["auto", "centre"] | tuple[float, float, float] = setting(
        "auto", inference=True, fitted=True
    )

    class_balanced_sampling: bool = False
    ground_truth_sampling: tuple[int, ...] = setting((15,), min=0, max=1000)
    flip: bool = True
    vertical_flip: bool = False
    max_rotation: float = setting(round(math.pi / 4, 4), min=0, max=3.1416)
    scale: tuple[float, float] = setting((0.95, 1.05), above=0)

    score_threshold: float = setting(0.1, min=0, max=1, inference=True)
    nms_threshold: float = setting(0.01, min=0, max=1, inference=True)
    candidates: int = setting(2000, min=1, inference=True)
    max_detections: int = setting(300, min=1, inference=True)
    tta_flip: bool = setting(False, inference=True)
    metric: Literal["auto", "kitti", "nuscenes", "iou"] = setting("auto", inference=True)
    draw_threshold: float = setting(0.3, min=0, max=1, inference=True)

    @property
    def has_tta(self) -> bool:
        return self.tta_flip

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.columns:
            column_names(self.columns)
        if (bounds := self.point_range) and not all(bounds[axis] < bounds[axis + 3] for axis in range(3)):
            hint = "Give the least x, y and z, then the greatest: [0,-39.68,-3,69.12,39.68,1]."
            raise InputError(f"point_range is {bounds}, which is empty", argument="point_range", hint=hint)
