"""Changing a settings dataclass from typed words or file values. A field's type decides how each is read."""

import dataclasses
import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from decimal import Decimal
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from surefoot.errors import InputError, _unknown_name

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBER = re.compile(rf"[+-]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][+-]?[0-9]{{1,4}})?")
_COMMA_NUMBER = re.compile(r"[+-]?[0-9]+,[0-9]+(?:[eE][+-]?[0-9]+)?")
_DOTTED_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}")
_INTEGER_LIMIT = 2**64
_TRUTH = {
    **dict.fromkeys(["true", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "no", "off", "0"], False),
}
_BOUND_WORDS = {"min": "at least", "above": "above", "max": "at most"}


class _Mismatch(Exception):
    """The value is not of the type tried. Its argument, if any, is a fix specific to the value."""


def setting_name(key: str) -> str:
    """The field that a key means: `batch-size` and `--batch-size` are both `batch_size`."""
    return key.strip().lstrip("-").replace("-", "_")


def has_ambiguous_commas(numbers: str) -> bool:
    """Whether a list may hold commas inside its numbers, as `0,5, 2,0` and `1,024` do."""
    if not re.search(r"(?<![0-9.])[0-9]+,[0-9]", numbers):
        return False
    has_other_separators = re.search(r"[0-9],?[\s;x]+[+-]?[0-9]", numbers)
    return bool(has_other_separators or re.search(r"[0-9],0[0-9]", numbers))


def parse_assignments(words: Sequence[str]) -> dict[str, object]:
    """Split `key=value` words. Values stay text until `override` knows their type."""
    values: dict[str, object] = {}
    for word in _rejoin_lists(words):
        key, equals, value = word.partition("=")
        name = setting_name(key)
        if not equals or not name:
            raise InputError(
                f"{word!r} is not a setting",
                value=word,
                allowed="key=value",
                hint="Write key=value with no spaces around the =, such as lr=1e-3.",
            )
        if values.setdefault(name, value) != value:
            raise InputError(
                f"{name} is given twice, as {values[name]!r} and as {value!r}",
                argument=name,
                value=value,
                hint="Keep one of them.",
            )
    return values


def override(settings: T, values: Mapping[str, object], source: str | None = None) -> T:
    """Return a copy of `settings` with `values` converted to their fields' types and checked.

    A field's metadata may bound its numbers with "min", "max" and "above". `source` is named in errors.
    """
    fields = {field.name: field for field in dataclasses.fields(settings) if field.init}
    types = get_type_hints(type(settings))
    changes: dict[str, Any] = {}
    for key, value in values.items():
        name = setting_name(key)
        if name not in fields:
            raise _unknown_name("setting", key, fields, source)
        if name in changes:
            raise InputError(f"{name} is given twice", source=source, argument=name, hint="Keep one of them.")
        bounds = {word: fields[name].metadata[word] for word in _BOUND_WORDS if word in fields[name].metadata}
        try:
            changes[name] = _convert(value, types[name])
            _check_bounds(changes[name], bounds)
        except _Mismatch as mismatch:
            allowed = _describe(types[name], bounds)
            given = "empty or null" if value is None else reprlib.repr(value)
            raise InputError(
                f"{name} must be {allowed}, not {given}",
                source=source,
                argument=name,
                value=value,
                allowed=allowed,
                hint=str(mismatch) or f"Correct it, or leave it out to keep {getattr(settings, name)!r}.",
            ) from None
    return dataclasses.replace(settings, **changes)


def _rejoin_lists(words: Sequence[str]) -> list[str]:
    """Undo the shell's splitting of an unquoted `crop=[512, 1024]`."""
    joined: list[str] = []
    for word in words:
        if joined and "=" not in word and "=[" in joined[-1].rpartition("]")[2]:
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _convert(value: object, annotation: Any) -> object:
    fix = ""
    # Text goes last because it would match anything, and bool after numbers because it would match 0 and 1.
    last = {NoneType: 1, bool: 2, str: 3}
    for kind in sorted(_alternatives(annotation), key=lambda kind: last.get(kind, 0)):
        try:
            return _convert_to(value, kind)
        except _Mismatch as mismatch:
            fix = fix or str(mismatch)
    raise _Mismatch(fix)


