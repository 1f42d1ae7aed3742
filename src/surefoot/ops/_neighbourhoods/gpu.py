"""Neighbourhoods in Triton."""

from surefoot.ops._neighbourhoods.gpu_axes import find_axes
from surefoot.ops._neighbourhoods.gpu_search import find_nearest

__all__ = ["find_axes", "find_nearest"]
