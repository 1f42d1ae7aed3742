"""The lines of a label file that hold an object."""

from collections.abc import Iterator
from pathlib import Path

from surefoot.data._io.text import Line, is_comment, is_number, lines_of, read_objects_text, split_fields


def object_rows(path: Path, width: int) -> Iterator[tuple[Line, list[str]]]:
    """Each line with its fields, of which `width` are expected. Comments and column titles are skipped."""
    first = True
    for line in lines_of(read_objects_text(path), path):
        if is_comment(line.text) or not (fields := split_fields(line.text, width)):
            continue
        if not (first and len(fields) >= width and all(map(is_word, fields))):
            yield line, fields
        first = False


def is_word(field: str) -> bool:
    return not is_number(field) and field.lower().lstrip("+-") not in ("nan", "inf", "infinity")
