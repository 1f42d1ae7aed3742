"""Tensors that travel together."""

from surefoot.structures._detections import Detections

__all__ = ["Detections"]
