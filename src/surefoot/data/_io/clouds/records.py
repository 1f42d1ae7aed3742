"""What PLY and PCD have in common: a header of text, then one record a point, as text or as bytes."""

import codecs
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot.data._io.text import Line
from surefoot.errors import InputError

Properties = dict[str, np.ndarray]

MAX_POINTS = 2**28
MAX_VALUES_A_POINT = 4096
CUT_SHORT = "The file is cut short or damaged. Copy or export it again."

_MAX_HEADER_BYTES = 2**20


class Column(NamedTuple):
    name: str
    dtype: np.dtype
    values: int = 1

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.values


def split_header(content: bytes, last: str, path: Path) -> tuple[list[Line], memoryview]:
    """The lines up to the one that starts with the word `last`, and what follows it."""
    lines, number = [], 0
    start = len(codecs.BOM_UTF8) if content.startswith(codecs.BOM_UTF8) else 0
    while start < min(len(content), _MAX_HEADER_BYTES):
        end = content.find(b"\n", start, _MAX_HEADER_BYTES) + 1 or _MAX_HEADER_BYTES
        text, start, number = content[start:end].decode(errors="replace").strip(), end, number + 1
        if text:
            lines.append(Line(path, number, text))
            if text.split()[0].lower() == last.lower():
                return lines, memoryview(content)[end:]
    problem = f"is not a {path.suffix[1:].upper()} file: no line of its header starts with {last!r}"
    hint = "Its lines must end in LF or CRLF." if b"\r" in content and b"\n" not in content else None
    raise InputError(problem if content else "is empty", source=path, hint=hint)


def whole_number(word: str, line: Line, most: int) -> int:
    if not (word.isascii() and word.isdigit() and len(word) < 20 and int(word) <= most):
        raise line.error(f"{word[:40]!r} is not a whole number from 0 to {most:,}")
    return int(word)


def refuse_surplus(rest: memoryview, count: int, path: Path) -> None:
    """`rest` follows the last point. PCL pads its files with zeros."""
    if bytes(rest).strip(b"\0\r\n "):
        hint = "Its header is wrong, or its line ends were converted as if it were text. Export it again."
        raise InputError(f"holds more than the {count:,} points of its header", source=path, hint=hint)


def binary_records(
    body: memoryview, columns: Sequence[Column], count: int, path: Path, *, ends_file: bool = True
) -> Properties:
    size = sum(column.size for column in columns)
    if len(body) < count * size:
        problem = f"holds {len(body) // size:,} points, but its header says {count:,}"
        raise InputError(problem, source=path, hint=CUT_SHORT)
    if ends_file:
        refuse_surplus(body[count * size :], count, path)
    # Numbered, since padding can have one name several times.
    record = np.dtype([(str(index), one.dtype, (one.values,)) for index, one in enumerate(columns)])
    records = np.frombuffer(body, record, count)
    return named(columns, [records[str(index)] for index in range(len(columns))])


def text_records(
    body: memoryview,
    columns: Sequence[Column],
    count: int,
    last: Line,
    skip: int = 0,
    *,
    ends_file: bool = True,
) -> Properties:
    """`last` is the end of the header, and `skip` lines lie between it and the points."""
    width = sum(column.values for column in columns)
    # Programs that follow the locale write decimal commas.
    texts = bytes(body).rstrip(b"\0\x1a").replace(b",", b".").decode("latin-1").split("\n")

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
    return named(columns, [_as_declared(part, one.dtype) for part, one in zip(parts, columns, strict=True)])


def named(columns: Sequence[Column], arrays: Sequence[np.ndarray]) -> Properties:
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
