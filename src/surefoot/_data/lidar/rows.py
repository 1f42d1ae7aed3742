"""The lines of a label file that hold an object."""

from collections.abc import Iterator
from pathlib import Path

from surefoot._data.fields import is_number, split_fields
from surefoot._data.text import Line, read_lines


def object_rows(path: Path, width: int) -> Iterator[tuple[Line, list[str]]]:
    """Each line with its fields, of which `width` are expected. Comments and column titles are skipped."""
    first = True
    for line in read_lines(path):
        if line.text[0] == "#" or not (fields := split_fields(line.text, width)):
            continue
        if not (first and len(fields) >= width and _are_titles(fields)):
            yield line, fields
        first = False


def _are_titles(fields: list[str]) -> bool:
    return not any(is_number(field) or field.lower() == "nan" for field in fields)
