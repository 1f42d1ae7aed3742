"""Class names: when two are the same, and lists of them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from surefoot._data.folders import comparable
from surefoot._data.text import read_lines
from surefoot.errors import InputError

MAX_CLASSES = 10_000
_UNFIT_FOR_FILE_NAMES = re.compile(r'[\s/\\:*?"<>|\x00-\x1f]+')
_NUMBERED = re.compile(r"([0-9]{1,5})[\s,;:]+(.+)")
_PADDING = " \t,;\"'"


def file_safe(name: str) -> str:
    return _UNFIT_FOR_FILE_NAMES.sub("-", name.strip())


@lru_cache(maxsize=MAX_CLASSES)
def class_key(name: str) -> str:
    """The same for "Storage tank", "storage_tank" and "storage-tank"."""
    return comparable(file_safe(unicodedata.normalize("NFKC", name))).replace("_", "-").rstrip(".")


def distinct_classes(names: Iterable[str], usual: Sequence[str]) -> tuple[str, ...]:
    """Each class once, as first spelt: in the `usual` order if all are among those, and otherwise sorted."""
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(names):
        spellings.setdefault(class_key(name), name)
    known = list(map(class_key, usual))
    order = known if spellings.keys() <= set(known) else sorted(spellings)
    return tuple(spellings[key] for key in order if key in spellings)


def read_class_names(path: Path) -> tuple[str, ...]:
    """One name a line, each optionally after its number."""
    names = [name for line in read_lines(path) if (name := line.text.strip(_PADDING)) and name[0] != "#"]
    numbered = {int(match[1]): match[2].strip(_PADDING) for match in map(_NUMBERED.fullmatch, names) if match}
    return checked_names(in_number_order(numbered, path) if len(numbered) == len(names) else names, path)


def in_number_order(names: dict[int, str], source: Path) -> list[str]:
    if missing := [number for number in range(len(names)) if number not in names]:
        hint = "Number the classes from 0, without gaps."
        raise InputError(f"has no class with the number {missing[0]}", source=source, hint=hint)
    return [names[number] for number in range(len(names))]


def checked_names(names: Sequence[str], source: Path) -> tuple[str, ...]:
    if not 0 < len(names) <= MAX_CLASSES:
        raise InputError(f"has {len(names):,} classes, but must have 1 to {MAX_CLASSES:,}", source=source)
    first: dict[str, int] = {}
    for number, name in enumerate(names):
        if not name.strip():
            raise InputError(f"class {number} has no name", source=source)
        if (other := first.setdefault(class_key(name), number)) != number:
            problem = f"classes {other} and {number} are both named {name!r}"
            raise InputError(problem, source=source, hint="Give each class its own name.")
    return tuple(names)
