"""Pascal VOC's XML, read for rotated boxes."""

from surefoot.data._registry import register_format
from surefoot.data._rotated.from_shapes import as_boxes
from surefoot.data._shapes import voc
from surefoot.data._shapes.listing import has_masks

register_format(
    "voc",
    task="rotated",
    recognise=lambda root: voc.FILES.kind(root) is not None and not has_masks(root),
    read=lambda root: as_boxes(voc.FILES.read(root), "Pascal VOC"),
    layout="images, each with an XML file of rotated boxes, as roLabelImg writes",
    folders=voc.FOLDERS,
    accept=lambda root: voc.FILES.kind(root) is not None,
    suits=lambda root: voc.FILES.kind(root) in ("rotated", "polygons"),
    parts=voc.PARTS,
    priority=-36,
)
