"""The error about a folder that no format recognises: what it holds, and what the nearest layout lacks."""

import re
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from surefoot.data._io.folders import entries
from surefoot.data._report import first_few
from surefoot.errors import InputError

_MAX_FOLDERS = 500
_MAX_DEPTH = 7
_TRIED_PER_KIND = 100  # of the files with one suffix in one folder
_SUFFIXES_NAMED = 5
_SUFFIX = re.compile(r"\.[a-z][a-z0-9]*\b")
_NAME = re.compile(r"[^/]+(?=/|\.\w+$)")
_TEXT = frozenset({".txt", ".csv", ".json", ".jsonl", ".xml", ".geojson"})
_ARCHIVES = frozenset({".zip", ".tar", ".gz", ".tgz", ".xz", ".bz2", ".7z", ".rar"})
_NOT_DATA = re.compile(r"(^|/)(readme|licen[cs]e|notice)[^/]*$", re.IGNORECASE)


class UnknownLayoutError(InputError):
    """A folder that no format recognises."""


@dataclass(frozen=True)
class Layout:
    """What a format says of its files. `register_format` says what the fields are."""

    name: str
    task: str
    layout: str
    parts: Mapping[str, re.Pattern[str]] = field(hash=False)


class _Survey(NamedTuple):
    """The number of files with each suffix, and the paths of some of them."""

    counts: Counter[str]
    paths: list[str]
    is_whole: bool

    def __str__(self) -> str:
        examples = {_suffix(path): path for path in reversed(self.paths)}
        kinds = [
            examples[suffix] if count == 1 else f"{count:,} {suffix or 'other'} files, as {examples[suffix]}"
            for suffix, count in self.counts.most_common()
        ]
        others = len(kinds) - _SUFFIXES_NAMED
        found = "; ".join(kinds[:_SUFFIXES_NAMED]) + f"; and {others} more kinds of file" * (others > 0)
        return ("" if self.is_whole else "at least ") + found if kinds else "no files"


class _Match(NamedTuple):
    """How near a folder is to a layout, and the descriptions of the parts that it lacks."""

    format: Layout
    nearness: float
    lacking: str
    tasks: str = ""

    def __str__(self) -> str:
        name = f"{self.format.name} ({self.tasks or self.format.task})"
        if self.lacking:
            return f"{name}, for which it lacks {self.lacking}"
        return f"{name}: its files are there, but must be {self.format.layout or 'laid out otherwise'}"


def unknown_layout(folder: Path, known: Sequence[Layout], task: str | None, name: str | None) -> InputError:
    """`task` and `name` are those that the user asked for."""
    survey = _survey(folder)
    problem = f"is not laid out as {name or 'a known dataset'}; it holds {survey}"
    asked = [one for one in known if task in (None, one.task) and name in (None, one.name)]
    paths = {path.lower() for path in survey.paths if not _NOT_DATA.search(path)}
    if name:
        lacking = _nearest(asked, paths, task)[0].lacking
        hint = f"It lacks {lacking}." if lacking else asked[0].layout and f"That is {asked[0].layout}."
    elif paths and _ARCHIVES.issuperset(map(_suffix, paths)):
        hint = "Unpack its archives first."
    else:
        best = _nearest(known, paths, task)
        hint = f"The nearest layout is {'; or '.join(map(str, best))}."
        if not best[0].nearness:
            hint = "None of that is part of a known layout. Is it the right folder?"
        # A plugin's format that gives no parts cannot be compared.
        others = [f"{one.name} ({one.layout})" for one in asked if one.layout and not one.parts]
        hint += f" Also known: {first_few(others)}." * bool(others)
    return UnknownLayoutError(problem, source=folder, hint=hint or None)


def _nearest(formats: Sequence[Layout], paths: set[str], task: str | None) -> list[_Match]:
    """Of those that tie, the plainest of each task, or of `task` alone."""
    matches = [_match(format, paths) for format in formats]
    most = max(match.nearness for match in matches)
    plainest: dict[str, _Match] = {}
    for match in sorted(matches, key=lambda match: len(match.lacking)):
        if match.nearness == most:
            plainest.setdefault(match.format.task, match)
    own = [match for match in plainest.values() if match.format.task == task]
    by_name: dict[str, _Match] = {}
    for match in plainest.values():
        tasks = (one.task for one in formats if one.parts == match.format.parts)
        by_name[match.format.name] = match._replace(tasks=" or ".join(sorted(tasks)))
    return own or list(by_name.values())


def _match(format: Layout, paths: set[str]) -> _Match:
    having = {part: set(filter(pattern.search, paths)) for part, pattern in format.parts.items()}
    lacking = [part for part in having if not having[part]]
    nearness = sum(_evidence(format.parts[part], min(own)) for part, own in having.items() if own)
    # Files that no part accounts for may be the lacking ones, in the wrong place or of another tool.
    spare = Counter(map(_suffix, paths.difference(*having.values())))
    needed = set(_SUFFIX.findall(" ".join(lacking).lower()))
    misplaced = needed & spare.keys()
    if nearness or (len(needed) > 1 and misplaced == needed):
        nearness += len(misplaced) / 2 + bool(needed & _TEXT and _TEXT & spare.keys()) / 4
    if spare.keys() & _TEXT and "masks" in " ".join(lacking) and not (needed & _TEXT or misplaced):
        nearness /= 3  # Labels in text are not masks that have gone astray.
    unexplained = sum(spare[suffix] for suffix in spare.keys() - needed)
    return _Match(format, nearness * (1 - unexplained / max(len(paths), 1)), ", and ".join(lacking))


def _evidence(pattern: re.Pattern[str], path: str) -> float:
    """Any photo is little, and `labelTxt` is more: each name in `path` that the pattern needs counts."""
    renamed = (f"{path[: name.start()]}x{path[name.end() :]}" for name in _NAME.finditer(path))
    return 0.5 + sum(not pattern.search(one) for one in renamed)


def _survey(root: Path) -> _Survey:
    """Breadth first and bounded, as it may be a home folder."""
    counts: Counter[str] = Counter()
    paths, queue = [], deque([PurePosixPath()])
    for _ in range(_MAX_FOLDERS):
        if not queue:
            break
        folder, here = queue.popleft(), Counter[str]()
        with suppress(InputError):  # The rest can still be described.
            for entry in entries(root / folder):
                if not entry.is_dir():
                    here[suffix := _suffix(entry.name)] += 1
                    paths += [str(folder / entry.name)] * (here[suffix] <= _TRIED_PER_KIND)
                elif len(folder.parts) < _MAX_DEPTH:
                    queue.append(folder / entry.name)
        counts += here
    return _Survey(counts, paths, not queue)


def _suffix(path: str) -> str:
    return PurePosixPath(path).suffix.lower()
