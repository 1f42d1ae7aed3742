"""The Point Cloud Library's files: ascii, binary and binary_compressed."""

import struct
from pathlib import Path

import numpy as np

from surefoot.data._io.clouds.records import (
    CUT_SHORT,
    MAX_POINTS,
    MAX_VALUES_A_POINT,
    Column,
    Properties,
    binary_records,
    named,
    split_header,
    text_records,
    whole_number,
)
from surefoot.data._io.text import Line
from surefoot.errors import InputError

_TYPES = frozenset({"f4", "f8", *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8))})
_SIZES = struct.Struct("<II")  # compressed, then not

_Header = dict[str, Line]


def read_pcd(content: bytes, path: Path) -> Properties:
    lines, body = split_header(content, "DATA", path)
    header = {line.text.split()[0].upper(): line for line in lines}
    if missing := [key for key in ("FIELDS", "SIZE", "TYPE") if key not in header]:
        raise InputError(f"has no {missing[0]} line in its header", source=path)
    columns, count = _columns(header), _point_count(header)
    match _words(lines[-1]):
        case ["ascii"]:
            return text_records(body, columns, count, lines[-1])
        case ["binary"]:
            return binary_records(body, columns, count, path)
        case ["binary_compressed"]:
            return _compressed(body, columns, count, path)
    raise lines[-1].error("DATA is not ascii, binary or binary_compressed")


def _words(line: Line) -> list[str]:
    return line.text.lower().split()[1:]


def _columns(header: _Header) -> list[Column]:
    names = _words(header["FIELDS"])
    for key in ("SIZE", "TYPE", "COUNT"):
        if key in header and len(_words(header[key])) != len(names):
            raise header[key].error(f"{key} has {len(_words(header[key]))} values for {len(names)} fields")
    types = [kind + size for kind, size in zip(_words(header["TYPE"]), _words(header["SIZE"]), strict=True)]
    if unknown := [(name, kind) for name, kind in zip(names, types, strict=True) if kind not in _TYPES]:
        raise header["TYPE"].error(f"{unknown[0][0]!r} has the unknown type and size {unknown[0][1].upper()}")
    counts = [1] * len(names)
    if line := header.get("COUNT"):
        counts = [whole_number(word, line, MAX_VALUES_A_POINT) for word in _words(line)]
    if not 0 < sum(counts) <= MAX_VALUES_A_POINT:
        raise header["FIELDS"].error(f"a point has {sum(counts):,} values, not 1 to {MAX_VALUES_A_POINT:,}")
    fields = zip(names, types, counts, strict=True)
    return [Column(name, np.dtype(f"<{kind}"), count) for name, kind, count in fields if count]


def _point_count(header: _Header) -> int:
    stated = {
        key: whole_number(" ".join(_words(header[key])), header[key], MAX_POINTS)
        for key in ("POINTS", "WIDTH", "HEIGHT")
        if key in header
    }
    count = stated.get("POINTS", stated.get("WIDTH", -1) * stated.get("HEIGHT", 1))
    if not 0 <= count <= MAX_POINTS:
        raise header["DATA"].error(f"the header does not give POINTS, from 0 to {MAX_POINTS:,}")
    return count


def _compressed(body: memoryview, columns: list[Column], count: int, path: Path) -> Properties:
    """All the values of one field come before those of the next."""
    from surefoot.data._io.clouds.lzf import decompress  # loads Numba

    if not count:
        return binary_records(body, columns, 0, path)
    packed, size = _SIZES.unpack_from(body) if len(body) >= _SIZES.size else (0, 0)
    if size != count * sum(column.size for column in columns):
        columns = [column for column in columns if column.name != "_"]  # some writers leave padding out
    content = None
    if size and size == count * sum(column.size for column in columns):
        content = decompress(np.frombuffer(body[_SIZES.size :][:packed], np.uint8), size)
    if content is None:
        raise InputError(
            f"does not unpack to the {count:,} points of its header", source=path, hint=CUT_SHORT
        )
    parts = np.split(content, np.cumsum([count * column.size for column in columns])[:-1])
    arrays = [part.view(one.dtype).reshape(count, -1) for part, one in zip(parts, columns, strict=True)]
    return named(columns, arrays)
