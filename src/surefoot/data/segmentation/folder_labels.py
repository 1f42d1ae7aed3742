"""The label map of a plain folder: from its class list, or else from what its masks hold."""

from collections.abc import Callable
from itertools import count
from pathlib import Path

from surefoot.data._io.folders import comparable
from surefoot.data._report import Finding, raise_for_errors
from surefoot.data.segmentation.class_list import ListedClass, read_class_list
from surefoot.data.segmentation.labels import UNLABELLED, LabelMap, describe_values, make_palette
from surefoot.data.segmentation.masks import MAX_VALUE, pack_colour, unpack_colour
from surefoot.data.segmentation.scan import Scan
from surefoot.errors import InputError

_MAX_INFERRED_COLOURS = 64
_WRITE_A_LIST = "To name the classes or read them differently, list them in classes.txt, one a line."
_UNKNOWN_VALUE = "Correct the mask, or add the value to classes.txt as a class or as 'VALUE unlabelled'."
_UNKNOWN_COLOUR = (
    "Add the colour to classes.txt as a class or as 'unlabelled R G B'. "
    "Many stray colours come from smoothed edges: export the masks without anti-aliasing."
)
_COLOURS_NEEDED = "For colour masks, give each class its colour in classes.txt, as in 'road 128 64 128'."


def listed_label_map(path: Path, scan: Callable[[], Scan]) -> tuple[LabelMap, list[Finding]]:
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
        meanings = _with_usual_unlabelled(meanings)
    names = tuple(entry.name for entry in classes)
    hint = _UNKNOWN_COLOUR if by_colour else _UNKNOWN_VALUE
    palette = colours or make_palette(len(names))
    return LabelMap(names, palette, meanings, hint, _COLOURS_NEEDED, by_colour), findings


def inferred_label_map(root: Path, scan: Scan) -> tuple[LabelMap, list[Finding]]:
    if not scan.facts:
        raise_for_errors(scan.failures, root)
    holds_colours = any(facts.is_colour for facts in scan.facts.values())
    label_map, reading = _from_colours(root, scan) if holds_colours else _from_values(root, scan)
    problem = f"there is no classes.txt, so {len(label_map.classes)} classes were inferred from the masks"
    return label_map, [Finding("warning", root, f"{problem}: {reading}", _WRITE_A_LIST)]


def _from_values(root: Path, scan: Scan) -> tuple[LabelMap, str]:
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
    palette = tuple(
        shown.get(value, made) for value, made in zip(values, make_palette(len(values)), strict=True)
    )
    meanings = _with_usual_unlabelled({value: index for index, value in enumerate(values)})
    return LabelMap(names, palette, meanings, _WRITE_A_LIST, _COLOURS_NEEDED), reading


def _from_colours(root: Path, scan: Scan) -> tuple[LabelMap, str]:
    example = next(sample.mask for sample, facts in scan.facts.items() if facts.is_colour)
    coloured = {colour for facts in scan.facts.values() if facts.is_colour for colour in facts.colours}
    for sample, facts in scan.facts.items():
        if not facts.has_palette and not coloured.issuperset(facts.colours):
            problem = f"holds class numbers, but {example.name} holds RGB colours"
            raise InputError(problem, source=sample.mask, hint=f"Save all masks one way. {_COLOURS_NEEDED}")
    colours = sorted(_colours(scan))
    if not 2 <= len(colours) <= _MAX_INFERRED_COLOURS:
        problem = f"the masks have {len(colours)} colours, which are unlikely to be the classes"
        raise InputError(
            problem, source=example, hint=f"{_COLOURS_NEEDED} Export them without anti-aliasing."
        )
    names = tuple(f"#{colour:06x}" for colour in colours)
    meanings = {colour: index for index, colour in enumerate(colours)}
    palette = tuple(map(unpack_colour, colours))
    return LabelMap(names, palette, meanings, _UNKNOWN_COLOUR, by_colour=True), "one for each colour"


def _masks_hold_colours(entries: list[ListedClass], has_values: bool, scan: Scan) -> bool:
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


def _with_usual_unlabelled(meanings: dict[int, int]) -> dict[int, int]:
    return meanings | {value: UNLABELLED for value in (255, MAX_VALUE) if value not in meanings}


def _values(scan: Scan) -> set[int]:
    return {value for facts in scan.facts.values() for value in facts.values}


def _colours(scan: Scan) -> set[int]:
    return {colour for facts in scan.facts.values() for colour in facts.colours}
