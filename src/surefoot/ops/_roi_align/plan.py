"""The plan: each RoI's sampling grid on its own map, worked out once for forward and backward.

It is a `(FIELDS, K)` tensor in the arithmetic dtype. A bad RoI gets no samples, on the first map.
"""

import math
from typing import NamedTuple

from surefoot._runtime.arguments import bad_argument
from surefoot._runtime.faults import Fault
from surefoot.errors import InputError
from surefoot.ops._boxes.errors import ROTATED, bad_box_error

OP = "roi_align_rotated"
MOST_LEVELS = 6

# The centre and turn; the gaps between samples; the samples of a bin; the map; half the upright bounding box.
X, Y, COS, SIN, STEP_ACROSS, STEP_DOWN, ACROSS, DOWN, IMAGE, LEVEL, REACH_X, REACH_Y = range(FIELDS := 12)

# Lengths on the map are clamped to this, so that float32 never overflows.
FARTHEST = 1e15
# Adaptive sampling takes a sample a cell, so a side may exceed the map's height plus width by only this.
SPARE_CELLS = 1024
# Faults are placed in a table of the RoIs' six columns and then the level.
FAULT_COLUMNS = 7

_COLUMNS = ("batch index", *ROTATED)


class Sampling(NamedTuple):
    """The arguments of a call that are not tensors. `canonical_cells` is the FPN rule's side on a map."""

    height: int
    width: int
    scales: list[float]
    ratio: int
    aligned: bool
    canonical_cells: float


def roi_error(images: int, levels: int, fault: Fault, spare_cells: int = SPARE_CELLS) -> InputError:
    row, column = divmod(fault.position, FAULT_COLUMNS)
    value = fault.as_float()
    if column == len(_COLUMNS):
        hint = "A level is an index into features, so the first is 0."
        error = bad_argument(OP, f"levels[{row}]", f"{value:g}", f"in 0..{levels - 1}", hint)
        error.argument, error.value, error.position = "levels", int(value), (row,)
        return error
    if column == 0:
        allowed = f"a whole number in 0..{images - 1}" if images else "an image's, and features has none"
        hint = f"RoIs are ({', '.join(_COLUMNS)}), and images count from 0."
    elif math.isfinite(value) and value >= 0:
        allowed = f"at most the map's height + width + {spare_cells} cells when sampling_ratio is 0"
        hint = "Check spatial_scale, clip the boxes, or pass a sampling_ratio such as 2."
    else:
        return bad_box_error(OP, "rois", row, column, _COLUMNS, value)
    return InputError(
        f"rois[{row}, {column}] is {value:g}, but the {_COLUMNS[column]} of row {row} must be {allowed}",
        source=OP,
        argument="rois",
        value=value,
        position=(row, column),
        allowed=allowed,
        hint=hint,
    )
