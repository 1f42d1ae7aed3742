"""The definitions of the segmentation operators."""

from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot.ops._resize.reference import resize_bilinear


def resize_cross_entropy_with_stats(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = 255,
    weight: Tensor | None = None,
    align_corners: bool = False,
    ohem_threshold: float | None = None,
    ohem_min_kept: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    scores, labels = _labelled_pixels(logits, target, ignore_index, align_corners)
    losses = -scores.log_softmax(1).gather(1, labels[:, None])[:, 0]
    weights = torch.ones_like(losses) if weight is None else weight.double()[labels]
    if ohem_threshold is not None or ohem_min_kept:
        hard = (-losses).exp() < (ohem_threshold or 0)
        if hardest := losses.sort(descending=True).values[: ohem_min_kept * len(target)].tolist():
            hard |= losses >= hardest[-1]
        weights = weights * hard
    accuracy = (scores.argmax(1) == labels).double().sum() / max(len(labels), 1)
    return (weights * losses).sum() / (weights.sum().item() or 1), accuracy, weights.sum()


def resize_argmax(logits: Tensor, size: Sequence[int], *, align_corners: bool = False) -> Tensor:
    return resize_bilinear(logits, size, align_corners).argmax(1)


def resize_confusion_matrix(
    logits: Tensor, target: Tensor, *, ignore_index: int = 255, align_corners: bool = False
) -> Tensor:
    scores, labels = _labelled_pixels(logits, target, ignore_index, align_corners)
    classes = logits.shape[1]
    return (labels * classes + scores.argmax(1)).bincount(minlength=classes**2).view(classes, classes)


def _labelled_pixels(
    logits: Tensor, target: Tensor, ignore_index: int, align_corners: bool
) -> tuple[Tensor, Tensor]:
    labelled = target.long() != ignore_index
    resized = resize_bilinear(logits, target.shape[1:], align_corners)
    return resized.permute(0, 2, 3, 1)[labelled], target.long()[labelled]
