"""Reading text lists as editors and spreadsheets save them."""

import codecs
import csv
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from surefoot.errors import InputError

MAX_TEXT_BYTES = 256 * 2**20
MAX_WHOLE_SPLIT_BYTES = 2 * 2**30  # for a COCO or result file, which covers every image
MAX_LINE_LENGTH = 65536
MAX_BOXES = 1_000_000
LFS_POINTER = b"version https://git-lfs"

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")
_CONTROL = re.compile("[\x00-\x08\x0e-\x1f\x7f]")
_SAVE_AS_TEXT = "Save it as plain text in UTF-8."


class Line(NamedTuple):
    """A line that is not blank, without the space around it. `number` counts from 1."""

    path: Path
    number: int
    text: str

    def error(self, problem: str, hint: str | None = None) -> InputError:
        return InputError(
            f"line {self.number}: {problem}",
            source=self.path,
            value=self.text,
            position=(self.number,),
            hint=hint,
        )


def read_lines(path: Path) -> list[Line]:
    """The lines of `path` that are not blank. Split them with `str.split`, which also takes tabs."""
    return list(lines_of(read_text(path), path))


def lines_of(content: str, path: Path) -> Iterator[Line]:
    for number, text in enumerate(content.split("\n"), start=1):
        line = Line(path, number, text.strip())
        if len(text) > MAX_LINE_LENGTH:
            raise line.error(f"is longer than the limit of {MAX_LINE_LENGTH} characters")
        if line.text:
            yield line


def read_objects_text(path: Path) -> str:
    """The text of a file with one box a line. Too many are refused before any is parsed."""
    text = read_text(path)
    if text.count("\n") > MAX_BOXES:
        problem = f"has more lines than the limit of {MAX_BOXES:,} boxes for one image or scan"
        raise InputError(problem, source=path, hint="Cut it into parts.")
    return text


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """The text of `path` in any common encoding, with `\\n` line ends and no byte-order mark."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size  # 0 for a pipe
            content = file.read(size or max_bytes + 1) if size <= max_bytes else None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", source=path) from None
    if content is None or len(content) > max_bytes:
        raise InputError(f"is larger than the limit of {max_bytes >> 20:,} MiB for such a file", source=path)
    if content.startswith(LFS_POINTER):
        raise lfs_error(path)
    try:
        text = _INVISIBLE.sub("", _decode(content))
    except UnicodeDecodeError:
        raise InputError("is not text in a known encoding", source=path, hint=_SAVE_AS_TEXT) from None
    if _CONTROL.search(text):
        raise InputError("is not a text file", source=path, hint=_SAVE_AS_TEXT)
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    return unicodedata.normalize("NFC", text)


def lfs_error(path: Path) -> InputError:
    return InputError("is a Git LFS pointer", source=path, hint="Run `git lfs pull`.")


def _decode(content: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if content.startswith(mark):
            return content.decode(encoding)
    if content.count(0) > len(content) // 4:
        # UTF-16 without a mark: Latin letters have a zero high byte.
        little_endian = content[1::2].count(0) > content[::2].count(0)
        return content.decode("utf-16-le" if little_endian else "utf-16-be")
    try:
        return content.decode("utf-8")
    except UnicodeDecodeError:
        return content.decode("cp1252")


MAX_COORDINATE = 1e7

_PUNCTUATION = re.compile(r"""[,;|"']""")
_SEPARATORS = re.compile(r"[\s;|]+")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?")
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")  # but not a spreadsheet's #DIV/0!
_MAYBE_THOUSANDS = re.compile(r"-?[1-9][0-9]?,[0-9]{3}")


def split_fields(text: str, expected: int) -> list[str]:
    """Commas are decimal, unless nothing else gives about the `expected` number of fields."""
    if not _PUNCTUATION.search(text):
        return text.split()
    fields = _tidy(_SEPARATORS.split(text))
    if "," in text and len(fields) <= expected // 2:
        return _tidy(next(csv.reader([text], skipinitialspace=True)))
    return fields


def is_comment(text: str) -> bool:
    return _COMMENT.match(text) is not None


def count_of(fields: Sequence[str]) -> str:
    return f"{len(fields)} field{'s' * (len(fields) != 1)}"


def is_number(field: str) -> bool:
    return _NUMBER.fullmatch(field) is not None


def numbers(fields: Sequence[str], line: Line, hint: str) -> list[float]:
    """Raise unless every field is a finite number of a size that a coordinate could have."""
    try:
        values = list(map(float, fields))
    except ValueError:
        values = _with_decimal_commas(fields, line, hint)
    for field, value in zip(fields, values, strict=True):
        if not abs(value) <= MAX_COORDINATE:
            raise line.error(f"{field!r} is not a number within {MAX_COORDINATE:,.0f} of zero", hint)
    return values


def _with_decimal_commas(fields: Sequence[str], line: Line, hint: str) -> list[float]:
    for field in fields:
        if not is_number(field):
            raise line.error(f"{field[:40]!r} is not a number", hint)
    with_comma = [field for field in fields if "," in field]
    if len(with_comma) < len(fields) and all(map(_MAYBE_THOUSANDS.fullmatch, with_comma)):
        problem = f"the comma in {with_comma[0]!r} could mark decimals or thousands"
        raise line.error(problem, "Write decimals with a point, and thousands with no mark.")
    return [float(field.replace(",", ".")) for field in fields]


def _tidy(fields: Sequence[str]) -> list[str]:
    return [bare for field in fields if (bare := field.strip(" \t,\"'"))]
