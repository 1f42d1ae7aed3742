"""The definitions of the segmentation operators."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot.ops._resize.reference import resize_bilinear
from surefoot.ops._segmentation.terms import parse_terms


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
    weights = weights * _hard(losses, ohem_threshold, ohem_min_kept * len(target))
    accuracy = (scores.argmax(1) == labels).double().sum() / max(len(labels), 1)
    return (weights * losses).sum() / (weights.sum().item() or 1), accuracy, weights.sum()


def segmentation_loss(
    logits: Tensor,
    target: Tensor,
    loss: str = "ce",
    *,
    ignore_index: int = 255,
    weight: Tensor | None = None,
    align_corners: bool = False,
    label_smoothing: float = 0.0,
    focal_gamma: float = 2.0,
    tversky_alpha: float = 0.3,
    tversky_beta: float = 0.7,
    ohem_threshold: float | None = None,
    ohem_min_kept: int = 0,
) -> Tensor:
    terms = parse_terms("reference", loss, label_smoothing, focal_gamma, tversky_alpha, tversky_beta)
    if logits.ndim == 2:
        scores, labels, images = (
            logits.double()[target != ignore_index],
            target[target != ignore_index].long(),
            1,
        )
    else:
        (scores, labels), images = _labelled_pixels(logits, target, ignore_index, align_corners), len(target)
    classes = logits.shape[1]
    weight = scores.new_ones(classes) if weight is None else weight.double()
    logs, probabilities, own = scores.log_softmax(1), scores.softmax(1), F.one_hot(labels, classes).double()

    hard = _hard(-(logs * own).sum(1), ohem_threshold, ohem_min_kept * images)
    smoothed = -(((1 - label_smoothing) * own + label_smoothing / classes) * logs) @ weight
    strength = terms.ce + terms.focal * ((1 - own) * probabilities).sum(1) ** focal_gamma
    divisor = weight[labels][hard].sum().item()
    total = (strength * smoothed)[hard].sum() * (1 / divisor if divisor else 0)

    columns = list(zip(probabilities.T, own.T, strict=True))
    for c in (present := labels.unique()).tolist():
        p, t = columns[c]
        for scale, alpha, beta in ((terms.dice, 0.5, 0.5), (terms.tversky, tversky_alpha, tversky_beta)):
            index = p @ t / (p @ t + alpha * p @ (1 - t) + beta * (1 - p) @ t)
            total = total + scale * (1 - index) * weight[c] / (weight.sum().item() or 1)
        if terms.lovasz:
            total = total + terms.lovasz * _lovasz(p, t) * weight[c] / (weight[present].sum().item() or 1)
    return total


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


def _hard(losses: Tensor, threshold: float | None, least_kept: int) -> Tensor:
    if threshold is None and not least_kept:
        return torch.ones_like(losses, dtype=torch.bool)
    hard = (-losses).exp() < (threshold or 0)
    if hardest := losses.sort(descending=True).values[:least_kept].tolist():
        hard |= losses >= hardest[-1]
    return hard


def _lovasz(probabilities: Tensor, own: Tensor) -> Tensor:
    """Each error, largest first, times what the IoU loses once that pixel is wrong as well."""
    errors, order = (own - probabilities).abs().sort(descending=True, stable=True)
    iou = (own.sum() - own[order].cumsum(0)) / (own.sum() + (1 - own[order]).cumsum(0))
    return errors @ -iou.diff(prepend=iou.new_ones(1))
