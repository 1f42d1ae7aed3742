"""CenterNet's targets: a Gaussian at each object's cell."""

from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot._runtime.arguments import check_tensor
from surefoot._runtime.declare import kernels, operator


def draw_heatmaps(peaks: Tensor, shape: Sequence[int]) -> Tensor:
    """`(B, *shape)` float32 maps, with the greatest of the Gaussians at each place.

    Each is 1 at its peak, is cut off `radius` cells away, and has a deviation of a sixth of that window.

    Args:
        peaks: `(B, G, 4)` int32 `(y, x, class, radius)`. A row that is not within `shape` draws nothing.
        shape: `(height, width, classes)`.
    """
    check_tensor("draw_heatmaps", "peaks", peaks, ("B", "G", 4), (torch.int32,))
    return _draw_heatmaps(peaks, shape)


def _empty(peaks: Tensor, shape: Sequence[int]) -> Tensor:
    return peaks.new_empty((peaks.shape[0], *shape), dtype=torch.float32)


@operator(fake=_empty)
def _draw_heatmaps(peaks: Tensor, shape: Sequence[int]) -> Tensor:
    maps = _empty(peaks, shape).zero_()
    if peaks.numel() and maps.numel():
        kernels(__name__, peaks).draw(peaks.contiguous(), maps)
    return maps