def _convert_to(value: object, kind: Any) -> object:
    word = value.strip().lower() if isinstance(value, str) else None
    if kind is int:
        return _to_int(value)
    if kind is float:
        return _to_float(value)
    if get_origin(kind) is tuple:
        return _to_tuple(value, get_args(kind))
    if get_origin(kind) is Literal:
        for choice in get_args(kind):
            if word is not None and word.replace("-", "_") == choice.lower().replace("-", "_"):
                return choice
    elif kind is NoneType:
        if value is None or word in ("none", "null"):
            return None
    elif kind is bool:
        if isinstance(value, int) and value in (0, 1):
            return bool(value)
        if word in _TRUTH:
            return _TRUTH[word]
    elif kind is str:
        if isinstance(value, str):
            return value
    else:
        raise TypeError(f"a setting cannot have the type {kind!r}")
    raise _Mismatch


def _to_decimal(value: object) -> Decimal:
    if isinstance(value, str):
        if _NUMBER.fullmatch(value.strip()):
            return Decimal(value.strip())
        if _COMMA_NUMBER.fullmatch(value.strip()):
            raise _Mismatch("Write decimals with a point and thousands without a comma: 0.01, 10000.")
    elif isinstance(value, int | float) and not isinstance(value, bool) and Decimal(value).is_finite():
        return Decimal(value)
    raise _Mismatch


def _to_float(value: object) -> float:
    number = float(_to_decimal(value))
    if not math.isfinite(number):
        raise _Mismatch("That number is too large.")
    return number


def _to_int(value: object) -> int:
    if isinstance(value, str) and _DOTTED_THOUSANDS.fullmatch(value.strip()):
        raise _Mismatch("The point could mark decimals or thousands. Write the number without it.")
    number = _to_decimal(value)
    if not -_INTEGER_LIMIT < number < _INTEGER_LIMIT:
        raise _Mismatch("That number is too large.")
    if number != int(number):
        raise _Mismatch(f"Round it to {math.floor(number)} or {math.ceil(number)}.")
    return int(number)


def _to_tuple(value: object, kinds: tuple[Any, ...]) -> tuple[object, ...]:
    any_length = kinds[-1] is Ellipsis
    items: Sequence[object]
    if isinstance(value, str):
        items = _split_names(value) if str in kinds else _split_numbers(value, kinds)
    else:
        items = value if isinstance(value, list | tuple) else [value]
    if any_length:
        kinds = kinds[:1] * len(items)
    elif len(items) == 1 and len(kinds) == 2:
        items = [items[0], items[0]]
    if len(items) != len(kinds):
        raise _Mismatch(f"Give {len(kinds)} values, not {len(items)}.")
    return tuple(_convert(item, kind) for item, kind in zip(items, kinds, strict=True))


def _split_names(text: str) -> list[str]:
    names = [name for part in text.strip().strip("[]").split(",") if (name := part.strip(" \"'"))]
    if not names or text.strip().lower() in ("none", "null"):
        raise _Mismatch
    return names


def _split_numbers(text: str, kinds: tuple[Any, ...]) -> list[str]:
    text = text.strip()
    if not text:
        raise _Mismatch
    if has_ambiguous_commas(text) or (float in kinds and _COMMA_NUMBER.fullmatch(text)):
        raise _Mismatch(
            "A comma here could be inside a number or between two. "
            "Write decimals with a point, and lists in brackets: [0.5, 2]."
        )
    if text[0] + text[-1] in ("[]", "()"):
        text = text[1:-1]
    text = " ".join(text.split()).removesuffix(",")
    return re.split(r" ?[,;xX\N{MULTIPLICATION SIGN}] ?| ", text) if text else []


def _check_bounds(value: object, bounds: Mapping[str, float]) -> None:
    for number in value if isinstance(value, tuple) else (value,):
        if isinstance(number, int | float) and not (
            bounds.get("min", -math.inf) <= number <= bounds.get("max", math.inf)
            and number > bounds.get("above", -math.inf)
        ):
            raise _Mismatch


def _describe(annotation: Any, bounds: Mapping[str, float]) -> str:
    limits = " and ".join(f"{_BOUND_WORDS[word]} {limit}" for word, limit in bounds.items())
    phrases: list[str] = []
    for kind in _alternatives(annotation):
        if get_origin(kind) is Literal:
            phrases.extend(map(repr, get_args(kind)))
        elif get_origin(kind) is tuple:
            kinds = get_args(kind)
            count = "a list of" if kinds[-1] is Ellipsis else len(kinds)
            noun = "names" if str in kinds else "numbers" if float in kinds else "whole numbers"
            phrases.append(f"{count} {noun}" + (f" (each {limits})" if limits else ""))
        elif kind in (int, float):
            noun = "a whole number" if kind is int else "a finite number"
            phrases.append(noun + (f" ({limits})" if limits else ""))
        else:
            phrases.append({bool: "true or false", str: "text", NoneType: "none"}[kind])
    return " or ".join(phrases)
