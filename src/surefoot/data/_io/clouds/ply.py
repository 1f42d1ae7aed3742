"""The vertices of a PLY file, in text or in either byte order."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from surefoot.data._io.clouds.records import (
    MAX_POINTS,
    MAX_VALUES_A_POINT,
    Column,
    Properties,
    binary_records,
    split_header,
    text_records,
    whole_number,
)
from surefoot.data._io.text import Line
from surefoot.errors import InputError

_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_WHOLE_SIZES = {"char": 1, "short": 2, "int": 4, "int8": 1, "int16": 2, "int32": 4, "int64": 8}
_TYPES = {
    **{name: f"i{size}" for name, size in _WHOLE_SIZES.items()},
    **{f"u{name}": f"u{size}" for name, size in _WHOLE_SIZES.items()},
    "float": "f4",
    "double": "f8",
    **{f"float{8 * size}": f"f{size}" for size in (2, 4, 8)},
}
_MAX_ELEMENTS = 2**40


@dataclass
class _Element:
    name: str
    count: int
    columns: list[Column] = field(default_factory=list)
    first_list: Line | None = None


def read_ply(content: bytes, path: Path) -> Properties:
    lines, body = split_header(content, "end_header", path)
    if lines[0].text.lower() != "ply":
        raise InputError("is not a PLY file: its first line is not 'ply'", source=path)
    encoding = _encoding(lines)
    elements = _elements(lines, _BYTE_ORDERS[encoding])
    place = next((place for place, one in enumerate(elements) if one.name == "vertex"), None)
    if place is None or not elements[place].columns:
        raise InputError("has no 'vertex' element with properties", source=path)
    earlier, vertices = elements[:place], elements[place]
    for element in [vertices] if encoding == "ascii" else [*earlier, vertices]:
        if element.first_list:
            problem = "a list among or before the vertices is not supported"
            raise element.first_list.error(problem, "Export the points alone, without that property.")
    ends_file = not any(element.count for element in elements[place + 1 :])
    if encoding == "ascii":
        skip = sum(element.count for element in earlier)
        return text_records(body, vertices.columns, vertices.count, lines[-1], skip, ends_file=ends_file)
    start = sum(element.count * column.size for element in earlier for column in element.columns)
    return binary_records(body[start:], vertices.columns, vertices.count, path, ends_file=ends_file)


def _encoding(lines: list[Line]) -> str:
    for line in lines:
        match line.text.lower().split():
            case ["format", encoding, *_]:
                if encoding not in _BYTE_ORDERS:
                    raise line.error(f"the format {encoding[:40]!r} is not one of {', '.join(_BYTE_ORDERS)}")
                return encoding
    raise InputError("has no 'format' line", source=lines[0].path)


def _elements(lines: list[Line], byte_order: str) -> list[_Element]:
    elements: list[_Element] = []
    for line in lines:
        match line.text.lower().split():
            case ["element", name, count]:
                most = MAX_POINTS if name == "vertex" else _MAX_ELEMENTS
                elements.append(_Element(name, whole_number(count, line, most)))
            case ["property", "list", *_] if elements:
                elements[-1].first_list = elements[-1].first_list or line
            case ["property", kind, *words] if elements and words and kind in _TYPES:
                if len(elements[-1].columns) == MAX_VALUES_A_POINT:
                    raise line.error(f"is past the limit of {MAX_VALUES_A_POINT:,} properties")
                elements[-1].columns.append(Column("_".join(words), np.dtype(byte_order + _TYPES[kind])))
            case ["element" | "property", *_]:
                hint = "These lines are 'element NAME COUNT', then 'property TYPE NAME'."
                raise line.error(f"{line.text[:60]!r} is malformed", hint)
    return elements
