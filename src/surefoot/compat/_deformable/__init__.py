"""Deformable DETR's extension, which Mask2Former, DINO and Grounding DINO carry too."""

from surefoot.compat._deformable.old_code import as_detr_expects
from surefoot.compat._stand_ins import Package

_HOME, _REMEDY = "_deformable.extension", "build the project's extension"
PACKAGES = [
    Package("MultiScaleDeformableAttention", {"MultiScaleDeformableAttention": _HOME}, _REMEDY),
    Package("groundingdino", {"groundingdino._C": _HOME}, _REMEDY),
    Package("DETR", allowances={"util.misc": as_detr_expects}),
]
