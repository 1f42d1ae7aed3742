"""YOLO's oriented boxes and polygons, read for rotated boxes."""

from pathlib import Path

from surefoot.data._registry import register_format
from surefoot.data._rotated.from_shapes import as_boxes
from surefoot.data._shapes import yolo


def accept(given: Path) -> bool:
    kind = yolo.kind(given)
    return kind != "polygons" if kind else yolo.has_labels_folder(given)


register_format(
    "yolo",
    task="rotated",
    recognise=lambda given: yolo.kind(given) in ("rotated", "empty"),
    read=lambda given: as_boxes(yolo.read(given), "YOLO"),
    layout="images/ and labels/ of oriented boxes or polygons, either flat or with splits, and data.yaml",
    folders=yolo.FOLDERS,
    accept=accept,
    suits=lambda given: yolo.kind(given) == "polygons",
    refuse=yolo.refuse_unlabelled,
    parts=yolo.PARTS,
    suffixes=yolo.SUFFIXES,
    priority=-33,
)
