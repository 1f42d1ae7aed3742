"""The passes that make a segmentation loss and its gradient, in their order."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from surefoot._runtime.declare import kernels, operator
from surefoot._runtime.layout import arithmetic_dtype, dense, memory_format
from surefoot.ops._segmentation.labels import check_labels
from surefoot.ops._segmentation.lovasz import lovasz_loss
from surefoot.ops._segmentation.terms import Factors, Terms, overlap_loss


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
def _segmentation_loss(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    op: str,
    listed_terms: Sequence[float],
    ignore_index: int,
    align_corners: bool,
    easy_loss: float | None,
    least_kept: int,
    across_ranks: bool,
    with_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradient is made here, not in backward, so that the GPU works on while autograd starts up."""
    loss, accuracy, total_weight, gradient = _empty_outputs(logits, with_gradient)
    terms, classes = Terms(*listed_terms), logits.shape[1]
    has_overlap = bool(terms.dice or terms.tversky)
    ranks = dist.get_world_size() if across_ranks and dist.is_available() and dist.is_initialized() else 1
    if target.numel() == 0:
        sums = loss.new_zeros((3, classes), dtype=torch.float64) if has_overlap else None
        sums = _joined(total_weight.zero_(), sums, ranks)[1]
        loss = loss.zero_() if sums is None else loss.copy_(overlap_loss(sums, weight, terms)[0])
        return loss, accuracy.zero_(), total_weight, gradient.zero_()
    family, logits, target = kernels(__package__, logits), dense(logits), target.contiguous()
    check_labels(op, target, classes, ignore_index)
    target = target if target.ndim == 3 else target[None, None]

    normalizers = loss.new_empty(target.shape)  # Each pixel's log-sum-exp, or infinity unless it counts.
    # Each pixel's cross-entropy, or -1 unless it is kept. With these, one that OHEM drops still counts above.
    pixel_losses = None if terms.is_plain and not least_kept else torch.empty_like(normalizers)
    # The kernel can apply a threshold, but only the whole batch shows which pixels are the hardest.
    dropped_up_to = -1.0 if least_kept or easy_loss is None else easy_loss
    family.cross_entropy(
        *(logits, target, weight, ignore_index, align_corners, dropped_up_to),
        *(loss, accuracy, total_weight, normalizers, pixel_losses),
    )
    if pixel_losses is not None and least_kept:
        easy = _easy_pixels(pixel_losses, easy_loss, least_kept * len(target))
        weights = (~easy).to(loss.dtype)
        if weight is not None:
            weights *= weight[target.long().clamp(0, classes - 1)]
        total_weight = weights.sum()
        loss = torch.where(total_weight == 0, 0, (weights * pixel_losses).sum() / total_weight)
        if terms.is_plain:
            normalizers.masked_fill_(easy, math.inf)
        else:
            pixel_losses.masked_fill_(easy, -1)

    passed = (logits, target, weight, align_corners, normalizers)
    sums = family.class_sums(logits, target, align_corners, normalizers) if has_overlap else None
    divisor, sums = _joined(total_weight, sums, ranks)
    if terms.is_plain:
        if ranks > 1:
            loss = loss * total_weight / divisor.clamp(min=1e-30)
        if with_gradient:
            family.gradient(*passed, divisor, None, gradient)
        return loss, accuracy, total_weight, gradient

    overlap, slopes = (None, None) if sums is None else overlap_loss(sums, weight, terms)
    # Each rank has a part of this term's gradient, and DDP will take the parts' mean.
    slopes = (slopes * ranks).to(loss.dtype) if slopes is not None and with_gradient else None
    factors = Factors(
        torch.empty_like(normalizers),
        torch.empty_like(normalizers),
        torch.empty_like(normalizers) if terms.label_smoothing else None,
        None if slopes is None else slopes[0],
    )
    loss = family.pixel_terms(*passed, pixel_losses, divisor, slopes, terms, factors)
    if overlap is not None:
        loss += overlap
    if terms.lovasz:
        lovasz, gathered, weighted = lovasz_loss(*passed, with_gradient)
        loss.add_(lovasz, alpha=terms.lovasz)
        if with_gradient:
            factors.probability.sub_(weighted, alpha=terms.lovasz)
            rest = torch.empty_like(gradient, dtype=loss.dtype)  # The parts mostly cancel, so round once.
            family.gradient(*passed, None, factors, rest)
            gradient.copy_(rest.add_(gathered, alpha=terms.lovasz))
    elif with_gradient:
        family.gradient(*passed, None, factors, gradient)
    return loss, accuracy, total_weight, gradient


def _joined(total_weight: Tensor, sums: Tensor | None, ranks: int) -> tuple[Tensor, Tensor | None]:
    """The ranks' mean weight and their added sums, in one collective."""
    if ranks == 1:
        return total_weight, sums
    packed = torch.cat([total_weight.double()[None], *([] if sums is None else sums)])
    dist.all_reduce(packed)
    return (packed[0] / ranks).to(total_weight.dtype), None if sums is None else packed[1:].view_as(sums)


def _easy_pixels(pixel_losses: Tensor, easy_loss: float | None, least_kept: int) -> Tensor:
    """Which pixels OHEM drops. Unlabelled ones have a negative loss; NaN is kept, so that it shows."""
    hardest = pixel_losses.flatten().topk(min(least_kept, pixel_losses.numel()), sorted=False).values
    easy = pixel_losses < hardest.min().clamp(min=0)
    return easy if easy_loss is None else easy & (pixel_losses <= easy_loss)


@operator(fake=lambda gradient, factor: torch.empty_like(gradient))
def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """Of a dense tensor. torch multiplies by a number that is on the GPU at a third of this speed."""
    result = torch.empty_like(gradient)
    kernels(__package__, gradient).scale(gradient, factor, result)
    return result


class _SegmentationLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, arguments: tuple[Any, ...]) -> tuple[Tensor, Tensor, Tensor]:
        loss, accuracy, total_weight, gradient = _segmentation_loss(logits, *arguments, True)
        ctx.save_for_backward(gradient)
        ctx.mark_non_differentiable(accuracy, total_weight)
        ctx.set_materialize_grads(False)
        return loss, accuracy, total_weight

    @staticmethod
    def backward(ctx: Any, loss_gradient: Tensor | None, *_: None) -> tuple[Tensor | None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("the fused loss has no second derivative, so it cannot take create_graph=True")
        return None if loss_gradient is None else _scaled(ctx.saved_tensors[0], loss_gradient), None


def loss_and_statistics(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Takes the raw operator's arguments but the last."""
    if logits.requires_grad and torch.is_grad_enabled():
        return _SegmentationLoss.apply(logits, arguments)
    return _segmentation_loss(logits, *arguments, False)[:3]
