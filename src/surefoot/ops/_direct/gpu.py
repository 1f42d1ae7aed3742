"""The direct operators on a GPU."""

from surefoot.ops._direct.gpu_focal import focal_terms
from surefoot.ops._direct.gpu_geometry import footprint_overlaps, point_cells, upright_overlaps

__all__ = ["focal_terms", "footprint_overlaps", "point_cells", "upright_overlaps"]
