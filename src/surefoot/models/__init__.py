"""Ready-made networks, built by name."""

from surefoot.models._factory import create_model, list_models
from surefoot.models._pillars.detector import PointPillars
from surefoot.models._rotated.detector import RotatedDetector
from surefoot.models._segmentation.segmenter import Segmenter, SegmenterOutput

__all__ = ["PointPillars", "RotatedDetector", "Segmenter", "SegmenterOutput", "create_model", "list_models"]
