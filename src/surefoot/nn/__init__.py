"""Modules over Surefoot's operators."""

from surefoot.nn._batch_norm_act import BatchNormAct
from surefoot.nn._roi_align import RoIAlignRotated
from surefoot.nn._sparse_conv import SparseConv2d, SparseConv3d, SparseMaxPool2d, SparseMaxPool3d
from surefoot.nn._sync_batch_norm import SyncBatchNorm
from surefoot.nn._view_pool import ViewPool

__all__ = [
    "BatchNormAct",
    "RoIAlignRotated",
    "SparseConv2d",
    "SparseConv3d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SyncBatchNorm",
    "ViewPool",
]
