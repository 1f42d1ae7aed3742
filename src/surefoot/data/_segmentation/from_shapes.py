"""Taking the shapes that were drawn on images as masks: their classes, their values, and their faults."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from surefoot.data._io.images import MAX_VALUE
from surefoot.data._report import Findings, first_few, shorten
from surefoot.data._segmentation.dataset import Pair
from surefoot.data._segmentation.drawn import DrawnMask, Rasteriser, Region
from surefoot.data._segmentation.label_map import BACKGROUND, UNLABELLED, LabelMap, make_palette, name_key
from surefoot.data._segmentation.pairing import MaskFiles
from surefoot.data._shapes import Drawing, Shape
from surefoot.data._shapes.listing import Entry, LabelledImages
from surefoot.errors import InputError

IGNORE = "__ignore__"
_FEWEST_POINTS = {
    **dict.fromkeys(("polygon", "rotated", "rectangle"), 3),
    **dict.fromkeys(("circle", "mask", "line", "linestrip"), 2),
    **dict.fromkeys(("point", "rle"), 1),
}
_OUTLINE_THEM = "Segmentation needs each object's outline. Label or export the objects as polygons or masks."


def as_masks(
    drawn: LabelledImages, tool: str, rasterise: Rasteriser, *, fills_boxes: bool = False
) -> MaskFiles:
    """
    Args:
        fills_boxes: Whether the tool itself makes masks of axis-aligned boxes.
    """
    label_map = _label_map(drawn)
    pairs = MaskFiles(drawn.root, label_map)
    pairs.findings += drawn.findings
    pairs.findings += (error for entry in drawn.entries() for error in entry.annotations.errors)
    kinds = Counter(shape.kind for shape in drawn.shapes())
    is_whole = all(finding.severity != "error" for finding in pairs.findings)
    if is_whole and (not kinds or len(label_map.classes) < 2):
        raise InputError(
            f"is a {tool} dataset, but no image has an object", source=drawn.root, hint=_OUTLINE_THEM
        )
    if is_whole and not fills_boxes and kinds.keys() == {"rectangle"}:
        problem = f"is a {tool} dataset of axis-aligned boxes ({kinds.total():,}), none with an outline"
        raise InputError(problem, source=drawn.root, hint=_OUTLINE_THEM)
    if kinds["rectangle"]:
        problem = f"its axis-aligned boxes ({kinds['rectangle']:,} of {kinds.total():,} shapes) are filled"
        pairs.findings.warn(drawn.root, problem, "If those objects do not fill their boxes, outline them.")

    dtype = np.uint8 if max(label_map.meanings) <= 255 else np.uint16
    values = {
        name_key(name): value for name, value in zip(label_map.classes, label_map.mask_values, strict=True)
    }
    values[name_key(IGNORE)] = max(label_map.meanings)
    slight: list[str] = []

    def regions_of(drawing: Drawing) -> Iterator[Region]:
        for shape in drawing.shapes:
            with pairs.findings.catching(drawing.path):
                region = _region(shape, values, label_map.classes)
                if region.shape.parts or shape.kind == "rle":
                    yield region
                else:
                    slight.append(f"{shorten(drawing.path, drawn.root)} ({shape.place})")

    def pair_of(entry: Entry) -> Pair:
        drawing, is_file = entry.annotations, isinstance(entry.image, Path)
        path, regions = Path(drawing.path), tuple(regions_of(drawing))
        mask = DrawnMask(path, regions, rasterise, dtype(label_map.mask_values[0]), drawing.stated_size)
        if not drawing.normalised:
            _refuse_fractions(mask, pairs.findings)
        image, embedded = (entry.image, None) if is_file else (path, entry.image)
        return Pair(entry.name, image, path, drawn=mask, embedded=embedded)

    pairs.splits = {split: tuple(map(pair_of, part)) for split, part in drawn.splits.items() if part}
    pairs.findings.warn_of(slight, drawn.root, "shapes with too few points to cover a pixel are left out:")
    return pairs


def _label_map(drawn: LabelledImages) -> LabelMap:
    """The background comes first. Classes keep their own numbers, and it takes 0 or else the next."""
    numbers = drawn.numbers if max(drawn.numbers, default=MAX_VALUE) < MAX_VALUE - 1 else ()
    names = [name for name in drawn.classes if name != IGNORE]
    objects = [name for name in names if name_key(name) != BACKGROUND]
    background = next((name for name in names if name_key(name) == BACKGROUND), BACKGROUND)
    own = {name: number for name, number in zip(drawn.classes, numbers, strict=False) if name in names}
    if not own or own == dict.fromkeys(objects[:1], 0):  # A binary mask's foreground is 1.
        own = {name: number for number, name in enumerate([background, *objects])}
    own.setdefault(background, max(own.values()) + 1 if 0 in own.values() else 0)
    classes = (background, *objects)
    meanings = {own[name]: index for index, name in enumerate(classes)}
    meanings[255 if max(meanings) < 255 else MAX_VALUE] = UNLABELLED
    return LabelMap(classes, make_palette(len(classes)), meanings, "", by_name=True)


def _region(shape: Shape, values: dict[str, int], classes: Sequence[str]) -> Region:
    """Without the parts that have too few points."""
    if shape.kind not in _FEWEST_POINTS:
        problem = f"{shape.place}: a shape of the type {shape.kind[:40]!r} cannot be made a mask"
        raise InputError(problem, hint="Draw it again as a polygon, or remove it.")
    if (key := name_key(shape.name)) not in values:
        hint = f"The listed classes are {first_few(classes, 20)}."
        raise InputError(f"{shape.place}: {shape.name[:80]!r} is not a listed class", hint=hint)
    parts = tuple(part for part in shape.parts if len(part) >= _FEWEST_POINTS[shape.kind])
    pixels = {"rle": "segmentation", "mask": "mask"}.get(shape.kind)
    record = {pixels: shape.record.get(pixels)} if pixels else {}
    value = values[name_key(IGNORE) if shape.record.get("ignore") in (1, "1") else key]
    return Region(shape._replace(parts=parts, record=record), value)


def _refuse_fractions(mask: DrawnMask, findings: Findings) -> None:
    parts = [part for shape, _ in mask.regions for part in shape.parts]
    if parts and 0 < (points := np.concatenate(parts)).max() <= 1 and (points % 1).any():
        problem = (
            f"{mask.regions[0].shape.place}: no coordinate on its image is above 1, but they must be pixels"
        )
        findings.error(mask.path, problem, "Multiply x by the image's width, and y by its height.")
