"""SECOND: sparse convolutions on voxels, then anchors."""

from collections.abc import Sequence
from typing import Any, Literal

from surefoot.models._detector3d import (
    MOMENTUM,
    Depth,
    Detector3D,
    Length,
    Momentum,
    PointWidth,
    Range,
    asked_options,
    check_options,
    class_anchors,
    fitted_anchors,
    fitted_voxels,
)
from surefoot.models._spec import Count, DatasetStatistics, register_model
from surefoot.models.layers import Anchor3DHead, AnchorGenerator3D, SECONDBackbone
from surefoot.models.layers._pillars import check_counts
from surefoot.models.layers._voxels import STRIDE, VoxelEncoder, voxel_grid

_NAME, _DEPTHS = "second", (5, 5)
_VOXEL, _USUAL_MAP_SIDE = 0.05, 188


class SECOND(Detector3D):
    """Yan et al., 2018: `(x, y, z, dx, dy, dz, yaw)` boxes from point clouds. The defaults are for KITTI.

    `Detector3D` describes the options that it shares with other detectors.

    Args:
        aligned_anchors: Anchors are at the cells' centres. mmdetection3d's SECOND spreads them from edge to
            edge.
    """

    _name = _NAME

    def __init__(
        self,
        num_classes: int,
        *,
        anchors: Sequence[Sequence[float]] | None = None,
        aligned_anchors: bool = True,
        point_range: Range = (0, -40, -3, 70.4, 40, 1),
        voxel_size: Length | tuple[Length, Length, Length] = _VOXEL,
        point_width: PointWidth = 4,
        absolute_coordinates: bool = False,
        velocity: bool = False,
        max_points: Count = 5,
        max_voxels: Count = 90_000,
        max_eval_voxels: Count = 120_000,
        headroom: Count = 1,
        width: Count = 64,
        depths: tuple[Depth, Depth] = _DEPTHS,
        momentum: Momentum = MOMENTUM,
    ) -> None:
        super().__init__()
        counts = {
            "point_width": point_width,
            "max_points": max_points,
            "max_voxels": max_voxels,
            "max_eval_voxels": max_eval_voxels,
            "headroom": headroom,
        }
        check_counts(_NAME, **counts, width=width)
        check_options(_NAME, depths, _DEPTHS, momentum)
        classes, grid = class_anchors(_NAME, anchors, num_classes), voxel_grid(_NAME, point_range, voxel_size)
        self.num_classes, self.point_range = num_classes, (*grid.low, *grid.high)
        self.encoder = encoder = VoxelEncoder(
            grid, -(-width // 4), residual=False, absolute=absolute_coordinates, momentum=momentum, **counts
        )
        self.backbone = SECONDBackbone(
            encoder.out_channels, (2 * width, 4 * width), depths, 4 * width, momentum=momentum, strides=(1, 2)
        )
        generator = AnchorGenerator3D(
            classes, grid.low[:2], STRIDE * grid.size[0], encoder.size, aligned=aligned_anchors
        )
        self.head = Anchor3DHead(self.backbone.out_channels, generator, velocity=velocity)
        self.options = {
            "anchors": [list(anchor) for anchor in classes],
            "aligned_anchors": aligned_anchors,
            "point_range": list(self.point_range),
            "voxel_size": voxel_size if isinstance(voxel_size, int | float) else list(grid.size),
            "absolute_coordinates": absolute_coordinates,
            "velocity": velocity,
            **counts,
            "width": width,
            "depths": [int(depth) for depth in depths],
            "momentum": momentum,
        }


def fit(
    options: dict[str, Any], statistics: DatasetStatistics, *, fit_anchors: Literal["auto"] | bool = "auto"
) -> dict[str, Any]:
    """Fill in what `options` leave open. `fit_anchors` is as for PointPillars."""
    asked = asked_options(options, statistics)
    geometry, side = fitted_voxels(_NAME, asked, statistics, _VOXEL, STRIDE, _USUAL_MAP_SIDE)
    anchors = fitted_anchors(statistics, fit_anchors, STRIDE * side, "voxel_size", side)
    return {"anchors": anchors} | asked | geometry


register_model(
    _NAME,
    SECOND,
    task="lidar",
    description="Sparse 3D convolutions and anchors, which keep detail in height.",
    fit=fit,
    class_layers=r"head\.",
    architecture=("absolute_coordinates", "velocity", "width", "depths"),
    inference_options=("max_eval_voxels", "headroom"),
    cuda_graph=True,
)
