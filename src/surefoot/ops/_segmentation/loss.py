"""Bilinear resize and cross-entropy in one operator."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surefoot._runtime.arguments import FLOATS, bad_argument, check_devices, check_tensor
from surefoot._runtime.declare import kernels, operator
from surefoot._runtime.layout import arithmetic_dtype, dense, memory_format
from surefoot.ops._segmentation.labels import check_labels, check_logits_and_target

_OP = "resize_cross_entropy"


class LossStats(NamedTuple):
    """A loss and what its pass learned on the way, as scalar tensors on the inputs' device.

    Attributes:
        loss: The weighted mean over the pixels that count.
        accuracy: The fraction of labelled pixels whose highest logit is their label, from 0 to 1.
        weight: The mean's denominator, with which the losses of several batches or ranks combine exactly.

    Example:
        >>> target = torch.tensor([[[0, 1, 255, 255]]])
        >>> ops.resize_cross_entropy_with_stats(torch.zeros(1, 2, 1, 2), target)
        LossStats(loss=tensor(0.6931), accuracy=tensor(0.5000), weight=tensor(2.))
    """

    loss: Tensor
    accuracy: Tensor
    weight: Tensor


def resize_cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = 255,
    weight: Tensor | None = None,
    align_corners: bool = False,
    ohem_threshold: float | None = None,
    ohem_min_kept: int = 0,
) -> Tensor:
    """The mean cross-entropy of `logits` resized bilinearly to `target`, never holding them at that size.

    Args:
        logits: `(N, C, h, w)`, of any float dtype, in either memory format.
        target: `(N, H, W)` integer labels.
        ignore_index: The label of pixels that do not count. If none counts, loss and gradient are 0.
        weight: `(C,)` class weights. The mean divides by the counted pixels' weights, as torch's does.
        align_corners: As in `F.interpolate`.
        ohem_threshold: Count only hard pixels: those whose label has a probability below this.
        ohem_min_kept: Also count the `N * ohem_min_kept` hardest pixels of the batch, and any that tie with
            them. Without a threshold, count only those.

    Returns:
        A float32 scalar, or float64 for float64 logits.

    Raises:
        InputError: A label is neither a class nor `ignore_index`.

    Example:
        >>> logits = torch.zeros(2, 4, 8, 8, requires_grad=True)
        >>> loss = ops.resize_cross_entropy(logits, torch.randint(4, (2, 64, 64)))
        >>> loss.backward()
        >>> round(loss.item(), 3), logits.grad.shape  # A guess among four classes costs log(4).
        (1.386, torch.Size([2, 4, 8, 8]))
    """
    return resize_cross_entropy_with_stats(
        logits,
        target,
        ignore_index=ignore_index,
        weight=weight,
        align_corners=align_corners,
        ohem_threshold=ohem_threshold,
        ohem_min_kept=ohem_min_kept,
    ).loss


def resize_cross_entropy_with_stats(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = 255,
    weight: Tensor | None = None,
    align_corners: bool = False,
    ohem_threshold: float | None = None,
    ohem_min_kept: int = 0,
) -> LossStats:
    """`resize_cross_entropy`, with the pixel accuracy from the same pass.

    It takes `(N, C, h, w)` logits and `(N, H, W)` labels, and returns three scalars.

    Example:
        >>> logits = torch.tensor([[[[3.0, 0]], [[0, 3]]]])  # Class 0 on the left, and 1 on the right.
        >>> ops.resize_cross_entropy_with_stats(logits, torch.tensor([[[0, 1, 1, 1]]])).accuracy
        tensor(0.7500)
    """
    check_logits_and_target(_OP, logits, target, ignore_index)
    if weight is not None:
        check_tensor(_OP, "weight", weight, (logits.shape[1],), FLOATS)
        check_devices(_OP, logits=logits, weight=weight)
        if weight.requires_grad and torch.is_grad_enabled():
            raise bad_argument(_OP, "weight", "differentiable", "a constant", "Pass weight.detach().")
        weight = weight.to(arithmetic_dtype(logits)).contiguous()
    if ohem_threshold is not None and not 0 < ohem_threshold <= 1:
        raise bad_argument(_OP, "ohem_threshold", ohem_threshold, "a probability above 0, such as 0.7")
    if not hasattr(ohem_min_kept, "__index__") or ohem_min_kept < 0:
        raise bad_argument(_OP, "ohem_min_kept", ohem_min_kept, "a number of pixels, 0 or more")
    easy_loss = None if ohem_threshold is None else -math.log(ohem_threshold)
    arguments = (target, weight, int(ignore_index), bool(align_corners), easy_loss, int(ohem_min_kept))
    if logits.requires_grad and torch.is_grad_enabled():
        return LossStats(*_ResizeCrossEntropy.apply(logits, *arguments))
    return LossStats(*_resize_cross_entropy(logits, *arguments, False)[:3])


def _empty_outputs(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The three statistics and, if the last argument asks for it, the gradient."""
    real = arithmetic_dtype(logits)
    # A float16 gradient would underflow before a loss scale reached it.
    dtype = real if logits.dtype == torch.float16 else logits.dtype
    like = logits if arguments[-1] else logits[:0]
    gradient = torch.empty_like(like, dtype=dtype, memory_format=memory_format(logits))
    return (
        logits.new_empty((), dtype=real),
        logits.new_empty((), dtype=real),
        logits.new_empty((), dtype=real),
        gradient,
    )


