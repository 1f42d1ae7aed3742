"""The point operators in Triton."""

from surefoot.ops._points.gpu_clouds import check
from surefoot.ops._points.gpu_gather import gather
from surefoot.ops._points.gpu_sample import sample
from surefoot.ops._points.gpu_search import find_in_ball, find_nearest

__all__ = ["check", "find_in_ball", "find_nearest", "gather", "sample"]
