"""Tensors that travel together."""

from surefoot.structures._camera import Camera
from surefoot.structures._detections import Detections
from surefoot.structures._map_views import map_views
from surefoot.structures._sparse import SparseTensor
from surefoot.structures._view_mapping import ViewMapping

__all__ = ["Camera", "Detections", "SparseTensor", "ViewMapping", "map_views"]
