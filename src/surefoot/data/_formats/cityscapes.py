"""Cityscapes, read straight from the `labelIds` masks of the download."""

from pathlib import Path

from surefoot.data._io.folders import subfolders
from surefoot.data._left_out import HINT
from surefoot.data._listing import split_folders
from surefoot.data._registry import register_format
from surefoot.data._segmentation.dataset import UNLABELLED, LabelMap
from surefoot.data._segmentation.pairing import MaskFiles

_LAYOUT = "leftImg8bit/SPLIT/CITY/*_leftImg8bit.png and gtFine/SPLIT/CITY/*_gtFine_labelIds.png"

# The 19 classes that the benchmark scores, by label id. It ignores the other ids up to 33.
_SCORED = {
    7: ("road", (128, 64, 128)),
    8: ("sidewalk", (244, 35, 232)),
    11: ("building", (70, 70, 70)),
    12: ("wall", (102, 102, 156)),
    13: ("fence", (190, 153, 153)),
    17: ("pole", (153, 153, 153)),
    19: ("traffic light", (250, 170, 30)),
    20: ("traffic sign", (220, 220, 0)),
    21: ("vegetation", (107, 142, 35)),
    22: ("terrain", (152, 251, 152)),
    23: ("sky", (70, 130, 180)),
    24: ("person", (220, 20, 60)),
    25: ("rider", (255, 0, 0)),
    26: ("car", (0, 0, 142)),
    27: ("truck", (0, 0, 70)),
    28: ("bus", (0, 60, 100)),
    31: ("train", (0, 80, 100)),
    32: ("motorcycle", (0, 0, 230)),
    33: ("bicycle", (119, 11, 32)),
}
LABEL_MAP = LabelMap(
    classes=tuple(name for name, _ in _SCORED.values()),
    palette=tuple(colour for _, colour in _SCORED.values()),
    meanings=dict.fromkeys(range(34), UNLABELLED) | {value: index for index, value in enumerate(_SCORED)},
    hint="Cityscapes labelIds run 0..33. A 255 is a sign of conversion to train ids: use the originals.",
)


def recognise(root: Path) -> bool:
    return bool(_part(root, "leftimg8bit") and _part(root, "gtfine"))


def read(root: Path) -> MaskFiles:
    images, masks = (_part(root, name) for name in ("leftimg8bit", "gtfine"))
    pairs = MaskFiles(root, LABEL_MAP, crop=(512, 1024))
    for split in ("train", "val"):  # the test masks mark only the car's bonnet and the frame
        if split in images:
            pairs.add(split, images[split], masks.get(split), ("_leftimg8bit", "_gtfine_labelids"))
    if masks:
        folders = subfolders(next(iter(masks.values())).parent).values()
        others = [folder.relative_to(root) for folder in folders if folder not in masks.values()]
        pairs.findings.warn_of(others, root, "labelled images in no split are left out:", HINT)
    for pair in pairs._samples():
        pair.name = pair.name.rpartition("/")[2]
    return pairs.require_samples(_LAYOUT)


def _part(root: Path, name: str) -> dict[str, Path]:
    """The split folders of one archive, which may have been unpacked into a folder of its own."""
    found = subfolders(root)
    if name not in found and (wrapper := found.get(f"{name}_trainvaltest")):
        found = subfolders(wrapper)
    return split_folders(found[name]) if name in found else {}


register_format(
    "cityscapes",
    task="segmentation",
    recognise=recognise,
    read=read,
    layout=_LAYOUT,
    folders=("leftimg8bit", "gtfine", "leftimg8bit_trainvaltest", "gtfine_trainvaltest"),
    priority=-41,
)
