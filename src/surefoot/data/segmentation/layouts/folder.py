"""A plain dataset: a folder of images and a folder of masks."""

from functools import cache
from itertools import chain
from pathlib import Path

from surefoot.data._io.cache import Progress
from surefoot.data._io.folders import entries, find_file, first_folder, subfolders
from surefoot.data._io.images import IMAGE_SUFFIXES
from surefoot.data._locate import CLASS_LIST
from surefoot.data._report import Finding, first_few
from surefoot.data._splits import SPLIT_NAMES, find_lists, hold_out, split_folders
from surefoot.data.segmentation.dataset import SegmentationDataset
from surefoot.data.segmentation.folder_labels import inferred_label_map, listed_label_map
from surefoot.data.segmentation.layouts.pairing import Pairs
from surefoot.data.segmentation.layouts.split_lists import apply_split_lists
from surefoot.data.segmentation.scan import Scan, scan_samples

LAYOUT = "images/ and masks/, either flat or with splits (images/train/ or train/images/)"

_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "img_dir")
_MASK_FOLDERS = ("masks", "mask", "annotations", "labels", "ann_dir")
_MASK_FOLDER_ENDINGS = ("annot", "_masks", "_labels")
FOLDER_NAMES = frozenset(
    {*_IMAGE_FOLDERS, *_MASK_FOLDERS}
    | {name + ending for name in SPLIT_NAMES for ending in ("", *_MASK_FOLDER_ENDINGS)}
)


def recognise(root: Path, *, named: bool) -> bool:
    parts = [root, *(path for name, path in subfolders(root).items() if name in SPLIT_NAMES)]
    if any(first_folder(part, _IMAGE_FOLDERS) and first_folder(part, _MASK_FOLDERS) for part in parts):
        return True
    return any(_masks_beside(part) for part in parts[1:])


def read(root: Path, *, use_cache: bool = True, progress: Progress | None = None) -> SegmentationDataset:
    pairs, is_flat = _pair(root)
    lists = find_lists(root)
    if lists:
        pairs = apply_split_lists(pairs, lists, root)
    pairs.require_samples(root, LAYOUT)
    if is_flat and not lists:
        hint = "To choose them yourself, use images/train and images/val, or list their names in val.txt."
        pairs.splits, note = hold_out(pairs.splits["train"], root, noun="images", hint=hint)
        pairs.findings.insert(0, note)

    @cache
    def scan() -> Scan:
        samples = chain.from_iterable(pairs.splits.values())
        return scan_samples(root, samples, use_cache=use_cache, progress=progress)

    if class_list := find_file(root, CLASS_LIST):
        label_map, notes = listed_label_map(class_list, scan)
    else:
        label_map, notes = inferred_label_map(root, scan())
    scanned = scan() if scan.cache_info().currsize else None
    return SegmentationDataset("folder", root, label_map, pairs.splits, (*notes, *pairs.findings), scanned)


def _pair(root: Path) -> tuple[Pairs, bool]:
    """The samples, and whether they came without split folders."""
    pairs = Pairs()
    images, masks = first_folder(root, _IMAGE_FOLDERS), first_folder(root, _MASK_FOLDERS)
    if not (images and masks):
        for split, part in split_folders(root).items():
            part_masks = first_folder(part, _MASK_FOLDERS) or _masks_beside(part)
            pairs.add(split, first_folder(part, _IMAGE_FOLDERS) or part, part_masks)
        return pairs, False
    image_splits, mask_splits = split_folders(images), split_folders(masks)
    unused = list(split_folders(root).values())
    if image_splits:
        for split, part in image_splits.items():
            pairs.add(split, part, mask_splits.get(split))
        unused += [
            images / entry.name
            for entry in entries(images)
            if (name := entry.name.lower()) not in SPLIT_NAMES
            and (entry.is_dir() or name.endswith(IMAGE_SUFFIXES))
        ]
    else:
        pairs.add("train", images, masks)
    if unused:
        names = first_few([path.relative_to(root) for path in unused], 3)
        hint = f"Put every image in {images.name}/train, {images.name}/val or {images.name}/test."
        pairs.findings.append(Finding("warning", root, f"left out, as outside the splits: {names}", hint))
    return pairs, not image_splits


def _masks_beside(part: Path) -> Path | None:
    return first_folder(part.parent, [part.name.lower() + ending for ending in _MASK_FOLDER_ENDINGS])
