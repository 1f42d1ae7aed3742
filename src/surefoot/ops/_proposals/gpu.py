"""Choosing anchors and decoding boxes on a GPU."""

from surefoot.ops._proposals.gpu_decode import decode_anchors, decode_proposals
from surefoot.ops._proposals.gpu_select import select_best

__all__ = ["decode_anchors", "decode_proposals", "select_best"]
