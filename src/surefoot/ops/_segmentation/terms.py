"""The terms that a segmentation loss adds up, and what each contributes to its gradient."""

import math
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot._runtime.arguments import bad_argument
from surefoot.errors import _unknown_name

NAMES = ("ce", "focal", "dice", "tversky", "lovasz")
# `1 - p` is raised to this, since the focal term's slope has no bound there for a gamma below 1.
LEAST_DOUBT = 1e-7


class Terms(NamedTuple):
    """The weight of each of `NAMES`, then their options."""

    ce: float
    focal: float
    dice: float
    tversky: float
    lovasz: float
    label_smoothing: float
    focal_gamma: float
    tversky_alpha: float
    tversky_beta: float

    @property
    def is_plain(self) -> bool:
        return self[:6] == (1, 0, 0, 0, 0, 0)


class Factors(NamedTuple):
    """The gradient at one pixel, for a class `c` of probability `p`, is

    `p * (probability + classes[c]) - label * (c is the label) - smoothing * weight[c]`.

    `classes` is `(C,)` and the others are `(N, H, W)`. None stands for zeros.
    """

    probability: Tensor
    label: Tensor
    smoothing: Tensor | None
    classes: Tensor | None


def parse_terms(
    op: str, loss: str, label_smoothing: float, focal_gamma: float, tversky_alpha: float, tversky_beta: float
) -> Terms:
    allowed = "a sum of names, each with any positive weight, such as 'ce+dice' or 'focal+0.5*lovasz'"
    if not isinstance(loss, str):
        raise bad_argument(op, "loss", repr(loss), allowed)
    weights: dict[str, float] = {}
    for term in loss.split("+"):
        *factors, name = (word.strip() for word in term.split("*"))
        factor = "*".join(factors) if factors else "1"
        is_number = factor.replace(".", "", 1).isdecimal()
        if not (name[:1].isalpha() and is_number and float(factor) > 0) or name in weights:
            raise bad_argument(op, "loss", repr(loss), allowed, f"Use each once: {', '.join(NAMES)}.")
        if name not in NAMES:
            raise _unknown_name("loss", name, NAMES, op)
        weights[name] = float(factor)
    if not (isinstance(label_smoothing, Real) and 0 <= label_smoothing <= 1):
        raise bad_argument(op, "label_smoothing", repr(label_smoothing), "from 0 to 1, such as 0.1")
    if not (isinstance(focal_gamma, Real) and 0 <= focal_gamma < math.inf):
        raise bad_argument(op, "focal_gamma", repr(focal_gamma), "a number, 0 or more")
    for name, value in (("tversky_alpha", tversky_alpha), ("tversky_beta", tversky_beta)):
        if not (isinstance(value, Real) and 0 < value < math.inf):
            raise bad_argument(op, name, repr(value), "a number above 0")
    options = (label_smoothing, focal_gamma, tversky_alpha, tversky_beta)
    return Terms(*(weights.get(name, 0.0) for name in NAMES), *(float(option) for option in options))


def overlap_loss(sums: Tensor, weight: Tensor | None, terms: Terms) -> tuple[Tensor, Tensor]:
    """Dice and Tversky, and their `(2, C)` slopes by the first two rows of `sums`.

    Its rows are each class's probability over all labelled pixels, that over its own, and their number.
    """
    predicted, overlap, truth = sums
    present = (truth > 0).to(sums.dtype)
    share = present / len(present) if weight is None else present * weight / weight.sum().clamp(min=1e-30)
    truth = truth.clamp(min=1)  # An absent class has no share, and must not divide by 0.
    parts = []
    for scale, alpha, beta in (
        (terms.dice, 0.5, 0.5),
        (terms.tversky, terms.tversky_alpha, terms.tversky_beta),
    ):
        if scale:
            rest = 1 - alpha - beta
            whole = (beta * truth).add_(predicted, alpha=alpha).add_(overlap, alpha=rest)
            score, scaled = overlap / whole, scale * share
            slopes = torch.stack([alpha * score, rest * score - 1]) * (scaled / whole)
            parts.append((scaled @ (1 - score), slopes))
    return parts[0] if len(parts) == 1 else (parts[0][0] + parts[1][0], parts[0][1] + parts[1][1])
