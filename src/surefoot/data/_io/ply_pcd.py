"""PLY and PCD files: a header of text, then one record a point, as text or as bytes."""

import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot._files import atomic_path
from surefoot.data._io.text import Line, decode
from surefoot.errors import InputError

Properties = dict[str, np.ndarray]

MAX_POINTS = 2**28
_MAX_VALUES = 4096
CUT_SHORT = "The file is cut short or damaged. Copy or export it again."

MAX_HEADER_BYTES = 2**20
_COMMENT = re.compile(rb"(?im)^(\xef\xbb\xbf)?[ \t]*(#|comment|obj_info).*")
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_WHOLE_SIZES = {"char": 1, "short": 2, "int": 4, "int8": 1, "int16": 2, "int32": 4, "int64": 8}
_PLY_TYPES = {
    **{name: f"i{size}" for name, size in _WHOLE_SIZES.items()},
    **{f"u{name}": f"u{size}" for name, size in _WHOLE_SIZES.items()},
    "float": "f4",
    "double": "f8",
    **{f"float{8 * size}": f"f{size}" for size in (2, 4, 8)},
}
_MAX_ELEMENTS = 2**40
_PLY_NAMES = {"u1": "uchar", "i2": "short", "i4": "int", "f4": "float", "f8": "double"}
_PCD_TYPES = frozenset({"f4", "f8", *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8))})
_SIZES = struct.Struct("<II")  # compressed, then not
_GREATEST_RATIO = 88  # In LZF, three bytes can stand for 264.
_Header = dict[str, Line]


class _Column(NamedTuple):
    name: str
    dtype: np.dtype
    values: int = 1

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.values


def _split_header(content: bytes, last: str, path: Path) -> tuple[list[Line], memoryview]:
    """The lines up to the one that starts with the word `last`, and what follows it."""
    ending = re.compile(rb"(?im)^[ \t]*%b(?!\S).*\n?" % last.encode())
    if found := ending.search(content, 0, MAX_HEADER_BYTES):
        # Comments may be in any encoding.
        header = decode(_COMMENT.sub(b"", content[: found.end()]), path).split("\n")
        lines = [Line(path, number, text.strip()) for number, text in enumerate(header, 1) if text.strip()]
        return lines, memoryview(content)[found.end() :]
    problem = f"is not a {path.suffix[1:].upper()} file: no line of its header starts with {last!r}"
    hint = "Its lines must end in LF or CRLF." if b"\r" in content and b"\n" not in content else None
    raise InputError(problem if content else "is empty", source=path, hint=hint)


def _whole_number(word: str, line: Line, most: int) -> int:
    if not (word.isascii() and word.isdigit() and len(word) < 20 and int(word) <= most):
        raise line.error(f"{word[:40]!r} is not a whole number from 0 to {most:,}")
    return int(word)


def require_few_points(count: int, path: Path) -> int:
    if count > MAX_POINTS:
        problem = f"has {count:,} points, more than the limit of {MAX_POINTS:,}"
        raise InputError(problem, source=path, hint=f"Cut it into parts. If it has fewer: {CUT_SHORT}")
    return count


def _refuse_surplus(rest: memoryview, count: int, path: Path) -> None:
    """`rest` follows the last point. PCL pads its files with zeros."""
    if bytes(rest).strip(b"\0\r\n "):
        hint = "Its header is wrong, or its line ends were converted as if it were text. Export it again."
        raise InputError(f"holds more than the {count:,} points of its header", source=path, hint=hint)


def _binary_records(
    body: memoryview, columns: Sequence[_Column], count: int, path: Path, *, ends_file: bool = True
) -> Properties:
    size = sum(column.size for column in columns)
    if len(body) < count * size:
        problem = f"holds {len(body) // size:,} points, but its header says {count:,}"
        raise InputError(problem, source=path, hint=CUT_SHORT)
    if ends_file:
        _refuse_surplus(body[count * size :], count, path)
    # Numbered, since padding can have one name several times.
    record = np.dtype([(str(index), one.dtype, (one.values,)) for index, one in enumerate(columns)])
    records = np.frombuffer(body, record, count)
    return _named(columns, [records[str(index)] for index in range(len(columns))])


