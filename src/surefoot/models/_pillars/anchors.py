"""The anchors: on every cell of the output, one box of each class's size, along x and along y."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surefoot._runtime.arguments import bad_argument
from surefoot.errors import InputError
from surefoot.models._pillars.exact import Exact
from surefoot.ops._voxels.grid import checked_numbers

YAWS = (0.0, 1.57)  # Not quite a quarter turn, as in mmdetection3d's checkpoints.
_LEAST_VEHICLE_AREA = 3.0


class Anchor(NamedTuple):
    """One class's usual box, with `z` at its centre.

    An anchor learns an object from an IoU of `positive`, and the background below an IoU of `negative`.
    """

    dx: float
    dy: float
    dz: float
    z: float
    positive: float
    negative: float


KITTI_ANCHORS = {
    "Pedestrian": Anchor(0.8, 0.6, 1.73, 0.265, 0.5, 0.35),
    "Cyclist": Anchor(1.76, 0.6, 1.73, 0.265, 0.5, 0.35),
    "Car": Anchor(3.9, 1.6, 1.56, -1.0, 0.6, 0.45),
}
_DEFAULTS = {1: [KITTI_ANCHORS["Car"]], 3: list(KITTI_ANCHORS.values())}


def checked_anchors(source: str, rows: Sequence[Any] | None, num_classes: int) -> list[Anchor]:
    hint = "Pass anchors=[(dx, dy, dz, z), ...]: each class's mean size, and the height of its centre."
    if rows is None and num_classes not in _DEFAULTS:
        problem = f"there are default anchors for 1 or 3 of KITTI's classes, but none for {num_classes}"
        raise InputError(problem, source=source, argument="anchors", hint=hint)
    rows = _DEFAULTS[num_classes] if rows is None else rows
    if len(rows) != num_classes:
        raise bad_argument(source, "anchors", f"{len(rows)} long", f"{num_classes} long, a row a class", hint)
    return [_checked_anchor(source, f"anchors[{index}]", row) for index, row in enumerate(rows)]


def _checked_anchor(source: str, name: str, row: object) -> Anchor:
    values = checked_numbers(
        source, name, row, (4, 6), "(dx, dy, dz, z) or (dx, dy, dz, z, positive, negative)"
    )
    if len(values) == 4:
        values += KITTI_ANCHORS["Car" if values[0] * values[1] >= _LEAST_VEHICLE_AREA else "Cyclist"][4:]
    anchor = Anchor(*values)
    if min(anchor[:3]) <= 0:
        raise bad_argument(source, name, tuple(anchor), "a box with sides above 0")
    if not 0 < anchor.negative <= anchor.positive <= 1:
        raise bad_argument(source, name, tuple(anchor), "a row whose IoUs have 0 < negative <= positive <= 1")
    return anchor


class Anchors(nn.Module):
    """An anchor's index runs over rows, columns, classes and then `YAWS`.

    Attributes:
        low: The `(x, y)` of the first cell's corner.
        step: A cell's side.
        shape: How many `(columns, rows)` there are.
    """

    def __init__(
        self, classes: Sequence[Anchor], low: Sequence[float], step: float, shape: Sequence[int]
    ) -> None:
        super().__init__()
        self.classes, self.low, self.step, self.shape = classes, low, step, shape
        self.per_cell = len(classes) * len(YAWS)
        self.xs, self.ys = (Exact(_centres(low[axis], step, shape[axis])) for axis in range(2))
        self.kinds = Exact([[anchor.z, *anchor[:3], yaw] for anchor in classes for yaw in YAWS])
        self.thresholds = Exact([[anchor.positive, anchor.negative] for anchor in classes])

    def __len__(self) -> int:
        return self.shape[0] * self.shape[1] * self.per_cell

    def boxes(self, index: Tensor) -> Tensor:
        cell = index // self.per_cell
        x, y = self.xs()[cell % self.shape[0]], self.ys()[cell // self.shape[0]]
        return torch.cat([x[..., None], y[..., None], self.kinds()[index % self.per_cell]], -1)


def _centres(low: float, step: float, count: int) -> Tensor:
    """Rounded as mmdetection3d rounds them, since rounding picks among an object's equally good anchors."""
    ends = torch.tensor([low, low + step * count], dtype=torch.float32)
    edges = torch.linspace(ends[0], ends[1], count + 1, dtype=torch.float32)
    return edges[:-1] + (edges[1] - edges[0]) / 2
