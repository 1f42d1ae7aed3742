"""`roipoint_pool3d_cuda`."""

from functools import partial

from surefoot.compat._pcdet.roiaware_pool3d import MARGIN
from surefoot.ops._roi_points import pool_rows

__all__ = ["forward"]

forward = partial(pool_rows, "roipoint_pool3d", from_bottom=False, margin=MARGIN)