def _text_records(
    body: memoryview,
    columns: Sequence[_Column],
    count: int,
    last: Line,
    skip: int = 0,
    *,
    ends_file: bool = True,
) -> Properties:
    """`last` is the end of the header, and `skip` lines lie between it and the points."""
    width = sum(column.values for column in columns)
    # Programs that follow the locale write decimal commas.
    texts = decode(bytes(body).rstrip(b"\0\x1a").replace(b",", b"."), last.path).split("\n")

    def lines() -> Iterator[tuple[int, str]]:
        filled = (pair for pair in enumerate(texts, last.number + 1) if pair[1].strip())
        return islice(filled, skip, skip + count + ends_file)

    rows = [text for _, text in lines()]
    if len(rows) > count:
        problem = f"holds more than the {count:,} points of its header"
        raise InputError(problem, source=last.path, hint="Correct the count, or export it again.")
    if len(rows) < count:
        problem = f"holds {len(rows):,} points, but its header says {count:,}"
        raise InputError(problem, source=last.path, hint=CUT_SHORT)
    table = _table(rows, width) if rows else np.empty((0, width))
    if table is None:
        number, text = next(pair for pair in lines() if _table([pair[1]], width) is None)
        raise Line(last.path, number, text).error(f"{text.strip()[:60]!r} is not {width} numbers")
    parts = np.split(table, np.cumsum([column.values for column in columns])[:-1], axis=1)
    return _named(columns, [_as_declared(part, one.dtype) for part, one in zip(parts, columns, strict=True)])


def _named(columns: Sequence[_Column], arrays: Sequence[np.ndarray]) -> Properties:
    """From `(P, values)` arrays. Each is copied, in this machine's byte order."""
    return {
        column.name.lower(): (array[:, 0] if column.values == 1 else array).astype(array.dtype.type)
        for column, array in zip(columns, arrays, strict=True)
        if column.name != "_"
    }


def _table(rows: list[str], width: int) -> np.ndarray | None:
    try:
        table = np.loadtxt(rows, comments=None, ndmin=2)
    except ValueError:
        return None
    return table if table.shape == (len(rows), width) else None


