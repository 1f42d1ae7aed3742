"""Label files with one object a line: DOTA's and YOLO's."""

import re
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

from surefoot.data._classes import MAX_CLASSES
from surefoot.data._io.text import (
    Line,
    count_of,
    is_comment,
    is_number,
    lines_of,
    numbers,
    read_objects_text,
    split_fields,
)
from surefoot.data.rotated.annotations import Annotations
from surefoot.errors import InputError

_DOTA_FORM = "A line is 'x1 y1 x2 y2 x3 y3 x4 y4 class difficult', in pixels; difficult is 0, 1 or 2."
_YOLO_FORM = "A line is 'class x1 y1 x2 y2 x3 y3 x4 y4': a number from 0, then shares of the image's sides."
_DOTA_HEADER = re.compile(r"""["']?(imagesource|gsd|acquisition dates?)["']?\s*:""", re.IGNORECASE)
_DIFFICULT = {"0": False, "1": True, "2": True, "false": False, "true": True}
_ZERO_DECIMALS = re.compile(r"[.,]0*$")
_ERRORS_A_FILE = 10
_LINES_JUDGED = 9


def read_dota(path: Path) -> Annotations:
    found = Annotations(path)

    def parse(line: Line, fields: list[str]) -> None:
        if _DOTA_HEADER.match(line.text):
            return
        if len(fields) < 9:
            raise line.error(f"has {count_of(fields)}, but needs 9 or 10", _DOTA_FORM)
        corners = numbers(fields[:8], line, _DOTA_FORM)
        *words, flag = fields[8:] if len(fields) > 9 else (fields[8], "0")
        if len(fields) != 10 and not _is_name(words):
            raise line.error(f"after the corners comes {' '.join(fields[8:12])!r}, not a class", _DOTA_FORM)
        if (difficult := _DIFFICULT.get(_ZERO_DECIMALS.sub("", flag).lower())) is None:
            raise line.error(f"difficult is {flag[:40]!r}", _DOTA_FORM)
        found.add(f"line {line.number}", " ".join(words), corners, difficult)

    return _read(found, parse)


def read_yolo(path: Path, classes: Sequence[str] | None) -> Annotations:
    """Without `classes`, an object's name is its class's number."""
    found = Annotations(path, normalised=True)
    count = len(classes) if classes else MAX_CLASSES

    def parse(line: Line, fields: list[str]) -> None:
        if len(fields) != 9:
            upright = ", like an upright box" if len(fields) == 5 else ""
            raise line.error(f"has {count_of(fields)}{upright}, but needs 9", _YOLO_FORM)
        label, *corners = numbers(fields, line, _YOLO_FORM)
        if not (label.is_integer() and 0 <= label < count):
            hint = "Classes count from 0. Is one missing from the list?" if classes else _YOLO_FORM
            raise line.error(f"class {fields[0]} is not one of 0..{count - 1}", hint)
        if min(corners) < -1 or max(corners) > 2:
            raise line.error(f"corner value {max(corners, key=abs):g} is far outside 0..1", _YOLO_FORM)
        found.add(f"line {line.number}", classes[int(label)] if classes else str(int(label)), corners)

    return _read(found, parse)


def is_dota(path: Path) -> bool | None:
    """Whether most of a file's first lines are DOTA's. None if it has none that can be read."""
    try:
        lines = lines_of(read_objects_text(path), path)
        texts = list(islice((line.text for line in lines if not is_comment(line.text)), _LINES_JUDGED))
    except InputError:
        return None
    votes = [_DOTA_HEADER.match(text) is not None or _names_a_class(split_fields(text, 9)) for text in texts]
    return 2 * sum(votes) >= len(votes) if votes else None


def _is_name(words: list[str]) -> bool:
    """Such as "Boeing 737", but not a ninth corner value, a second flag, or the next line run on."""
    numeric = [word for word in words if is_number(word)]
    return not is_number(words[0]) and len(numeric) <= 1 and not _DIFFICULT.keys() & numeric


def _names_a_class(fields: list[str]) -> bool:
    return len(fields) > 8 and is_number(fields[0]) and not is_number(fields[8])


def _read(found: Annotations, parse: Callable[[Line, list[str]], None]) -> Annotations:
    try:
        lines = list(lines_of(read_objects_text(found.path), found.path))
    except InputError as error:
        found.fail(error)
        return found
    for line in lines:
        if is_comment(line.text) or not (fields := split_fields(line.text, 9)):
            continue
        try:
            parse(line, fields)
        except InputError as error:
            if len(found.errors) == _ERRORS_A_FILE:
                found.fail(line.error(f"is malformed too; after {_ERRORS_A_FILE} errors the rest is unread"))
                break
            found.fail(error)
    return found
