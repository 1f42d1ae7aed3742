"""Label files with one object a line, as DOTA's and YOLO's are."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar

from surefoot.data._io.folders import walk
from surefoot.data._io.images import IMAGE_SUFFIXES
from surefoot.data._io.text import (
    MAX_LINE_LENGTH,
    Line,
    is_comment,
    is_number,
    lines_of,
    object_lines,
    read_objects_text,
    split_fields,
)
from surefoot.data._listing import NOT_LABELS
from surefoot.data._shapes import LabelFile
from surefoot.errors import InputError

Found = TypeVar("Found", bound=LabelFile)

DOTA_HEADER = re.compile(r"""["']?(imagesource|gsd|acquisition dates?)["']?\s*:""", re.IGNORECASE)
_ERRORS_A_FILE = 10
_LINES_JUDGED = 9
# DOTA ships axis-aligned boxes, in the same form, and other notes beside its rotated boxes.
_OTHER_LABELS = re.compile(r"hbb|task2|reclabel|^meta$", re.IGNORECASE)
_FILES_JUDGED = 50


def label_files(folder: Path, is_label: Callable[[Path], bool | None]) -> Iterator[Path]:
    """`is_label` decides for such as `test.txt`, which may be a list, or the labels of `test.jpg`."""
    for path in walk(folder, (".txt",), recursive=True):
        inner = path.relative_to(folder).parts
        is_wanted = inner[-1].lower() not in NOT_LABELS or is_label(path)
        if is_wanted and not any(map(_OTHER_LABELS.search, inner[:-1])):
            yield path


def holds_dota(folder: Path) -> bool | None:
    """Whether the labels in `folder` are DOTA's. None if it holds masks, or no label files."""
    files = walk(folder, (".txt", *IMAGE_SUFFIXES), recursive=True)
    first = list(islice((path for path in files if path.name.lower() not in NOT_LABELS), _FILES_JUDGED))
    texts = [path for path in first if path.suffix.lower() == ".txt"]
    if 2 * len(texts) <= len(first):
        return None
    votes = list(islice((vote for vote in map(is_dota, texts) if vote is not None), 3))
    return 2 * sum(votes) > len(votes)


def is_dota(path: Path) -> bool | None:
    """Whether most of a file's first lines are DOTA's. None if it has none that can be read."""
    try:
        lines = lines_of(read_objects_text(path), path)
        texts = list(islice((line.text for line in lines if not is_comment(line.text)), _LINES_JUDGED))
    except InputError:
        return None
    votes = [DOTA_HEADER.match(text) is not None or _names_a_class(split_fields(text, 9)) for text in texts]
    return 2 * sum(votes) >= len(votes) if votes else None


def _names_a_class(fields: list[str]) -> bool:
    return len(fields) > 8 and is_number(fields[0]) and not is_number(fields[8])


def parse_lines(
    path: Path, found: Found, parse: Callable[[Line, list[str]], None], limit: int = MAX_LINE_LENGTH
) -> Found:
    try:
        lines = list(object_lines(path, 9, limit))
    except InputError as error:
        found.fail(error)
        return found
    for line, fields in lines:
        try:
            parse(line, fields)
        except InputError as error:
            if len(found.errors) == _ERRORS_A_FILE:
                found.fail(line.error(f"is malformed too; after {_ERRORS_A_FILE} errors the rest is unread"))
                break
            found.fail(error)
    return found