def _as_declared(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Values that the declared whole-number type cannot hold stay as they were written."""
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    return cast if dtype.kind == "f" or np.array_equal(cast, values) else values


@dataclass
class _Element:
    name: str
    count: int
    columns: list[_Column] = field(default_factory=list)
    first_list: Line | None = None


def ply_header(content: bytes, path: Path) -> tuple[list[Line], memoryview, list[_Element]]:
    """Its lines, what follows them, and the elements that they declare."""
    lines, body = _split_header(content, "end_header", path)
    if lines[0].text.lower() != "ply":
        raise InputError("is not a PLY file: its first line is not 'ply'", source=path)
    return lines, body, _elements(lines, _BYTE_ORDERS[_encoding(lines)])


def read_ply(content: bytes, path: Path) -> Properties:
    """Its vertices, in text or in either byte order."""
    lines, body, elements = ply_header(content, path)
    encoding = _encoding(lines)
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
        return _text_records(body, vertices.columns, vertices.count, lines[-1], skip, ends_file=ends_file)
    start = sum(element.count * column.size for element in earlier for column in element.columns)
    return _binary_records(body[start:], vertices.columns, vertices.count, path, ends_file=ends_file)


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
                elements.append(_Element(name, _whole_number(count, line, _MAX_ELEMENTS)))
                if name == "vertex":
                    require_few_points(elements[-1].count, line.path)
            case ["property", "list", *_] if elements:
                elements[-1].first_list = elements[-1].first_list or line
            case ["property", kind, *words] if elements and words and kind in _PLY_TYPES:
                if len(elements[-1].columns) == _MAX_VALUES:
                    raise line.error(f"is past the limit of {_MAX_VALUES:,} properties")
                elements[-1].columns.append(_Column("_".join(words), np.dtype(byte_order + _PLY_TYPES[kind])))
            case ["element" | "property", *_]:
                hint = "These lines are 'element NAME COUNT', then 'property TYPE NAME'."
                raise line.error(f"{line.text[:60]!r} is malformed", hint)
    return elements


def write_ply(path: Path, properties: Mapping[str, np.ndarray]) -> None:
    """Each property is one-dimensional, and keeps its type."""
    kinds = {name: values.dtype.str[1:] for name, values in properties.items()}
    records = np.empty(len(properties["x"]), [(name, f"<{kind}") for name, kind in kinds.items()])
    for name, values in properties.items():
        records[name] = values
    lines = ["ply", "format binary_little_endian 1.0", f"element vertex {len(records)}"]
    lines += [*(f"property {_PLY_NAMES[kind]} {name}" for name, kind in kinds.items()), "end_header\n"]
    with atomic_path(path, durable=False) as scratch, scratch.open("wb") as file:
        file.write("\n".join(lines).encode())
        file.write(records.data)


def pcd_header(content: bytes, path: Path) -> tuple[list[Line], memoryview, list[_Column], int]:
    """Its lines, what follows them, and the columns and number of points that they declare."""
    lines, body = _split_header(content, "DATA", path)
    header = {line.text.split()[0].upper(): line for line in lines}
    if missing := [key for key in ("FIELDS", "SIZE", "TYPE") if key not in header]:
        raise InputError(f"has no {missing[0]} line in its header", source=path)
    return lines, body, _columns(header), _point_count(header)


def read_pcd(content: bytes, path: Path) -> Properties:
    lines, body, columns, count = pcd_header(content, path)
    match _words(lines[-1]):
        case ["ascii"]:
            return _text_records(body, columns, count, lines[-1])
        case ["binary"]:
            return _binary_records(body, columns, count, path)
        case ["binary_compressed"]:
            return _compressed(body, columns, count, path)
    raise lines[-1].error("DATA is not ascii, binary or binary_compressed")


def _words(line: Line) -> list[str]:
    return line.text.lower().split()[1:]


def _columns(header: _Header) -> list[_Column]:
    names = _words(header["FIELDS"])
    for key in ("SIZE", "TYPE", "COUNT"):
        if key in header and len(_words(header[key])) != len(names):
            raise header[key].error(f"{key} has {len(_words(header[key]))} values for {len(names)} fields")
    types = [kind + size for kind, size in zip(_words(header["TYPE"]), _words(header["SIZE"]), strict=True)]
    if unknown := [(name, kind) for name, kind in zip(names, types, strict=True) if kind not in _PCD_TYPES]:
        raise header["TYPE"].error(f"{unknown[0][0]!r} has the unknown type and size {unknown[0][1].upper()}")
    counts = [1] * len(names)
    if line := header.get("COUNT"):
        counts = [_whole_number(word, line, _MAX_VALUES) for word in _words(line)]
    if not 0 < sum(counts) <= _MAX_VALUES:
        raise header["FIELDS"].error(f"a point has {sum(counts):,} values, not 1 to {_MAX_VALUES:,}")
    fields = zip(names, types, counts, strict=True)
    return [_Column(name, np.dtype(f"<{kind}"), count) for name, kind, count in fields if count]


def _point_count(header: _Header) -> int:
    stated = {
        key: _whole_number(" ".join(_words(header[key])), header[key], _MAX_ELEMENTS)
        for key in ("POINTS", "WIDTH", "HEIGHT")
        if key in header
    }
    count = stated.get("POINTS", stated.get("WIDTH", -1) * stated.get("HEIGHT", 1))
    if count < 0:
        raise header["DATA"].error(f"the header does not give POINTS, from 0 to {MAX_POINTS:,}")
    return require_few_points(count, header["DATA"].path)


def _compressed(body: memoryview, columns: list[_Column], count: int, path: Path) -> Properties:
    """All the values of one field come before those of the next."""
    if not count:
        return _binary_records(body, columns, 0, path)
    packed, size = _SIZES.unpack_from(body) if len(body) >= _SIZES.size else (0, 0)
    if size != count * sum(column.size for column in columns):
        columns = [column for column in columns if column.name != "_"]  # some writers leave padding out
    content = None
    if size and size == count * sum(column.size for column in columns):
        content = decompress(bytes(body[_SIZES.size :][:packed]), size)
    if content is None:
        problem = f"does not unpack to the {count:,} points of its header"
        raise InputError(problem, source=path, hint=CUT_SHORT)
    ends = np.cumsum([count * column.size for column in columns])
    parts = np.split(np.frombuffer(content, np.uint8), ends[:-1])
    arrays = [part.view(one.dtype).reshape(count, -1) for part, one in zip(parts, columns, strict=True)]
    return _named(columns, arrays)


def decompress(packed: bytes, size: int) -> bytes | None:
    """The `size` bytes that `packed` stands for in LZF, or None if it stands for anything else."""
    import lzf

    try:
        content = lzf.decompress(packed, size) if size <= _GREATEST_RATIO * len(packed) else None
    except ValueError:
        return None
    return content if content is not None and len(content) == size else None
