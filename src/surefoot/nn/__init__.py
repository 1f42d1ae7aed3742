"""Modules over Surefoot's operators."""

from surefoot.nn._sync_batch_norm import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
