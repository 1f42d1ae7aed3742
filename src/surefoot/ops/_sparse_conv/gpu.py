"""Sparse convolution in Triton."""

from surefoot.ops._sparse_conv.gpu_convolve import convolve
from surefoot.ops._sparse_conv.gpu_plan import write_pairs, write_plan
from surefoot.ops._sparse_conv.gpu_weight_gradient import weight_gradient

__all__ = ["convolve", "weight_gradient", "write_pairs", "write_plan"]
