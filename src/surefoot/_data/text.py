"""Reading text lists as editors and spreadsheets save them."""

import codecs
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from surefoot.errors import InputError

MAX_TEXT_BYTES = 256 * 2**20
MAX_LINE_LENGTH = 65536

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
    lines = []
    for number, text in enumerate(read_text(path).split("\n"), start=1):
        line = Line(path, number, text.strip())
        if len(text) > MAX_LINE_LENGTH:
            raise line.error(f"is longer than the limit of {MAX_LINE_LENGTH} characters")
        if line.text:
            lines.append(line)
    return lines


def read_text(path: Path) -> str:
    """The text of `path` in any common encoding, with `\\n` line ends and no byte-order mark."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TEXT_BYTES + 1) if path.stat().st_size <= MAX_TEXT_BYTES else None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", source=path) from None
    if content is None:
        raise InputError(f"is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB for text", source=path)
    try:
        text = _INVISIBLE.sub("", _decode(content))
    except UnicodeDecodeError:
        raise InputError("is not text in a known encoding", source=path, hint=_SAVE_AS_TEXT) from None
    if _CONTROL.search(text):
        raise InputError("is not a text file", source=path, hint=_SAVE_AS_TEXT)
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    return unicodedata.normalize("NFC", text)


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
