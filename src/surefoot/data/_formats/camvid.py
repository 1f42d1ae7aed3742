"""CamVid in the 11-class form that SegNet introduced."""

from functools import partial
from pathlib import Path

from surefoot.data._io.folders import find_file, subfolders
from surefoot.data._listing import find_lists
from surefoot.data._registry import CLASS_LIST, register_format
from surefoot.data._segmentation.dataset import UNLABELLED, LabelMap
from surefoot.data._segmentation.pairing import MaskFiles

_LAYOUT = "train/ and trainannot/, val/ and valannot/"
_SPLITS = ("train", "val", "test")
_COLOURS = {
    "sky": (128, 128, 128),
    "building": (128, 0, 0),
    "pole": (192, 192, 128),
    "road": (128, 64, 128),
    "pavement": (60, 40, 222),
    "tree": (128, 128, 0),
    "sign": (192, 128, 128),
    "fence": (64, 64, 128),
    "car": (64, 0, 128),
    "pedestrian": (64, 64, 0),
    "bicyclist": (0, 128, 192),
}
_LABEL_MAP = LabelMap(
    classes=tuple(_COLOURS),
    palette=tuple(_COLOURS.values()),
    meanings={value: value for value in range(11)} | {11: UNLABELLED},
    hint="CamVid masks hold 0..10 for classes and 11 for unlabelled. For other classes, add a classes.txt.",
    colour_hint="Colour masks belong to the 32-class CamVid. To use them, list the colours in a classes.txt.",
)


def recognise(root: Path, named: bool = False) -> bool:
    found = subfolders(root)
    has_layout = any(split in found and f"{split}annot" in found for split in _SPLITS)
    # People put their own data in this layout too, and a class list is the sign of it.
    return has_layout and (named or not find_file(root, CLASS_LIST))


def read(root: Path) -> MaskFiles:
    found, pairs = subfolders(root), MaskFiles(root, _LABEL_MAP)
    for split in _SPLITS:
        if split in found:
            pairs.add(split, found[split], found.get(f"{split}annot"))
    if lists := find_lists(root):
        pairs.apply_lists(lists)
    return pairs.require_samples(_LAYOUT)


register_format(
    "camvid",
    task="segmentation",
    recognise=recognise,
    read=read,
    layout=_LAYOUT,
    folders=("trainannot", "valannot", "testannot"),
    accept=partial(recognise, named=True),
    priority=-42,
)
