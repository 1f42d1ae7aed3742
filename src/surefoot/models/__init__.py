"""Ready-made networks, built by name."""

# timm and torchvision are imported where they are used: they take seconds, and often do not match torch.

from surefoot.models import layers
from surefoot.models._families.deepviewagg import DeepViewAgg
from surefoot.models._families.pointpillars import PointPillars
from surefoot.models._families.rotated_rcnn import RotatedDetector
from surefoot.models._families.sparse_unet import SparseUNet
from surefoot.models._segmenter import Segmenter, SegmenterOutput, add_segmenter
from surefoot.models._spec import (
    DatasetStatistics,
    create_model,
    list_models,
    register_built_ins,
    register_model,
)

__all__ = [
    "DatasetStatistics",
    "DeepViewAgg",
    "PointPillars",
    "RotatedDetector",
    "Segmenter",
    "SegmenterOutput",
    "SparseUNet",
    "add_segmenter",
    "create_model",
    "layers",
    "list_models",
    "register_model",
]

register_built_ins()
