"""Rotated RoIAlign for callers that bring their own autograd function and their own result tensors."""

from functools import partial

import torch
from torch import Tensor

from surefoot._runtime.arguments import check_devices, check_tensor
from surefoot._runtime.checks import run_checked
from surefoot._runtime.declare import kernels
from surefoot._runtime.faults import WORDS
from surefoot._runtime.layout import arithmetic_dtype, dense
from surefoot.ops import _roi_align
from surefoot.ops._roi_align.arguments import check_sampling, check_tensors
from surefoot.ops._roi_align.plan import FIELDS, OP, SPARE_CELLS, Sampling, roi_error

# detectron2 does not clip rotated proposals, and an untrained network's reach thousands of cells.
_SPARE_CELLS = 8192


def pool(
    maps: Tensor, rois: Tensor, pooled: Tensor, scale: float, ratio: int, aligned: bool, radians_a_unit: float
) -> None:
    """Fill `pooled`. A RoI's angle times `radians_a_unit` is ours."""
    rois, sampling, plan = _prepare(maps, rois, pooled, scale, ratio, aligned, radians_a_unit)
    if pooled.numel():
        backend, result = kernels(_roi_align.__name__, rois), dense(pooled)
        explain = partial(roi_error, len(maps), 1, spare_cells=_SPARE_CELLS)
        run_checked(backend.make_plan, rois.device, explain, _outline(maps), rois, None, sampling, plan)
        backend.pool([maps.detach()], plan, result, sampling.ratio)
        pooled.copy_(result)  # Nothing, unless it has gaps.


def pool_backward(
    incoming: Tensor, rois: Tensor, gradient: Tensor,
    scale: float, ratio: int, aligned: bool, radians_a_unit: float,
) -> None:  # fmt: skip
    """Fill `gradient`, which has the shape of the maps."""
    incoming = incoming.detach().to(gradient.dtype)
    rois, sampling, plan = _prepare(gradient, rois, incoming, scale, ratio, aligned, radians_a_unit)
    if incoming.numel() == 0 or gradient.numel() == 0:
        gradient.zero_()
        return
    backend, result = kernels(_roi_align.__name__, rois), dense(gradient)
    unread = rois.new_zeros(WORDS, dtype=torch.int64)  # The forward pass has reported any bad RoI.
    backend.make_plan(_outline(gradient), rois, None, sampling, plan, unread)
    backend.pool_backward(incoming, plan, [result])
    gradient.copy_(result)


def _outline(maps: Tensor) -> list[Tensor]:
    """What the plan is told of the maps. It reads their size only to limit that of the RoIs."""
    images, channels, height, width = maps.shape
    return [torch.empty(images, channels, height + _SPARE_CELLS - SPARE_CELLS, width, device="meta")]


def _prepare(
    maps: Tensor, rois: Tensor, pooled: Tensor, scale: float, ratio: int, aligned: bool, radians_a_unit: float
) -> tuple[Tensor, Sampling, Tensor]:
    check_tensors(maps, rois, None)
    check_tensor(OP, "output", pooled, (len(rois), maps.shape[1], "height", "width"), (maps.dtype,))
    check_devices(OP, features=maps, output=pooled)
    sampling = check_sampling(tuple(pooled.shape[2:]), scale, max(ratio, 0), aligned, 1, 0)
    ours = rois.detach().to(arithmetic_dtype(rois), copy=True)
    ours[:, 3:5].clamp_(min=0)
    if radians_a_unit != 1:
        ours[:, 5].mul_(radians_a_unit)
    return ours, sampling, maps.new_empty((FIELDS, len(rois)), dtype=arithmetic_dtype(maps))
