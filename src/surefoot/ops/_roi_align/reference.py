"""The definition of rotated RoIAlign."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def roi_align_rotated(
    features: Tensor | Sequence[Tensor],
    rois: Tensor,
    output_size: int | Sequence[int],
    spatial_scale: float | Sequence[float],
    sampling_ratio: int,
    *,
    aligned: bool = True,
    levels: Tensor | None = None,
    canonical_size: float = 224,
    canonical_level: int = 4,
) -> Tensor:
    pyramid = [maps.double() for maps in ([features] if isinstance(features, Tensor) else features)]
    scales = spatial_scale if isinstance(spatial_scale, Sequence) else [spatial_scale]
    height, width = output_size if isinstance(output_size, Sequence) else (output_size, output_size)
    # Every map gets a gradient, even one that no RoI reads.
    zero = sum(maps[:0].sum() for maps in pyramid)
    pooled = pyramid[0].new_zeros(len(rois), pyramid[0].shape[1], height, width) + zero
    for row, (image, cx, cy, w, h, theta) in enumerate(rois.tolist() if pooled.numel() else []):
        level = (
            fpn_level(w, h, scales, canonical_size, canonical_level) if levels is None else int(levels[row])
        )
        maps, scale = pyramid[level][int(image)], scales[level]
        shift, least = (0.5, 0) if aligned else (0, 1)
        u = _offsets(max(w * scale, least), width, sampling_ratio)[None, None, :, :]
        v = _offsets(max(h * scale, least), height, sampling_ratio)[:, :, None, None]
        x = cx * scale - shift + u * math.cos(theta) - v * math.sin(theta)
        y = cy * scale - shift + u * math.sin(theta) + v * math.cos(theta)
        weights = torch.einsum("iajby,iajbx->ijyx", _tents(y, maps.shape[1]), _tents(x, maps.shape[2]))
        samples = max(x.shape[1] * x.shape[3], 1)
        pooled[row] = torch.einsum("ijyx,cyx->cij", weights.to(maps.device), maps) / samples + zero
    return pooled


def fpn_level(
    w: float, h: float, scales: Sequence[float], canonical_size: float, canonical_level: int
) -> int:
    """The coarsest map whose level is at most `canonical_level + log2(sqrt(w h) / canonical_size)`."""
    wanted = canonical_level + math.log2(math.sqrt(w * h) / canonical_size) if w * h else -math.inf
    return max((index for index, scale in enumerate(scales) if -math.log2(scale) <= wanted), default=0)


def _offsets(side: float, bins: int, sampling_ratio: int) -> Tensor:
    """`(bins, samples)` distances from the centre, along one side."""
    samples = sampling_ratio or math.ceil(side / bins)
    shares = (torch.arange(bins * samples, dtype=torch.float64) + 0.5) / max(bins * samples, 1)
    return ((shares - 0.5) * side).view(bins, samples)


def _tents(positions: Tensor, cells: int) -> Tensor:
    """Each position's weight on each cell. Up to one cell past the edge it reads the edge, then nothing."""
    near = (positions >= -1) & (positions <= cells)
    distances = (positions.clamp(0, cells - 1)[..., None] - torch.arange(cells)).abs()
    return (1 - distances).clamp(min=0) * near[..., None]
