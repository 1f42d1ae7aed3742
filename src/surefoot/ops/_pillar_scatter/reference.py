"""The definition of the pillar scatter."""

from collections.abc import Sequence

from torch import Tensor


def scatter_pillars(features: Tensor, cells: Tensor, size: Sequence[int], batch_size: int = 1) -> Tensor:
    real = (cells != -1).any(1)
    *cloud, x, y, _ = cells[real].long().T
    canvas = features.new_zeros(batch_size, features.shape[1], *size)
    canvas[cloud[0] if cloud else 0 * x, :, y, x] = features[real]
    return canvas
