"""The body of a cloud file, a chunk at a time: one record a point, as bytes or as a line of text."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot.data._io.columns import AXES, NEAR_ORIGIN, PACKED, Columns, canonical
from surefoot.data._io.text import MAX_LINE_LENGTH, Line, decode, reading
from surefoot.errors import InputError

CUT_SHORT = "The file is cut short or damaged. Copy or export it again."
CHUNK_BYTES = 2**24
MAX_POINTS = 2**28  # Of a cloud that is held whole.

_ROWS_JUDGED = 100
Rows = list[tuple[int, str]]  # Lines that are not blank, with their numbers.


class Field(NamedTuple):
    name: str
    dtype: np.dtype
    values: int = 1

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.values


def read_at(path: Path, start: int, size: int) -> bytes:
    """Fewer bytes where the file ends."""
    with reading(path), path.open("rb") as file:
        length = file.seek(0, 2)
        file.seek(start := min(start, length))
        return file.read(min(size, length - start))


def size_of(path: Path) -> int:
    with reading(path):
        return path.stat().st_size


def require_few_points(count: int, path: Path) -> None:
    if count > MAX_POINTS:
        problem = f"has {count:,} points, more than the limit of {MAX_POINTS:,}"
        raise InputError(problem, source=path, hint=f"Cut it into parts. If it has fewer: {CUT_SHORT}")


def wrong_count(found: int, count: int, path: Path) -> InputError:
    return InputError(f"holds {found:,} points, but its header says {count:,}", source=path, hint=CUT_SHORT)


def arrays(path: Path, start: int, record: np.dtype, count: int) -> Iterator[np.ndarray]:
    """`count` records from the byte `start` on. There is at least one chunk."""
    size = record.itemsize
    if (found := max(size_of(path) - start, 0) // size) < count:
        raise wrong_count(found, count, path)
    step = CHUNK_BYTES // size + 1
    for first in range(0, max(count, 1), step):
        content = read_at(path, start + first * size, min(step, count - first) * size)
        if len(content) < min(step, count - first) * size:  # It has shrunk since.
            raise wrong_count(first + len(content) // size, count, path)
        yield np.frombuffer(content, record)


def binary_chunks(
    path: Path, start: int, fields: Sequence[Field], count: int, *, ends_file: bool = True
) -> Iterator[Columns]:
    # Numbered, since padding can have one name several times.
    record = np.dtype([(str(index), one.dtype, (one.values,)) for index, one in enumerate(fields)])
    # PCL pads its files with zeros.
    if ends_file and read_at(path, start + count * record.itemsize, CHUNK_BYTES).strip(b"\0\r\n "):
        hint = "Its header is wrong, or its line ends were converted as if it were text. Export it again."
        raise InputError(f"holds more than the {count:,} points of its header", source=path, hint=hint)
    for records in arrays(path, start, record, count):
        yield Columns.of_fields(((one.name, records[str(index)]) for index, one in enumerate(fields)), path)


def text_blocks(path: Path, start: int = 0, number: int = 1) -> Iterator[Rows]:
    """The lines from the byte `start` on, of which the first has this `number`."""
    with reading(path), path.open("rb") as file:
        file.seek(start)
        while content := file.read(CHUNK_BYTES) + file.readline(MAX_LINE_LENGTH):
            if len(content) == CHUNK_BYTES + MAX_LINE_LENGTH:
                problem = f"has a line longer than the limit of {MAX_LINE_LENGTH:,} characters"
                raise InputError(problem, source=path, hint="Its lines must end in LF or CRLF.")
            text = decode(content.rstrip(b"\0") if start else content, path).rstrip("\0\x1a")
            texts = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
            yield [pair for pair in enumerate(texts, number) if pair[1].strip()]
            number += len(texts) - 1


def table_of(rows: Rows, texts: list[str], width: int, path: Path) -> np.ndarray:
    """`(P, width)` float64 from `texts`, which are the `rows` as numbers between spaces."""
    if (table := _parsed(texts, width)) is not None:
        return table
    low, high = 0, len(texts)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if _parsed(texts[low:middle], width) is None else (middle, high)
    line = Line(path, *rows[low])
    raise line.error(f"{line.text.strip()[:60]!r} is not {width} numbers")


def _parsed(texts: list[str], width: int) -> np.ndarray | None:
    if not all(map(str.strip, texts)):
        return None
    try:
        table = np.loadtxt(texts, comments=None, ndmin=2) if texts else np.empty((0, width))
    except ValueError:
        return None
    return table if table.shape == (len(texts), width) else None


def text_chunks(
    start: int, fields: Sequence[Field], count: int, last: Line, skip: int = 0, *, ends_file: bool = True
) -> Iterator[Columns]:
    """`last` is the end of the header, and `skip` lines lie between it and the points."""
    path, done = last.path, 0
    for block in text_blocks(path, start, last.number + 1):
        rows, skip = block[skip:][: count - done + ends_file], max(skip - len(block), 0)
        if (done := done + len(rows)) > count:
            problem = f"holds more than the {count:,} points of its header"
            raise InputError(problem, source=path, hint="Correct the count, or export it again.")
        if rows:
            yield _typed(rows, fields, path)
        if done == count and not ends_file:
            break
    if done < count:
        raise wrong_count(done, count, path)
    if not count:
        yield _typed([], fields, path)


def _typed(rows: Rows, fields: Sequence[Field], path: Path) -> Columns:
    texts = [text.replace(",", ".") for _, text in rows]  # Programs that follow the locale write commas.
    table = table_of(rows, texts, sum(one.values for one in fields), path)
    parts, first, is_lost = [], 0, False
    for name, dtype, values in fields:
        written = table[:, first : first + values]
        if name in PACKED and dtype == "f4" and values == 1:
            # Under the type F, some write the packed integer, and some the float that has its bits.
            is_float = any("e" in text.lower().split()[first] for text in texts[:_ROWS_JUDGED])
            is_lost = bool((np.isnan(written[:, 0]) & np.isfinite(table[:, 0])).any())
            written = np.nan_to_num(written, posinf=0, neginf=0)
            dtype = dtype if is_float or _as_declared(written, np.dtype("u4")) is written else np.dtype("u4")
        cast = _as_declared(written, dtype)
        if canonical(name) in AXES and (is_far := np.abs(written) > NEAR_ORIGIN).any():
            cast = np.where(is_far, written, cast)  # The text may have more digits than its type.
        parts.append((name, cast))
        first += values
    cloud = Columns.of_fields(parts, path)
    if is_lost:
        cloud.assumed = "has packed colours that were written as nan, and are read as black"
        cloud.hint = "Export it as binary."
    return cloud


def _as_declared(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Values that the declared whole-number type cannot hold stay as they were written."""
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    return cast if dtype.kind == "f" or np.array_equal(cast, values) else values
