"""Deformable RoI pooling, and R3Det's feature alignment."""

from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot._runtime.arguments import FLOATS, check_devices, check_tensor
from surefoot._runtime.layout import arithmetic_dtype
from surefoot.compat._mmcv.roi_align import check_rois
from surefoot.compat._shared.boxes import constant
from surefoot.ops._bilinear import Axis, Sums, neighbours


def deform_roi_pool_forward(
    input: Tensor, rois: Tensor, offset: Tensor, output: Tensor, pooled_height: int, pooled_width: int,
    spatial_scale: float, sampling_ratio: int, gamma: float,
) -> None:  # fmt: skip
    check_rois("deform_roi_pool", input, rois)
    if offset.numel():
        check_tensor("deform_roi_pool", "offset", offset, (len(rois), 2, pooled_height, pooled_width), FLOATS)
        check_devices("deform_roi_pool", input=input, offset=offset)
    if output.numel():
        bins = _Bins(input, rois, offset, (pooled_width, pooled_height), spatial_scale, sampling_ratio, gamma)
        means = bins.sums(bins.y, bins.x).of(input.detach()).div_(bins.samples)
        output.copy_(means.view(len(rois), pooled_height, pooled_width, -1).permute(0, 3, 1, 2))


def deform_roi_pool_backward(
    grad_output: Tensor, input: Tensor, rois: Tensor, offset: Tensor, grad_input: Tensor, grad_offset: Tensor,
    pooled_height: int, pooled_width: int, spatial_scale: float, sampling_ratio: int, gamma: float,
) -> None:  # fmt: skip
    if grad_output.numel() == 0:
        return
    bins = _Bins(input, rois, offset, (pooled_width, pooled_height), spatial_scale, sampling_ratio, gamma)
    incoming = grad_output.permute(0, 2, 3, 1).flatten(0, 2) / bins.samples
    grad_input.copy_(bins.sums(bins.y, bins.x).spread(incoming))
    if offset.numel() == 0:
        return
    # Unlike its values, mmcv's slopes weigh the cells by a sample's place before it is moved into the map.
    x, y = (
        axis._replace(weights=torch.stack([axis.cells[:, 1] - places, places - axis.cells[:, 0]], 1))
        for axis, places in zip((bins.x, bins.y), bins.places.nan_to_num(0, 0, 0).T, strict=True)
    )
    slope, maps = constant((-1.0, 1.0), incoming.dtype, incoming.device).expand_as(x.weights), input.detach()
    for axis, pair in enumerate([(y, x._replace(weights=slope)), (y._replace(weights=slope), x)]):
        found = (bins.sums(*pair).of(maps) * incoming).sum(1).view(-1, pooled_height, pooled_width)
        grad_offset[:, axis] = found * (gamma * bins.sides[:, axis, None, None])


class _Bins:
    """The samples of RoIAlign's bins, each bin moved by its offset. Pairs are `(x, y)`."""

    def __init__(
        self, maps: Tensor, rois: Tensor, offset: Tensor, size: tuple[int, int], scale: float, ratio: int,
        gamma: float,
    ) -> None:  # fmt: skip
        real, device, bins = arithmetic_dtype(maps), maps.device, size[0] * size[1]
        first, last = (rois.detach()[:, 1:].to(real) * scale - 0.5).split(2, 1)
        self.sides, self._shape = last - first, maps.shape
        steps = self.sides / constant(size, real, device)
        grids = (torch.full_like(steps, ratio) if ratio > 0 else steps.ceil().clamp_(min=0)).long()
        counts = grids.prod(1).repeat_interleave(bins)
        self.samples, self._starts = counts.clamp(min=1)[:, None].to(real), counts.cumsum(0) - counts

        bin = torch.repeat_interleave(counts)
        roi, sample = bin // bins, torch.arange(len(bin), device=device) - self._starts[bin]
        start, step, grid = first[roi], steps[roi], grids[roi]
        if offset.numel():
            start += gamma * self.sides[roi] * offset.detach().permute(0, 2, 3, 1).flatten(0, 2)[bin]
        in_roi = torch.stack([bin % size[0], bin % bins // size[0]], 1)
        in_bin = torch.stack([sample % grid[:, 0], sample // grid[:, 0]], 1).to(real) + 0.5
        self.places, self._images = start + in_roi * step + in_bin * step / grid, rois[roi, 0].long()
        self.x, self.y = (neighbours(self.places[:, axis], maps.shape[3 - axis]) for axis in range(2))

    def sums(self, y: Axis, x: Axis) -> Sums:
        return Sums(self._shape, self._images, y, x, self._starts)


def rotated_feature_align_forward(
    features: Tensor, best_bboxes: Tensor, output: Tensor, spatial_scale: float, points: int
) -> None:
    """Each pixel gains the features at its box's centre, and with five points at its corners too."""
    check_tensor("rotated_feature_align", "features", features, ("N", "C", "H", "W"), FLOATS)
    check_devices("rotated_feature_align", features=features, best_rbboxes=best_bboxes)
    sums = _at_boxes(features, best_bboxes, spatial_scale, points).of(features.detach())
    torch.add(features.detach(), _as_maps(sums, features.shape), out=output)


def rotated_feature_align_backward(
    top_grad: Tensor, best_bboxes: Tensor, bottom_grad: Tensor, spatial_scale: float, points: int
) -> None:
    sums = _at_boxes(top_grad, best_bboxes, spatial_scale, points)
    torch.add(top_grad, sums.spread(top_grad.permute(0, 2, 3, 1).flatten(0, 2)), out=bottom_grad)


def _as_maps(rows: Tensor, shape: Sequence[int]) -> Tensor:
    return rows.view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2)


def _at_boxes(maps: Tensor, boxes: Tensor, scale: float, points: int) -> Sums:
    """mmcv reads a box's first column as y, and its second as x."""
    (images, _, height, width), real = maps.shape, arithmetic_dtype(maps)
    boxes = boxes.detach().flatten(0, -2).to(real)
    check_tensor("rotated_feature_align", "best_rbboxes", boxes, (images * height * width, 5), FLOATS)
    y, x, wide, tall = (boxes[:, :4] * scale).split(1, 1)
    if points > 1:
        along = wide * constant((0, 0.5, -0.5, -0.5, 0.5), real, maps.device)
        across = tall * constant((0, 0.5, 0.5, -0.5, -0.5), real, maps.device)
        cos, sin = boxes[:, 4:].cos(), boxes[:, 4:].sin()
        x, y = x + along * cos - across * sin, y + along * sin + across * cos
    samples = torch.arange(x.numel(), device=maps.device)
    down, sideways = neighbours(y.flatten(), height), neighbours(x.flatten(), width)
    return Sums(maps.shape, samples // (height * width * points), down, sideways, samples[::points])
