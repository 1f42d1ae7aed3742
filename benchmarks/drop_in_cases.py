"""Ordinary inputs for each of mmcv's operators that Surefoot stands in for."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.voxels import GRID
from surefoot.ops import box_corners


class Case(NamedTuple):
    """`work` gives tensors. A share `stray` of their values may differ, for the reason `why`."""

    name: str
    work: Callable[[], Any]
    stray: float = 0
    why: str = ""


def with_gradients(function: Callable[..., Any], *inputs: Tensor) -> Callable[[], Sequence[Tensor]]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def work() -> Sequence[Tensor]:
        result = function(*leaves)
        return result, *torch.autograd.grad(result, leaves, result.detach().cos())

    return work


def cases(ops: ModuleType) -> Iterator[Case]:
    """Tensors are made on the default device."""
    for family in (_polygons, _rare_layers, _boxes, _points, _layers):
        torch.manual_seed(0)
        yield from family(ops)


def pooling_cases(ops: ModuleType) -> Iterator[Case]:
    """At the sizes of Part-A2 and PointRCNN."""
    torch.manual_seed(0)
    points = _uniform(2 * 16384, (-1, -10, -2.2), (20, 10, 1.2)).view(2, -1, 3)
    boxes = _uniform(2 * 128, (0, -10, -2, 3, 1.4, 1.4, -3), (20, 10, 0, 5, 2, 2, 3)).view(2, -1, 7)
    for mode in ("max", "avg"):
        pool = partial(ops.RoIAwarePool3d(14, 128, mode), boxes[0], points[0])
        yield Case(
            f"RoIAwarePool3d, {mode}",
            with_gradients(pool, torch.randn(16384, 16)),
            1e-4,
            "a cell's very edge",
        )
    yield Case("RoIPointPool3d", partial(ops.RoIPointPool3d(512), points, torch.randn(2, 16384, 130), boxes))


def _uniform(count: int, low: Sequence[float], high: Sequence[float]) -> Tensor:
    return torch.lerp(*torch.tensor([low, high], dtype=torch.float32), torch.rand(count, len(low)))


def _kept(suppress: Callable[..., Any], boxes: Tensor, *arguments: Any) -> Tensor:
    result = suppress(boxes, *arguments)
    return boxes.new_zeros(len(boxes)).index_fill_(0, result if isinstance(result, Tensor) else result[1], 1)


def _boxes(ops: ModuleType) -> Iterator[Case]:
    rotated = _uniform(4000, (0, 0, 16, 16, -3), (1024, 1024, 128, 128, 3))
    upright = torch.cat([rotated[:, :2], rotated[:, :2] + rotated[:, 2:4]], 1)
    cuboids = _uniform(4000, (0, -40, -2, 3, 1.4, 1.4, -3), (70, 40, 0, 5, 2, 2, 3))
    scores = torch.randperm(4000) / 4000 + 0.01
    margin = "mmcv widens boxes by 1 cm"
    yield Case("nms", partial(ops.nms, upright, scores, 0.5))
    yield Case("soft_nms", partial(ops.soft_nms, upright[:1000], scores[:1000]))
    yield Case("nms_rotated", partial(_kept, ops.nms_rotated, rotated, scores, 0.3), 1e-3, "rounding")
    yield Case("nms3d", partial(_kept, ops.nms3d, cuboids, scores, 0.3), 1e-2, margin)
    yield Case("nms3d_normal", partial(ops.nms3d_normal, cuboids, scores, 0.3))
    yield Case("bbox_overlaps", partial(ops.bbox_overlaps, upright[:500], upright[500:]))
    iou = partial(ops.box_iou_rotated, rotated[:500], rotated[500:])
    yield Case("box_iou_rotated", iou, 1e-5, "mmcv misjudges sides that nearly coincide")
    yield Case(
        "boxes_overlap_bev", partial(ops.boxes_overlap_bev, cuboids[:500], cuboids[500:]), 1e-3, margin
    )
    near = rotated[None] * torch.tensor([0, 0, 1, 1, 1])
    differentiable = with_gradients(ops.diff_iou_rotated_2d, near[:, :2000] + 5, near[:, 2000:])
    yield Case("diff_iou_rotated_2d", differentiable, 2e-3, "mmcv misorders corners that nearly coincide")


def _points(ops: ModuleType) -> Iterator[Case]:
    points = _uniform(20000, (-1, -10, -3.2, 0), (20, 10, 1.2, 1))
    boxes = _uniform(50, (0, -10, -2, 3, 1.4, 1.4, -3), (20, 10, 0, 5, 2, 2, 3))[None]
    xyz = points[None, :, :3].contiguous()
    yield Case("points_in_boxes_part", partial(ops.points_in_boxes_part, xyz, boxes))
    yield Case("points_in_boxes_all", partial(ops.points_in_boxes_all, xyz, boxes))
    yield Case("points_in_boxes_cpu", partial(ops.points_in_boxes_cpu, xyz.cpu(), boxes.cpu()))
    yield Case("hard voxelization", partial(ops.voxelization, points, *GRID, 32, 16000))

    def cells() -> Tensor:  # mmcv marks only some columns of a point that is outside.
        found = ops.voxelization(points, *GRID, -1, -1)
        return found.masked_fill(found[:, :1] < 0, -1)

    def scatter(reduce: str, features: Tensor) -> Tensor:
        return ops.dynamic_scatter(features, voxels, reduce)[0]

    yield Case("dynamic voxelization", cells)
    voxels = torch.randint(-1, 20, (20000, 3), dtype=torch.int32)
    for reduce in ("max", "mean"):
        yield Case(
            f"dynamic_scatter, {reduce}", with_gradients(partial(scatter, reduce), torch.randn(20000, 64))
        )


def _layers(ops: ModuleType) -> Iterator[Case]:
    maps = torch.randn(2, 64, 64, 80)
    rois = _uniform(256, (0, 0, 0, 16, 16, -3), (2, 320, 256, 128, 128, 3))
    rois[:, 0].floor_().clamp_(max=1)
    upright = torch.cat([rois[:, :3], rois[:, 1:3] + rois[:, 3:5]], 1)
    edge = "a sample on the map's very edge"
    yield Case("roi_align", with_gradients(lambda x: ops.roi_align(x, upright, 7, 0.25), maps), 1e-4, edge)
    largest = with_gradients(lambda x: ops.roi_align(x, upright, 7, 0.25, 2, "max", True), maps)
    yield Case("roi_align, max", largest, 2e-3, "nearly equal maxima")
    yield Case(
        "roi_align_rotated",
        with_gradients(lambda x: ops.roi_align_rotated(x, rois, 7, 0.25, 2), maps),
        1e-3,
        edge,
    )

    large, many = torch.randn(2, 256, 200, 336), rois.repeat(4, 1) * rois.new_tensor([1, 4, 3, 1, 1, 1])
    many[:, 1:3] += torch.randn(1024, 2) * 20
    corners = torch.cat([many[:, :3], many[:, 1:3] + many[:, 3:5]], 1)
    for name, boxes, ratio in (("roi_align", corners, 0), ("roi_align_rotated", many, 2)):
        pool = partial(
            lambda align, *given: align(given[-1], *given[:-1]), getattr(ops, name), boxes, 7, 0.25, ratio
        )
        yield Case(f"{name}, at a detector's size", with_gradients(pool, large), 1e-3, edge)

    logits, labels = torch.randn(100_000, 80) * 2, torch.randint(80, (100_000,))
    for name in ("sigmoid_focal_loss", "softmax_focal_loss"):
        loss = getattr(ops, name)
        yield Case(name, with_gradients(lambda x, loss=loss: loss(x, labels, 2.0, 0.25, None, "sum"), logits))

    def normalize(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        running = torch.zeros_like(bias), torch.ones_like(bias)
        return ops.sync_bn.SyncBatchNormFunction.apply(
            x, *running, weight, bias, 0.1, 1e-5, None, 1, "default"
        )

    yield Case("SyncBatchNorm", with_gradients(normalize, maps, torch.randn(64), torch.randn(64)))
    offset, mask, weight = (
        torch.randn(2, 18, 64, 80),
        torch.rand(2, 9, 64, 80),
        torch.randn(64, 64, 3, 3) / 24,
    )
    kink = "a sample on a cell's very edge"
    plain = with_gradients(lambda *given: ops.deform_conv2d(*given, 1, 1), maps, offset, weight)
    yield Case("deform_conv2d", plain, 1e-4, kink)
    modulated = partial(with_gradients, lambda *given: ops.modulated_deform_conv2d(*given, 1, 1), maps)
    yield Case("modulated_deform_conv2d", modulated(offset, mask, weight, torch.randn(64)), 1e-4, kink)
    yield Case("The same, with offsets of 0", modulated(offset * 0, mask, weight, torch.randn(64)))

    shapes = torch.tensor([[64, 80], [32, 40], [16, 20], [8, 10]])
    starts, keys = shapes.prod(1).cumsum(0) - shapes.prod(1), 6800

    def attend(value: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        function = ops.multi_scale_deform_attn.MultiScaleDeformableAttnFunction
        return function.apply(value, shapes, starts, places, weights, 64)

    inputs = torch.randn(2, keys, 8, 32), torch.rand(2, keys, 8, 4, 4, 2), torch.rand(2, keys, 8, 4, 4) / 8
    yield Case("deformable attention", with_gradients(attend, *inputs), 1e-4, kink)


def _polygons(ops: ModuleType) -> Iterator[Case]:
    """RepPoints on a 1024 x 1024 image with 100 objects."""
    boxes = _uniform(2000, (0, 0, 16, 16, -3), (1024, 1024, 128, 128, 3))
    quads = (box_corners(boxes) + torch.rand(2000, 4, 2)).flatten(1)
    places = torch.rand(21824, 2) * 1024
    sets = (places[:, None] + torch.randn(21824, 9, 2) * 16).flatten(1)
    near = (boxes[:, None, :2] + torch.randn(2000, 9, 2) * 24).flatten(1)
    scores = torch.randperm(2000) / 2000 + 0.01
    misjudged = "mmcv misjudges sides that nearly coincide"
    yield Case("box_iou_quadri", partial(ops.box_iou_quadri, quads[:500], quads[500:]), 1e-5, misjudged)
    yield Case("nms_quadri", partial(_kept, ops.nms_quadri, quads, scores, 0.3), 1e-3, "rounding")
    yield Case("convex_iou", partial(ops.convex_iou, sets, quads[:100]))
    yield Case("convex_giou", partial(ops.convex_giou, near, quads))
    yield Case("min_area_polygons", partial(ops.min_area_polygons, sets), 0.04, "rectangles of equal area")

    def areas() -> Tensor:
        corners = ops.min_area_polygons(sets).view(-1, 4, 2)
        return (corners[:, 1::2] - corners[:, :1]).norm(dim=2).prod(1)

    yield Case("min_area_polygons, their areas", areas)
    yield Case("points_in_polygons", partial(ops.points_in_polygons, places, quads[:90]))

    def chamfer(*outlines: Tensor) -> Tensor:
        return torch.cat(ops.chamfer_distance(*outlines)[:2])

    yield Case("chamfer_distance", with_gradients(chamfer, *torch.rand(2, 2000, 40, 2)))


def _rare_layers(ops: ModuleType) -> Iterator[Case]:
    """At the sizes of their configs' largest level."""
    for kind in ("collect", "distribute"):
        masked = with_gradients(ops.PSAMask(kind, 97), torch.randn(2, 97**2, 32, 64))
        yield Case(f"PSA mask, {kind}", masked)
    maps, weight = torch.randn(2, 256, 100, 168), torch.randn(80, 256, 3, 3) / 48
    mask, bias = (torch.rand(1, 100, 168) > 0.9).float(), torch.randn(80)
    yield Case("masked_conv2d", partial(ops.masked_conv2d, maps[:1], mask, weight, bias, 1))
    taps = torch.rand(2, 25, 200, 336) / 12
    yield Case("carafe", with_gradients(lambda *given: ops.carafe(*given, 5, 1, 2), maps, taps))

    rois = _uniform(512, (0, 0, 0, 16, 16, -3), (2, 672, 400, 112, 112, 3))
    rois[:, 0].floor_().clamp_(max=1)
    upright = torch.cat([rois[:, :3], rois[:, 1:3] + rois[:, 3:5]], 1)
    pool = with_gradients(
        lambda x, offset: ops.deform_roi_pool(x, upright, offset, 7, 0.25), maps, torch.randn(512, 2, 7, 7)
    )
    edge = "a sample on a cell's very edge"
    yield Case("deform_roi_pool", pool, 1e-3, edge)
    for clockwise in (True, False):
        turned = partial(lambda way, x: ops.riroi_align_rotated(x, rois, 7, 0.25, 2, 8, way), clockwise)
        yield Case(f"riroi_align_rotated, {clockwise=}", with_gradients(turned, maps), 1e-3, edge)
    best = _uniform(2 * 100 * 168, (0, 0, 16, 16, -3), (800, 1344, 128, 128, 3)).view(2, 100, 168, 5)
    for points in (1, 5):
        aligned = partial(lambda count, x: ops.rotated_feature_align(x, best, 1 / 8, count), points)
        yield Case(f"rotated_feature_align, {points=}", with_gradients(aligned, maps), 1e-4, edge)
    indices = torch.rand(8, 9).argsort().T.reshape(1, 3, 3, 8).int().contiguous() + 1
    filters = with_gradients(lambda x: ops.active_rotated_filter(x, indices), torch.randn(32, 256, 1, 3, 3))
    yield Case("active_rotated_filter", filters)
