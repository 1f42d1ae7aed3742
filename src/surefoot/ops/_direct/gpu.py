"""The direct operators on a GPU."""

from surefoot.ops._direct.gpu_focal import focal_terms
from surefoot.ops._direct.gpu_geometry import footprint_overlaps, point_cells, upright_overlaps
from surefoot.ops._direct.gpu_groups import move_runs, number_rows
from surefoot.ops._direct.gpu_norm import channel_sums, normalize, normalize_backward

__all__ = [
    "channel_sums",
    "focal_terms",
    "footprint_overlaps",
    "move_runs",
    "normalize",
    "normalize_backward",
    "number_rows",
    "point_cells",
    "upright_overlaps",
]
