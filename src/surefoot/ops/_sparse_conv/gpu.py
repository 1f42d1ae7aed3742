"""Sparse convolution in Triton."""

from surefoot.ops._sparse_conv.gpu_convolve import convolve
from surefoot.ops._sparse_conv.gpu_grids import claim_cells, copy_dense
from surefoot.ops._sparse_conv.gpu_plan import write_plans
from surefoot.ops._sparse_conv.gpu_pooling import max_pool, unpool
from surefoot.ops._sparse_conv.gpu_weight_gradient import weight_gradient

__all__ = [
    "claim_cells",
    "convolve",
    "copy_dense",
    "max_pool",
    "unpool",
    "weight_gradient",
    "write_plans",
]