@operator(fake=_empty_outputs, reads_values=True)
def _resize_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    align_corners: bool,
    easy_loss: float | None,
    least_kept: int,
    with_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradient is made here, not in backward, so that the GPU works on while autograd starts up."""
    loss, accuracy, total_weight, gradient = _empty_outputs(logits, with_gradient)
    if target.numel() == 0:
        return loss.zero_(), accuracy.zero_(), total_weight.zero_(), gradient.zero_()
    family, logits, target = kernels(__package__, logits), dense(logits), target.contiguous()
    check_labels(_OP, target, logits.shape[1], ignore_index)

    normalizers = loss.new_empty(target.shape)  # Each pixel's log-sum-exp, or infinity unless it counts.
    pixel_losses = torch.empty_like(normalizers) if least_kept else None
    # The kernel can apply a threshold, but only the whole batch shows which pixels are the hardest.
    dropped_up_to = -1.0 if least_kept or easy_loss is None else easy_loss
    family.cross_entropy(
        *(logits, target, weight, ignore_index, align_corners, dropped_up_to),
        *(loss, accuracy, total_weight, normalizers, pixel_losses),
    )
    if pixel_losses is not None:
        easy = _easy_pixels(pixel_losses, easy_loss, least_kept * len(target))
        normalizers.masked_fill_(easy, math.inf)
        weights = (~easy).to(loss.dtype)
        if weight is not None:
            weights *= weight[target.long().clamp(0, len(weight) - 1)]
        total_weight = weights.sum()
        loss = torch.where(total_weight == 0, 0, (weights * pixel_losses).sum() / total_weight)
    if with_gradient:
        family.cross_entropy_gradient(
            logits, target, weight, align_corners, normalizers, total_weight, gradient
        )
    return loss, accuracy, total_weight, gradient


def _easy_pixels(pixel_losses: Tensor, easy_loss: float | None, least_kept: int) -> Tensor:
    """Which pixels OHEM drops. Unlabelled ones have a negative loss; NaN is kept, so that it shows."""
    hardest = pixel_losses.flatten().topk(min(least_kept, pixel_losses.numel()), sorted=False).values
    easy = pixel_losses < hardest.min().clamp(min=0)
    return easy if easy_loss is None else easy & (pixel_losses <= easy_loss)


class _ResizeCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        ignore_index: int,
        align_corners: bool,
        easy_loss: float | None,
        least_kept: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        loss, accuracy, total_weight, gradient = _resize_cross_entropy(
            logits, target, weight, ignore_index, align_corners, easy_loss, least_kept, True
        )
        ctx.save_for_backward(gradient)
        ctx.mark_non_differentiable(accuracy, total_weight)
        ctx.set_materialize_grads(False)
        return loss, accuracy, total_weight

    @staticmethod
    def backward(ctx: Any, loss_gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(f"{_OP} has no second derivative, so it cannot take create_graph=True")
        gradient = None if loss_gradient is None else ctx.saved_tensors[0] * loss_gradient
        return gradient, None, None, None, None, None, None
