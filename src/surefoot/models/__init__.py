"""Ready-made networks, built by name."""

# timm and torchvision are imported where they are used: they take seconds, and often do not match torch.

from surefoot.models._factory import add_segmenter, create_model, list_models
from surefoot.models._pillars.detector import PointPillars
from surefoot.models._points.deepviewagg import DeepViewAgg
from surefoot.models._points.unet import SparseUNet
from surefoot.models._rotated.detector import RotatedDetector
from surefoot.models._segmentation.segmenter import Segmenter, SegmenterOutput

__all__ = [
    "DeepViewAgg",
    "PointPillars",
    "RotatedDetector",
    "Segmenter",
    "SegmenterOutput",
    "SparseUNet",
    "add_segmenter",
    "create_model",
    "list_models",
]
