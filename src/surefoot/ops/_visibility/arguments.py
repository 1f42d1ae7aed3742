"""What describes a camera and a splat, and the checks of it."""

import math
from collections.abc import Sequence
from numbers import Real

from surefoot._runtime.arguments import bad_argument, check_sides

# Each lens has its own number of intrinsics, by which the kernels tell them apart.
LENSES = {
    "pinhole": ("fx", "fy", "cx", "cy"),
    "fisheye": ("fx", "fy", "cx", "cy", "xi", "k1", "k2"),
    "equirectangular": (),
}
PINHOLE, FISHEYE = len(LENSES["pinhole"]), len(LENSES["fisheye"])
# A splat is 1 + SWELL * exp(-distance / SWELL_RANGE) voxels wide, which closes the gaps in near surfaces.
SWELL, SWELL_RANGE = 1.5, math.log(1e6)
_MOST_PIXELS = 2**30


def checked_size(source: str, size: Sequence[int]) -> tuple[int, int]:
    height, width = check_sides(source, size)
    if height * width > _MOST_PIXELS:
        raise bad_argument(source, "size", (height, width), f"at most {_MOST_PIXELS:,} pixels")
    return height, width


def check_lengths(source: str, voxel_size: float, min_range: float, max_range: float) -> None:
    if not (isinstance(voxel_size, Real) and 0 < voxel_size < math.inf):
        raise bad_argument(source, "voxel_size", repr(voxel_size), "a finite length above 0")
    if not (isinstance(min_range, Real) and 0 <= min_range < math.inf):
        raise bad_argument(source, "min_range", repr(min_range), "a finite length of 0 or more")
    if not (isinstance(max_range, Real) and min_range < max_range < math.inf):
        raise bad_argument(source, "max_range", repr(max_range), f"a finite length above {min_range}")
