"""Ready-made networks, built by name."""

from surefoot.models._factory import create_model, list_models
from surefoot.models._segmentation.segmenter import Segmenter, SegmenterOutput

__all__ = ["Segmenter", "SegmenterOutput", "create_model", "list_models"]
