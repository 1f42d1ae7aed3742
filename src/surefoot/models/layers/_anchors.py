"""Anchors: rotated ones on a feature pyramid, and 3D ones on a bird's-eye map."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot._runtime.arguments import bad_argument, check_sides
from surefoot.models.layers._blocks import Exact
from surefoot.ops._voxels.grid import checked_numbers

YAWS = (0.0, 1.57)  # Not quite a quarter turn, as in mmdetection3d's checkpoints.
_LEAST_VEHICLE_AREA = 3.0
_VEHICLE_IOUS, _OTHER_IOUS = (0.6, 0.45), (0.5, 0.35)


class Cells(NamedTuple):
    """The cells of all levels, finest level first and row by row.

    Attributes:
        level: Each cell's level.
        place: Its `(column, row)`.
        extent: How many `(columns, rows)` its level has.
        stride: Its level's stride, with a last axis of 1.
    """

    level: Tensor
    place: Tensor
    extent: Tensor
    stride: Tensor

    def at(self, index: Tensor) -> "Cells":
        return Cells(*(field[index] for field in self))


@dataclass(frozen=True)
class AnchorGenerator:
    """`(cx, cy, w, h, theta)` anchors on every cell of a feature pyramid.

    Called with a list of `(B, C, h, w)` levels, it gives `(N, 5)` anchors by level, row, column, ratio and
    angle. They sit on a cell's first pixel, where strided convolutions centre it. They are made on the
    levels' device in each call, so no image size needs a cache.

    Attributes:
        size: The side of a square anchor on the finest level. Each further level doubles it.
        ratios: Of height to width.
        angles: In radians.
        stride: Of the finest level. Each further level doubles it.

    Example:
        >>> levels = [torch.zeros(1, 8, 2, 2), torch.zeros(1, 8, 1, 1)]
        >>> AnchorGenerator(size=32, ratios=(1,))(levels)[-2:].tolist()
        [[4.0, 4.0, 32.0, 32.0, 0.0], [0.0, 0.0, 64.0, 64.0, 0.0]]
    """

    size: float = 32
    ratios: Sequence[float] = (0.5, 1.0, 2.0)
    angles: Sequence[float] = (0.0,)
    stride: int = 4

    def __post_init__(self) -> None:
        if not (self.ratios and self.angles and min(self.size, self.stride, *self.ratios) > 0):
            allowed = "a size, stride and ratios above 0, and at least one ratio and angle"
            raise bad_argument("AnchorGenerator", "the design", self, allowed)

    def base_anchors(self) -> Tensor:
        """`(A, 3)` rows of `(w, h, theta)` for a cell of the finest level."""
        sides = [(self.size / math.sqrt(ratio), self.size * math.sqrt(ratio)) for ratio in self.ratios]
        return torch.tensor([[w, h, angle] for w, h in sides for angle in self.angles])

    def __call__(self, levels: Sequence[Tensor], base_anchors: Tensor | None = None) -> Tensor:
        """For a CUDA graph, keep `base_anchors()` in a buffer and pass it, so that nothing is copied."""
        shapes = self.base_anchors().to(levels[0].device) if base_anchors is None else base_anchors
        return self._anchors(self._cells(levels), shapes)

    def _sizes(self, levels: Sequence[Tensor]) -> list[tuple[int, int]]:
        sizes = [(maps.shape[2], maps.shape[3]) for maps in levels]
        if any(((h + 1) // 2, (w + 1) // 2) != coarse for (h, w), coarse in pairwise(sizes)):
            allowed = "maps that are each half as large as the one before, rounded up"
            raise bad_argument("AnchorGenerator", "levels", f"of sizes {sizes}", allowed)
        return sizes

    def _cells(self, levels: Sequence[Tensor]) -> Cells:
        sizes, device = self._sizes(levels), levels[0].device
        (height, width), shrink = sizes[0], 2 ** torch.arange(len(levels), device=device)
        extents = torch.stack([width + shrink - 1, height + shrink - 1], -1) // shrink[:, None]
        counts = extents[:, 0] * extents[:, 1]
        ends = counts.cumsum(0)
        index = torch.arange(sum(h * w for h, w in sizes), device=device)
        level = (index[:, None] >= ends).sum(-1)
        rank, extent = index - (ends - counts)[level], extents[level]
        place = torch.stack([rank % extent[:, 0], rank // extent[:, 0]], -1)
        return Cells(level, place, extent, (self.stride * shrink)[level, None].float())

    def _anchors(self, cells: Cells, shapes: Tensor) -> Tensor:
        scale = F.pad((cells.stride / self.stride).expand(-1, 2), (0, 1), value=1.0)
        centres = (cells.place * cells.stride)[:, None].expand(-1, len(shapes), -1)
        return torch.cat([centres, shapes.float() * scale[:, None]], -1).flatten(0, 1)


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
    "Pedestrian": Anchor(0.8, 0.6, 1.73, 0.265, *_OTHER_IOUS),
    "Cyclist": Anchor(1.76, 0.6, 1.73, 0.265, *_OTHER_IOUS),
    "Car": Anchor(3.9, 1.6, 1.56, -1.0, *_VEHICLE_IOUS),
}


def checked_anchors(source: str, rows: Sequence[Sequence[float]]) -> list[Anchor]:
    if not len(rows):
        raise bad_argument(source, "anchors", "empty", "a row for each class")
    return [_checked_anchor(source, f"anchors[{index}]", row) for index, row in enumerate(rows)]


def _checked_anchor(source: str, name: str, row: object) -> Anchor:
    values = checked_numbers(
        source, name, row, (4, 6), "(dx, dy, dz, z) or (dx, dy, dz, z, positive, negative)"
    )
    if len(values) == 4:
        values += _VEHICLE_IOUS if values[0] * values[1] >= _LEAST_VEHICLE_AREA else _OTHER_IOUS
    anchor = Anchor(*values)
    if min(anchor[:3]) <= 0:
        raise bad_argument(source, name, tuple(anchor), "a box with sides above 0")
    if not 0 < anchor.negative <= anchor.positive <= 1:
        raise bad_argument(source, name, tuple(anchor), "a row whose IoUs have 0 < negative <= positive <= 1")
    return anchor


class AnchorGenerator3D(nn.Module):
    """On every cell of a bird's-eye map, one box of each class's size along x, and one along y.

    An anchor's index runs over rows, columns, classes and those two yaws. `len()` counts them.

    Args:
        anchors: A row for each class: its usual `(dx, dy, dz)`, the `z` of its centre, and optionally the
            IoUs from which an anchor is positive and below which it is negative. Those default to 0.6 and
            0.45 for a footprint of at least 3, and else to 0.5 and 0.35.
        origin: The `(x, y)` of the first cell's corner.
        cell_size: A cell's side.
        size: The map's `(height, width)`: the cells along y, then along x.
        aligned: Anchors are at the cells' centres. Otherwise they run from edge to edge of the map, as in
            mmdetection3d's SECOND.

    Example:
        >>> anchors = AnchorGenerator3D([(4, 2, 1.5, -1)], origin=(0, -8), cell_size=0.5, size=(32, 40))
        >>> len(anchors), anchors.boxes(torch.tensor([2])).tolist()
        (2560, [[0.75, -7.75, -1.0, 4.0, 2.0, 1.5, 0.0]])
    """

    def __init__(
        self,
        anchors: Sequence[Sequence[float]],
        origin: Sequence[float],
        cell_size: float,
        size: Sequence[int],
        *,
        aligned: bool = True,
    ) -> None:
        super().__init__()
        source, self.aligned = "AnchorGenerator3D", aligned
        if not 0 < cell_size < math.inf:
            raise bad_argument(source, "cell_size", cell_size, "a length above 0")
        self.origin = checked_numbers(source, "origin", origin, (2,), "(x, y)")
        self.classes, self.size = checked_anchors(source, anchors), check_sides(source, size)
        self.cell_size, self.per_cell = cell_size, len(self.classes) * len(YAWS)
        self.xs = Exact(_centres(self.origin[0], cell_size, self.size[1], aligned))
        self.ys = Exact(_centres(self.origin[1], cell_size, self.size[0], aligned))
        self.kinds = Exact([[anchor.z, *anchor[:3], yaw] for anchor in self.classes for yaw in YAWS])
        self.thresholds = Exact([[anchor.positive, anchor.negative] for anchor in self.classes])

    def __len__(self) -> int:
        return self.size[0] * self.size[1] * self.per_cell

    def boxes(self, index: Tensor) -> Tensor:
        """The `(..., 7)` anchors with these `(...)` indices."""
        cell = index // self.per_cell
        x, y = self.xs()[cell % self.size[1]], self.ys()[cell // self.size[1]]
        return torch.cat([x[..., None], y[..., None], self.kinds()[index % self.per_cell]], -1)


def _centres(low: float, step: float, count: int, aligned: bool) -> Tensor:
    """Rounded as mmdetection3d rounds them, since rounding picks among an object's equally good anchors."""
    ends = torch.tensor([low, low + step * count], dtype=torch.float32)
    edges = torch.linspace(ends[0], ends[1], count + aligned, dtype=torch.float32)
    return edges[:-1] + (edges[1] - edges[0]) / 2 if aligned else edges
