"""Deciding what the values in a dataset's masks mean, from its class list or else from the masks alone."""

from collections.abc import Callable
from functools import partial
from itertools import count
from math import dist
from pathlib import Path

from surefoot.data._classes import CLASS_LIST, class_key
from surefoot.data._io.folders import comparable, find_file
from surefoot.data._io.images import MAX_VALUE, pack_colour, unpack_colour
from surefoot.data._listing import split_folders
from surefoot.data._report import Finding, raise_for_errors, shorten
from surefoot.data._segmentation.class_list import ListedClass, find_class_lists, read_class_lists
from surefoot.data._segmentation.foreground import are_grey_levels
from surefoot.data._segmentation.label_map import UNLABELLED, LabelMap, describe_values, make_palette
from surefoot.data._segmentation.scan import MaskScan, total_pixels
from surefoot.errors import InputError

Labels = LabelMap | Callable[[Callable[[], MaskScan]], tuple[LabelMap, list[Finding]]]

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
_OWN_DATA = "For data of your own, list every value of the masks, or move them to images/ and masks/."
_FOREGROUND = (
    "If it is a class, give it its value in classes.txt, as in '0 {first}' and '{white} NAME'; "
    "lines with one name make one class. If it is not, add the line '{white} unlabelled'."
)


def listed_or_inferred(root: Path, lists: list[Path]) -> Labels:
    return partial(_listed_label_map, lists) if lists else partial(_inferred_label_map, root)


def unless_listed(root: Path, benchmark: LabelMap) -> Labels:
    """People put their own data in a benchmark's layout too, and a class list is the sign of it."""
    path = find_file(root, CLASS_LIST) or find_file(root, "label_colors.txt")
    return partial(_own_or_benchmark, path, benchmark) if path else benchmark


def _own_or_benchmark(
    path: Path, benchmark: LabelMap, scan: Callable[[], MaskScan]
) -> tuple[LabelMap, list[Finding]]:
    """Copies of a benchmark often come with a list of its classes, in any words and numbering."""
    if any(facts.is_colour for facts in scan().facts.values()):
        return _listed_label_map([path], scan)
    seen = _values(scan())
    try:
        entries, (own, findings) = read_class_lists([path]), _listed_label_map([path], scan)
    except InputError as error:
        if not seen <= benchmark.meanings.keys():
            raise
        problem = error.problem
    else:
        is_complete = own.by_colour or seen <= own.meanings.keys()
        shared = {class_key(entry.name) for entry in entries} & set(map(class_key, benchmark.classes))
        is_legend = 2 * len(shared) > len(benchmark.classes)
        if not seen <= benchmark.meanings.keys():
            return (benchmark, []) if is_legend and not is_complete else (own, findings)
        if is_legend:
            return benchmark, []
        if not is_complete:
            problem = f"the masks also hold {describe_values(list(seen - own.meanings.keys()))}"
        elif abs(len(entries) - len(benchmark.meanings)) <= 1:
            problem = "it has a line for each of the benchmark's values"
        else:
            return own, findings
    problem = f"is not used, and the benchmark's {len(benchmark.classes)} classes are: {problem}"
    return benchmark, [Finding("warning", path, problem, _OWN_DATA)]


