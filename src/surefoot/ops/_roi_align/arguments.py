"""What RoIAlign requires of its arguments, short of the values in tensors."""

import math
from collections.abc import Sequence

from torch import Tensor

from surefoot._runtime.arguments import FLOATS, INTEGERS, bad_argument, check_devices, check_tensor
from surefoot.ops._roi_align.plan import MOST_LEVELS, OP, Sampling

_MOST_SAMPLES_A_SIDE = 1024


def check_tensors(features: Tensor | Sequence[Tensor], rois: Tensor, levels: Tensor | None) -> list[Tensor]:
    """Returns the maps as a list."""
    several = isinstance(features, (list, tuple))
    pyramid: list = list(features) if several else [features]
    if not 1 <= len(pyramid) <= MOST_LEVELS:
        raise bad_argument(OP, "features", f"{len(pyramid)} maps", f"1 to {MOST_LEVELS} maps")
    first = pyramid[0]
    check_tensor(OP, "features[0]" if several else "features", first, ("N", "C", "H", "W"), FLOATS)
    for level in range(1, len(pyramid)):
        name = f"features[{level}]"
        check_tensor(OP, name, pyramid[level], (first.shape[0], first.shape[1], "H", "W"), (first.dtype,))
        check_devices(OP, features=first, **{name: pyramid[level]})
    for maps in pyramid:
        if maps.shape[2] == 0 or maps.shape[3] == 0:
            raise bad_argument(OP, "features", f"of shape {tuple(maps.shape)}", "at least one row and column")
    check_tensor(OP, "rois", rois, ("K", 6), FLOATS)
    if levels is not None:
        check_tensor(OP, "levels", levels, (rois.shape[0],), INTEGERS)
    check_devices(OP, features=first, rois=rois, levels=levels)
    return pyramid


def check_sampling(
    output_size: int | Sequence[int],
    spatial_scale: float | Sequence[float],
    sampling_ratio: int,
    aligned: bool,
    canonical_size: float,
    canonical_level: int,
) -> Sampling:
    size: Sequence = output_size if isinstance(output_size, (list, tuple)) else (output_size, output_size)
    if len(size) != 2 or not (_is_count(size[0]) and _is_count(size[1])):
        raise bad_argument(OP, "output_size", output_size, "an integer or (height, width), of at least 0")
    scales: Sequence = spatial_scale if isinstance(spatial_scale, (list, tuple)) else (spatial_scale,)
    for scale in scales:
        if not _is_positive(scale):
            hint = "It is one over the map's stride."
            raise bad_argument(OP, "spatial_scale", spatial_scale, "finite and above 0", hint)
    if not _is_count(sampling_ratio) or sampling_ratio > _MOST_SAMPLES_A_SIDE:
        allowed = f"an integer in 0..{_MOST_SAMPLES_A_SIDE}"
        raise bad_argument(OP, "sampling_ratio", sampling_ratio, allowed, "Pass 0 for adaptive sampling.")
    if not _is_positive(canonical_size):
        raise bad_argument(OP, "canonical_size", canonical_size, "finite and above 0")
    if not _is_count(canonical_level) or canonical_level > 30:
        raise bad_argument(OP, "canonical_level", canonical_level, "an integer in 0..30")
    cells = canonical_size / 2**canonical_level
    return Sampling(
        int(size[0]), int(size[1]), [float(s) for s in scales], int(sampling_ratio), bool(aligned), cells
    )


def check_scales(scales: list[float], maps: int, by_size: bool) -> None:
    if len(scales) != maps:
        raise bad_argument(OP, "spatial_scale", scales, f"one number for each of the {maps} maps")
    for level in range(1, maps if by_size else 1):
        if scales[level] >= scales[level - 1]:
            hint = "Put the finest map first, or pass levels."
            raise bad_argument(OP, "spatial_scale", scales, "decreasing", hint)


def _is_count(value: int) -> bool:
    return hasattr(value, "__index__") and value >= 0


def _is_positive(value: float) -> bool:
    return (isinstance(value, (int, float)) or getattr(value, "ndim", None) == 0) and 0 < value < math.inf
