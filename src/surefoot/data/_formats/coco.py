"""COCO JSON, read for rotated boxes."""

from pathlib import Path

from surefoot.data._registry import register_format
from surefoot.data._rotated.coco_angles import settle_angles
from surefoot.data._rotated.from_shapes import as_boxes, is_for_boxes
from surefoot.data._rotated.label_files import LabelFiles
from surefoot.data._shapes import coco


def recognise(root: Path) -> bool:
    return coco.states_angles(root) or is_for_boxes(coco.kind(root), root)


def read(root: Path) -> LabelFiles:
    listing = coco.read(root)
    settle_angles(listing)
    return as_boxes(listing, "COCO")


register_format(
    "coco",
    task="rotated",
    recognise=recognise,
    read=read,
    layout="JSON files with rotated boxes or polygons, such as annotations/train.json, and their images",
    folders=coco.FOLDERS,
    accept=lambda root: coco.kind(root) not in (None, "polygons"),
    suits=lambda root: coco.kind(root) in ("rotated", "polygons"),
    parts=coco.PARTS,
    priority=-34,
)