def _listed_label_map(paths: list[Path], scan: Callable[[], MaskScan]) -> tuple[LabelMap, list[Finding]]:
    """`scan` is called only where the list can be read in two ways."""
    entries = read_class_lists(paths)
    path = entries[0].line.path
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
    if path.name.lower() != CLASS_LIST:  # In an annotation tool, "void" may well be a thing to find.
        for key, entry in owners.items():
            if (
                entry.is_unlabelled
                and key not in (0, 255)
                and key in (_colours if by_colour else _values)(scan())
            ):
                problem = f"line {entry.line.number}: the pixels of {entry.name!r} are read as unlabelled"
                findings.append(Finding("warning", path, problem, "If it is a class to learn, rename it."))
    is_bare_pair = not (by_colour or has_values) and meanings == {0: 0, 1: 1}
    if is_bare_pair and (white := _binary_white(_values(scan()))):
        meanings = {0: 0, white: 1}
        problem = f"the masks hold only 0 and {white}, so {white} is read as {classes[1].name!r}"
        findings.append(Finding("warning", path, problem, f"Write '0' and '{white}' before the names."))
    names = tuple(entry.name for entry in classes)
    hint = _UNKNOWN_COLOUR if by_colour else _UNKNOWN_VALUE
    if path.name.lower() != CLASS_LIST:
        hint = f"Correct the mask, or add the {'colour' if by_colour else 'value'} to {path.name}."
    palette = colours or make_palette(len(names))
    label_map = LabelMap(names, palette, meanings, hint, _COLOURS_NEEDED, by_colour, _SHIFTED, _FOREGROUND)
    return label_map if by_colour else label_map.with_usual_unlabelled(), findings


def _inferred_label_map(root: Path, scan_files: Callable[[], MaskScan]) -> tuple[LabelMap, list[Finding]]:
    scan = scan_files()
    if not scan.facts:
        raise_for_errors(scan.failures, root)
    holds_colours = any(facts.is_colour for facts in scan.facts.values())
    label_map, reading = _from_colours(root, scan) if holds_colours else _from_values(root, scan)
    problem = f"there is no classes.txt, so {len(label_map.classes)} classes were inferred from the masks"
    hint = _WRITE_A_LIST
    if unread := find_class_lists(root, split_folders(root).values()):
        hint = f"If {shorten(unread[0], root)} lists them, copy it to {root / CLASS_LIST}."
    blends = _blended_colours(scan) if holds_colours else []
    return label_map, [*blends, Finding("warning", root, f"{problem}: {reading}", hint)]


def _blended_colours(scan: MaskScan) -> list[Finding]:
    """A warning, if several colours are all mixtures of the two commonest."""
    pixels = total_pixels(scan, by_colour=True)
    first, second, *rest = (unpack_colour(colour) for colour, _ in pixels.most_common())
    if len(rest) < 3 or any(dist(first, one) + dist(one, second) > dist(first, second) + 1 for one in rest):
        return []
    mask = next(pair.mask for pair, facts in scan.facts.items() if pack_colour(rest[0]) in facts.colours)
    problem = f"{rest[0]} and {len(rest) - 1} more colours mix {first} and {second}, like smoothed edges"
    return [
        Finding("warning", mask, problem, "Each is read as a class. Export the masks without anti-aliasing.")
    ]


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
    if not white:
        _refuse_grey_levels(values, scan)
    shown = {
        value: unpack_colour(colour)
        for facts in scan.facts.values()
        if facts.has_palette
        for value, colour in zip(facts.values, facts.colours, strict=True)
    }
    palette = tuple(map(shown.get, values, make_palette(len(values))))
    meanings = {value: index for index, value in enumerate(values)}
    label_map = LabelMap(
        names, palette, meanings, _WRITE_A_LIST, _COLOURS_NEEDED, foreground_hint=_FOREGROUND
    )
    return label_map.with_usual_unlabelled(), reading


def _refuse_grey_levels(values: list[int], scan: MaskScan) -> None:
    """With many levels between black and white, or with a few that are all rarer than white."""
    pixels = total_pixels(scan)
    are_many = len(values) > 32 and values[-1] >= 240
    are_rare = (
        len(values) > 3 and are_grey_levels(values) and max(map(pixels.__getitem__, values[1:])) < pixels[255]
    )
    if max(pixels) == 255 and (are_many or are_rare):
        fullest = max(scan.facts, key=lambda sample: len(scan.facts[sample].values))
        levels = scan.facts[fullest].values
        problem = (
            f"holds {len(levels)} grey levels ({describe_values(levels)}), which look like smoothed edges"
        )
        hint = (
            "Export the masks without anti-aliasing, and never by way of JPEG; or threshold them. "
            "If these are classes, list them in classes.txt."
        )
        raise InputError(problem, source=fullest.mask, hint=hint)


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
