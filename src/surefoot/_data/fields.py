"""Splitting a line of labels or results into its fields, however they are separated."""

import csv
import re
from collections.abc import Sequence

from surefoot._data.text import Line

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
