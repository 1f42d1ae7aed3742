"""A plain dataset: folders of images and masks, with classes from `classes.txt` or else from the masks."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

from surefoot.data._classes import UNLABELLED_NAMES, WORD, class_lines
from surefoot.data._io.folders import comparable, entries, find_file, first_folder, subfolders
from surefoot.data._io.images import IMAGE_SUFFIXES, MAX_VALUE, Colour, pack_colour, unpack_colour
from surefoot.data._io.text import Line
from surefoot.data._listing import SPLIT_NAMES, find_lists, split_folders, split_roots
from surefoot.data._registry import CLASS_LIST, register_format
from surefoot.data._report import Finding, raise_for_errors
from surefoot.data._segmentation import MaskScan
from surefoot.data._segmentation.dataset import (
    UNLABELLED,
    LabelMap,
    describe_values,
    make_palette,
    with_usual_unlabelled,
)
from surefoot.data._segmentation.pairing import MaskFiles
from surefoot.errors import InputError

_LAYOUT = "images/ and masks/, either flat or with splits (images/train/ or train/images/)"

_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "img_dir")
_MASK_FOLDERS = ("masks", "mask", "annotations", "labels", "ann_dir")
_MASK_FOLDER_ENDINGS = ("annot", "_masks", "_labels")
_FOLDERS = frozenset(
    {*_IMAGE_FOLDERS, *_MASK_FOLDERS}
    | {name + ending for name in SPLIT_NAMES for ending in ("", *_MASK_FOLDER_ENDINGS)}
)
_NUMBER = re.compile(r"[(\[]?([-+]?[0-9]{1,9}(?:\.[0-9]*)?(?:[eE][-+][0-9]{1,2})?)[)\]]?")
_HEX_COLOUR = re.compile(r"#([0-9a-fA-F]{6})")
_EXAMPLE = "Write one class a line, as 'road', '7 road' or 'road 128 64 128'."
_MAX_INFERRED_COLOURS = 64
_WRITE_A_LIST = "To name the classes or read them differently, list them in classes.txt, one a line."
_UNKNOWN_VALUE = "Correct the mask, or add the value to classes.txt as a class or as 'VALUE unlabelled'."
_UNKNOWN_COLOUR = (
    "Add the colour to classes.txt as a class or as 'unlabelled R G B'. "
    "Many stray colours come from smoothed edges: export the masks without anti-aliasing."
)
_COLOURS_NEEDED = "For colour masks, give each class its colour in classes.txt, as in 'road 128 64 128'."
_SHIFTED = (
    "If so, make 'unlabelled' the first line of classes.txt; if {count} is, make it the last. "
    "Or a class is missing."
)
_FOREGROUND = "If it is, give classes.txt the three lines '0 {first}', '1 NAME' and '255 NAME'."


def recognise(root: Path) -> bool:
    parts = [root, *(path for name, path in subfolders(root).items() if name in SPLIT_NAMES)]
    if any(first_folder(part, _IMAGE_FOLDERS) and first_folder(part, _MASK_FOLDERS) for part in parts):
        return True
    return any(_masks_beside(part) for part in parts[1:])


def read(root: Path) -> MaskFiles:
    class_list = find_file(root, CLASS_LIST)
    labels = partial(_listed_label_map, class_list) if class_list else partial(_inferred_label_map, root)
    is_flat = _pair(root, pairs := MaskFiles(root, labels))
    if lists := find_lists(root):
        pairs.apply_lists(lists)
    pairs.require_samples(_LAYOUT)
    if is_flat and not lists:
        hint = "To choose them yourself, use images/train and images/val, or list their names in val.txt."
        pairs.splits = pairs.hold_out(pairs.splits["train"], "image", hint)
    return pairs


def _pair(root: Path, pairs: MaskFiles) -> bool:
    """Add the samples, and say whether they came without split folders."""
    images, masks = first_folder(root, _IMAGE_FOLDERS), first_folder(root, _MASK_FOLDERS)
    if not (images and masks):
        for split, part in split_roots(root, _IMAGE_FOLDERS).items():
            part_masks = first_folder(part, _MASK_FOLDERS) or _masks_beside(part)
            pairs.add(split, first_folder(part, _IMAGE_FOLDERS) or part, part_masks)
        return False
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
    hint = f"Put every image in {images.name}/train, {images.name}/val or {images.name}/test."
    names = [path.relative_to(root) for path in unused]
    pairs.findings.warn_of(names, root, "left out, as outside the splits:", hint)
    return not image_splits


def _masks_beside(part: Path) -> Path | None:
    return first_folder(part.parent, [part.name.lower() + ending for ending in _MASK_FOLDER_ENDINGS])


@dataclass(frozen=True)
class ListedClass:
    line: Line
    name: str
    value: int | None = None
    colour: Colour | None = None
    # A number after the name may be the value ("road 7") or belong to the name ("zone 7").
    last_number: int | None = None
    name_with_number: str = ""

    @property
    def is_unlabelled(self) -> bool:
        return self.name.lower() in UNLABELLED_NAMES


def read_class_list(path: Path) -> list[ListedClass]:
    """The lines of the list. Either every class has a value or none has, and likewise for colours."""
    lines = class_lines(path)
    if len(lines) > MAX_VALUE:
        raise InputError(f"has more than the limit of {MAX_VALUE} classes", source=path)
    entries = _settle_last_numbers([_parse(line) for line in lines])
    if entries and entries[0].name == "__ignore__" and entries[0].value is None:
        del entries[0]  # labelme's lists start with this line, which stands for -1
    entries = [entry for entry in entries if not (entry.is_unlabelled and entry.value == -1)]
    _validate(entries, path)
    return entries


def _parse(line: Line) -> ListedClass:
    words = list(WORD.finditer(line.text))
    colour = None
    for end in (0, -1):
        if len(words) > 1 and not colour and (match := _HEX_COLOUR.fullmatch(words[end][0])):
            colour = unpack_colour(int(match[1], 16))
            del words[end]
    numbers = [_whole_number(word[0]) for word in words]
    named = [index for index, number in enumerate(numbers) if number is None]
    if not named:
        if len(words) > 1:
            raise line.error(f"{line.text!r} has no class name", _EXAMPLE)
        return ListedClass(line, f"class {numbers[0]}", numbers[0], colour)
    start, stop = named[0], named[-1] + 1
    before = [number for number in numbers[:start] if number is not None]
    after = [number for number in numbers[stop:] if number is not None]
    for side in (after, before):
        if not colour and len(side) in (3, 4):
            colour = side[-3], side[-2], side[-1]
            del side[-3:]
    if len(before) > 1 or len(after) > 1:
        raise line.error(f"the numbers in {line.text!r} are neither one value nor a colour", _EXAMPLE)
    if colour and not all(0 <= channel <= 255 for channel in colour):
        raise line.error(f"colour {colour} has a channel outside 0..255")

    def name_up_to(end: int) -> str:
        return " ".join(line.text[words[start].start() : words[end - 1].end()].split())

    if before or not after:
        return ListedClass(line, name_up_to(stop + len(after)), before[0] if before else None, colour)
    return ListedClass(line, name_up_to(stop), None, colour, after[0], name_up_to(stop + 1))


def _whole_number(word: str) -> int | None:
    """Spreadsheets and numpy also write 128 as 128.0 or 1.28e+02."""
    match = _NUMBER.fullmatch(word)
    return int(number) if match and (number := float(match[1])).is_integer() else None


def _settle_last_numbers(entries: list[ListedClass]) -> list[ListedClass]:
    classes = [entry for entry in entries if not entry.is_unlabelled]
    numbered = [entry for entry in classes if entry.last_number is not None]
    names = {comparable(entry.name) for entry in numbered}
    # Numbers that alone tell the classes apart, as in "zone 1" and "zone 2", are part of the names.
    are_values = 2 * len(numbered) > len(classes) and len(names) > 1
    if are_values and len(names) < len(numbered):
        hint = "Put each mask value before its name, as in '3 zone 1'."
        raise numbered[0].line.error("the last number could be a mask value or part of the name", hint)

    def settle(entry: ListedClass) -> ListedClass:
        if entry.last_number is None:
            return entry
        if are_values or entry.is_unlabelled:
            return replace(entry, value=entry.last_number)
        return replace(entry, name=entry.name_with_number)

    return [settle(entry) for entry in entries]


def _validate(entries: list[ListedClass], path: Path) -> None:
    classes = [entry for entry in entries if not entry.is_unlabelled]
    if len({comparable(entry.name) for entry in classes}) < 2:
        hint = f"{_EXAMPLE} The background is a class too."
        raise InputError("lists fewer than the two classes that segmentation needs", source=path, hint=hint)
    for part in ("value", "colour"):
        lacking = [entry for entry in classes if getattr(entry, part) is None]
        if 0 < len(lacking) < len(classes):
            hint = f"Give every class a {part}, or none; start a title or header with #. {_EXAMPLE}"
            raise lacking[0].line.error(f"{lacking[0].name!r} has no {part}, but other classes do", hint)
    for entry in entries:
        if entry.value is not None and not 0 <= entry.value <= MAX_VALUE:
            raise entry.line.error(f"value {entry.value} is outside 0..{MAX_VALUE}")
    if classes[0].value is None and classes[0].colour is None:
        first: dict[str, ListedClass] = {}
        for entry in classes:
            if (other := first.setdefault(comparable(entry.name), entry)) is not entry:
                hint = "To merge two values into one class, put each line's mask value before its name."
                raise entry.line.error(f"{entry.name!r} is also on line {other.line.number}", hint)


def _listed_label_map(path: Path, scan: Callable[[], MaskScan]) -> tuple[LabelMap, list[Finding]]:
    """`scan` is called only where the list can be read in two ways."""
    entries = read_class_list(path)
    first: dict[str, ListedClass] = {}
    for entry in entries:
        if not entry.is_unlabelled:
            first.setdefault(comparable(entry.name), entry)
    indices = {name: index for index, name in enumerate(first)}
    classes = list(first.values())
    colours = tuple(entry.colour for entry in classes if entry.colour)
    has_values = classes[0].value is not None
    by_colour = bool(colours) and _masks_hold_colours(entries, has_values, scan())

    meanings: dict[int, int] = {}
    owners: dict[int, ListedClass] = {}
    stated = {entry.value for entry in entries}
    free_values = (value for value in count() if value not in stated)
    for entry in entries:
        if by_colour:
            key = pack_colour(entry.colour) if entry.colour else None
        else:
            key = entry.value if has_values or entry.value is not None else next(free_values)
        if key is None:
            continue
        if (other := owners.setdefault(key, entry)) is not entry:
            what = f"colour {entry.colour}" if by_colour else f"value {key}"
            raise entry.line.error(f"{what} already stands for {other.name!r} on line {other.line.number}")
        meanings[key] = indices.get(comparable(entry.name), UNLABELLED)

    findings = []
    if not by_colour:
        if not has_values and meanings == {0: 0, 1: 1} and (white := _binary_white(_values(scan()))):
            meanings = {0: 0, white: 1}
            problem = f"the masks hold only 0 and {white}, so {white} is read as {classes[1].name!r}"
            findings.append(Finding("warning", path, problem, f"Write '0' and '{white}' before the names."))
        meanings = with_usual_unlabelled(meanings)
    names = tuple(entry.name for entry in classes)
    hint = _UNKNOWN_COLOUR if by_colour else _UNKNOWN_VALUE
    palette = colours or make_palette(len(names))
    label_map = LabelMap(names, palette, meanings, hint, _COLOURS_NEEDED, by_colour, _SHIFTED, _FOREGROUND)
    return label_map, findings


def _inferred_label_map(root: Path, scan_files: Callable[[], MaskScan]) -> tuple[LabelMap, list[Finding]]:
    scan = scan_files()
    if not scan.facts:
        raise_for_errors(scan.failures, root)
    holds_colours = any(facts.is_colour for facts in scan.facts.values())
    label_map, reading = _from_colours(root, scan) if holds_colours else _from_values(root, scan)
    problem = f"there is no classes.txt, so {len(label_map.classes)} classes were inferred from the masks"
    return label_map, [Finding("warning", root, f"{problem}: {reading}", _WRITE_A_LIST)]


def _from_values(root: Path, scan: MaskScan) -> tuple[LabelMap, str]:
    seen = _values(scan)
    names: tuple[str, ...]
    if white := _binary_white(seen):
        values, names = [0, white], ("background", "foreground")
        reading = f"0 is background and {white} is foreground"
    else:
        # Past 8 bits, 255 is just another class.
        ignored = {MAX_VALUE} if any(255 < value < MAX_VALUE for value in seen) else {255, MAX_VALUE}
        values = sorted(seen - ignored)
        names = tuple(f"class {value}" for value in values)
        reading = f"values {describe_values(values)}"
        if seen & ignored:
            reading += f", with {describe_values(list(seen & ignored))} unlabelled"
    if len(values) < 2:
        raise_for_errors(scan.failures, root)
        problem = f"the masks hold only {describe_values(list(seen))}, which is fewer than two classes"
        raise InputError(problem, source=root, hint=_WRITE_A_LIST)
    if len(values) > 32 and max(seen) == 255 and values[-1] >= 240:
        fullest = max(scan.facts, key=lambda sample: len(scan.facts[sample].values))
        problem = f"holds {len(scan.facts[fullest].values)} grey levels, which look like smoothed edges"
        hint = "Export the masks without anti-aliasing. If these are classes, list them in classes.txt."
        raise InputError(problem, source=fullest.mask, hint=hint)
    shown = {
        value: unpack_colour(colour)
        for facts in scan.facts.values()
        if facts.has_palette
        for value, colour in zip(facts.values, facts.colours, strict=True)
    }
    palette = tuple(map(shown.get, values, make_palette(len(values))))
    meanings = with_usual_unlabelled({value: index for index, value in enumerate(values)})
    label_map = LabelMap(
        names, palette, meanings, _WRITE_A_LIST, _COLOURS_NEEDED, foreground_hint=_FOREGROUND
    )
    return label_map, reading


def _from_colours(root: Path, scan: MaskScan) -> tuple[LabelMap, str]:
    example = next(sample.mask for sample, facts in scan.facts.items() if facts.is_colour)
    coloured = {colour for facts in scan.facts.values() if facts.is_colour for colour in facts.colours}
    for sample, facts in scan.facts.items():
        if not facts.has_palette and not coloured.issuperset(facts.colours):
            problem = f"holds class numbers, but {Path(example).name} holds RGB colours"
            raise InputError(problem, source=sample.mask, hint=f"Save all masks one way. {_COLOURS_NEEDED}")
    colours = sorted(_colours(scan))
    if not 2 <= len(colours) <= _MAX_INFERRED_COLOURS:
        problem = f"the masks have {len(colours)} colours, which are unlikely to be the classes"
        hint = f"{_COLOURS_NEEDED} Export them without anti-aliasing."
        raise InputError(problem, source=example, hint=hint)
    names = tuple(f"#{colour:06x}" for colour in colours)
    meanings = {colour: index for index, colour in enumerate(colours)}
    palette = tuple(map(unpack_colour, colours))
    return LabelMap(names, palette, meanings, _UNKNOWN_COLOUR, by_colour=True), "one for each colour"


def _masks_hold_colours(entries: list[ListedClass], has_values: bool, scan: MaskScan) -> bool:
    """Whether the listed colours are the labels, and not just how to draw them."""
    listed = {pack_colour(entry.colour) for entry in entries if entry.colour}
    if 2 * sum(facts.is_colour for facts in scan.facts.values()) > len(scan.facts):
        return True
    if has_values and not any(facts.is_colour for facts in scan.facts.values()):
        return False
    shown = _colours(scan)
    return 2 * len(shown & listed) > len(shown)


def _binary_white(values: set[int]) -> int | None:
    return max(values) if values in ({0, 255}, {0, MAX_VALUE}) else None


def _values(scan: MaskScan) -> set[int]:
    return {value for facts in scan.facts.values() for value in facts.values}


def _colours(scan: MaskScan) -> set[int]:
    return {colour for facts in scan.facts.values() for colour in facts.colours}


register_format(
    "folder",
    task="segmentation",
    recognise=recognise,
    read=read,
    layout=_LAYOUT,
    folders=_FOLDERS,
    priority=-99,
)
