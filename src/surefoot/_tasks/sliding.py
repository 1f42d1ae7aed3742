"""Sliding-window inference: a segmenter's logits, averaged where windows overlap."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot import ops


def slide(
    logits_of: Callable[[Tensor], Tensor],
    read: Callable[[slice, slice], Tensor],
    size: tuple[int, int],
    *,
    window: tuple[int, int],
    overlap: float,
    align_corners: bool,
    pixels_a_batch: int,
    columns: slice | None = None,
    feathered: bool = False,
) -> Iterator[tuple[slice, Tensor]]:
    """Rows, with their `(N, classes, rows, columns)` logits. Only one row of windows is held.

    Args:
        read: Gives the network's `(N, bands, H, W)` input for rows and columns.
        columns: The only ones that are wanted. Windows lie where they would for the whole width.
        feathered: Each window fades out across the overlap, so the logits have no step at its edge.
    """
    (height, width), columns = size, columns or slice(0, size[1])
    tall, wide = min(window[0], height), min(window[1], width)
    lefts = [left for left in _starts(width, wide, overlap) if columns.start - wide < left < columns.stop]
    spans = [slice(left - lefts[0], left - lefts[0] + wide) for left in lefts]
    wanted = slice(columns.start - lefts[0], columns.stop - lefts[0])
    weights = torch.outer(*(_ramp(side, overlap * feathered) for side in (tall, wide)))
    sums = totals = torch.empty(0)
    for top, next_top in pairwise([*_starts(height, tall, overlap), height]):
        inputs = read(slice(top, top + tall), slice(lefts[0], lefts[-1] + wide))
        at_once = max(1, pixels_a_batch // (len(inputs) * tall * wide))
        for group in (spans[first : first + at_once] for first in range(0, len(spans), at_once)):
            logits = logits_of(torch.cat([inputs[..., span] for span in group])).float()
            if not len(sums):
                sums = logits.new_zeros(len(inputs), logits.shape[1], *inputs.shape[2:])
                totals, weights = sums.new_zeros(inputs.shape[2:]), weights.to(sums.device)
            for span, own in zip(group, logits.split(len(inputs)), strict=True):
                sums[..., span].addcmul_(ops.resize_bilinear(own, (tall, wide), align_corners), weights)
                totals[:, span] += weights
        finished = next_top - top
        yield slice(top, next_top), sums[:, :, :finished, wanted] / totals[:finished, wanted]
        sums, totals = (F.pad(part[..., finished:, :], (0, 0, 0, finished)) for part in (sums, totals))


def _starts(length: int, window: int, overlap: float) -> list[int]:
    """Evenly strided, with the last pulled back to end at the edge."""
    return [*range(0, length - window, max(1, round(window * (1 - overlap)))), length - window]


def _ramp(side: int, fraction: float) -> Tensor:
    """Rises from each end to 1 over `fraction` of the side."""
    steps = torch.arange(1.0, side + 1)
    return (torch.minimum(steps, steps.flip(0)) / (fraction * side + 1)).clamp(max=1)
