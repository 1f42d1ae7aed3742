"""Parsing `classes.txt`: one class a line, optionally with its mask value and its colour."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from surefoot.data._classes import UNLABELLED_NAMES, WORD, class_lines
from surefoot.data._io.folders import comparable
from surefoot.data._io.text import Line
from surefoot.data.segmentation.masks import MAX_VALUE, Colour, unpack_colour
from surefoot.errors import InputError

_NUMBER = re.compile(r"[(\[]?([-+]?[0-9]{1,9}(?:\.[0-9]*)?(?:[eE][-+][0-9]{1,2})?)[)\]]?")
_HEX_COLOUR = re.compile(r"#([0-9a-fA-F]{6})")
_EXAMPLE = "Write one class a line, as 'road', '7 road' or 'road 128 64 128'."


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
