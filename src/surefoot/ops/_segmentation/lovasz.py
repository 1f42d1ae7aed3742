"""The Lovász-softmax loss (Berman et al., 2018). It sorts each class's errors, so it is made of torch's sort.

A few classes are resized at a time. No shape depends on a value, so a CUDA graph can hold it.
"""

import math

import torch
from torch import Tensor

from surefoot.ops._resize import _resize_bilinear, _resize_bilinear_backward
from surefoot.ops._segmentation.labels import LOWEST_LOGIT

_ERRORS_AT_ONCE = 2**22


def lovasz_loss(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    align_corners: bool,
    normalizers: Tensor,
    with_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss and, if asked for, the two parts of its gradient.

    Softmax turns the slopes `g` by the probabilities into `p * g - p * sum(p * g)`. The first part comes
    gathered to the shape of `logits`. The second is that sum at each pixel.
    """
    classes, real, device = logits.shape[1], normalizers.dtype, logits.device
    planes = logits.transpose(0, 1).to(real).clamp(min=LOWEST_LOGIT).contiguous()
    labels = torch.where(normalizers == math.inf, classes, target.int()).flatten()
    present = planes.new_zeros(classes + 1).index_fill_(0, labels.long().clamp_(0, classes), 1)[:classes]
    share = present if weight is None else present * weight
    share = (share / share.sum().clamp(min=1e-30))[:, None]

    numbers = torch.arange(classes, dtype=torch.int32, device=device)[:, None]
    ranks = torch.arange(1, len(labels) + 1, dtype=torch.int32, device=device)
    loss, gathered, weighted = planes.new_zeros(()), torch.empty_like(planes), torch.zeros_like(normalizers)
    step = max(_ERRORS_AT_ONCE // len(labels), 1)
    for first in range(0, classes, step):
        part = slice(first, first + step)
        resized = _resize_bilinear(planes[part], *target.shape[1:], align_corners).contiguous()
        probabilities = resized.sub_(normalizers).exp_().flatten(1)
        own = labels == numbers[part]
        errors, order = torch.where(own, 1 - probabilities, probabilities).sort(descending=True, stable=True)
        own = own.gather(1, order)
        steps = _jaccard_steps(own, ranks, real).mul_(share[part])
        loss += (errors * steps).sum()
        if with_gradient:
            slopes = errors.scatter_(1, order, torch.where(own, -steps, steps))
            products = slopes.mul_(probabilities).view_as(resized)
            weighted += products.sum(0)
            gathered[part] = _resize_bilinear_backward(products, *logits.shape[2:], align_corners)
    return loss, gathered.transpose(0, 1), weighted


def _jaccard_steps(own: Tensor, ranks: Tensor, real: torch.dtype) -> Tensor:
    """How much IoU each further mistake costs. A difference of two IoUs would be mostly rounding."""
    # Along a few long rows, a GPU would do this serially.
    running = own.flatten().cumsum(0, dtype=torch.int32).view_as(own)
    left = running[:, -1:] - running
    union = (left + ranks).to(real)  # The class's pixels, and the others' that are mistaken for it so far.
    return torch.where(own, 1, left / (union - 1).clamp_(min=1)).div_(union)
