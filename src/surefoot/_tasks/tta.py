"""Test-time augmentation: a segmenter's probabilities, averaged over flips and scales of its input."""

import math
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from surefoot import ops
from surefoot._tasks.inputs import resized
from surefoot._tasks.segmentation_batches import SegmentationSettings

MOST_PROBABILITIES = 2**29  # Of one image. With more, each window is augmented on its own.


def augmented_logits(
    logits_of: Callable[[Tensor], Tensor],
    inputs: Tensor,
    size: tuple[int, int],
    settings: SegmentationSettings,
    *,
    multiple: int,
    align_corners: bool,
) -> Tensor:
    """`(N, classes, *size)`: the logarithm of the mean probabilities, so that they serve as logits do.

    Args:
        size: That at which the network would see the `(N, bands, H, W)` inputs at a scale of 1.
        multiple: Each view is stretched up to a multiple of this.
    """
    across = [[], [3]] if settings.tta_flip else [[]]
    down = [[], [2]] if settings.tta_flip and settings.vertical_flip else [[]]
    flips, total = [one + other for one, other in product(across, down)], torch.empty(0)
    scales = settings.tta_scales or (1,)
    for scale in scales:
        tall, wide = (math.ceil(max(1, round(side * scale)) / multiple) * multiple for side in size)
        view = resized(inputs, (tall, wide))
        for axes in flips:
            logits = logits_of(view.flip(axes)).float().flip(axes)
            found = ops.resize_bilinear(logits, size, align_corners).softmax(1)
            total = total.add_(found) if len(total) else found
    return total.div_(len(flips) * len(scales)).clamp_(min=1e-30).log_()
