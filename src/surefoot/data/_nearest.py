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
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".xz", ".bz2", ".7z", ".rar")
_NOT_DATA = re.compile(r"(^|/)(readme|licen[cs]e|notice)[^/]*$", re.IGNORECASE)


class UnknownLayoutError(InputError):
    """A folder that no format recognises."""


@dataclass(frozen=True)
class Layout:
    """What a format says of its files. `register_format` says what the fields are."""

    name: str
    task: str
    layout: str
    priority: int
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
    """Which of a format's parts a folder has. A lacking one is `misplaced` if files of its type are there."""

    format: Layout
    found: list[str]
    lacking: list[str]
    misplaced: int

    @property
    def nearness(self) -> float:
        return len(self.found) + self.misplaced / 2

    def __str__(self) -> str:
        name = f"{self.format.name} (for the {self.format.task} task)"
        if not self.lacking:
            return f"{name}. It has the files, but they must be laid out as {self.format.layout}."
        return f"{name}, for which it lacks {'; and '.join(self.lacking)}."


def unknown_layout(folder: Path, known: Sequence[Layout], task: str | None, name: str | None) -> InputError:
    """`task` and `name` are those that the user asked for."""
    survey = _survey(folder)
    problem = f"is not laid out as {name or 'a known dataset'}; it holds {survey}"
    asked = [one for one in known if task in (None, one.task) and name in (None, one.name)]
    if name:
        hint = f"That layout is {asked[0].layout}." * bool(asked[0].layout)
        if lacking := _nearest([_match(one, survey) for one in asked], task)[0].lacking:
            hint = f"It lacks {'; and '.join(lacking)}."
    elif not survey.counts.keys().isdisjoint(_ARCHIVES) and all(
        one.lower().endswith(_ARCHIVES) or _NOT_DATA.search(one) for one in survey.paths
    ):
        hint = "Unpack the archives first."
    else:
        hint = _advice([_match(one, survey) for one in known], task)
        # A plugin's format that gives no parts cannot be compared.
        others = [f"{one.name} ({one.layout})" for one in asked if one.layout and not one.parts]
        hint += f" Also known: {first_few(others)}." * bool(others)
    return UnknownLayoutError(problem, source=folder, hint=hint or None)


def _advice(matches: Sequence[_Match], task: str | None) -> str:
    best = _nearest(matches, task)
    if not best[0].nearness:
        return "No images or point clouds are in the places that a known layout has. Is it the right folder?"
    if len({match.format.task for match in best}) > 1 and all(match.lacking for match in best):
        return (
            f"No labels of a known kind are beside them. With --task or --format, `surefoot check` says what "
            f"a layout lacks: {first_few(list(dict.fromkeys(match.format.name for match in best)))}."
        )
    return f"The nearest layout is {best[0]}"


def _nearest(matches: Sequence[_Match], task: str | None) -> list[_Match]:
    """Those that tie, but only the task's if it has any. First comes the one that lacks least."""
    most = max(match.nearness for match in matches)
    best = [match for match in matches if match.nearness == most]
    best = [match for match in best if match.format.task == task] or best
    # The layouts that are tried last are the plainest.
    return sorted(best, key=lambda match: (len(match.lacking), match.format.priority))


def _match(format: Layout, survey: _Survey) -> _Match:
    paths = {path.lower() for path in survey.paths}
    having = {part: set(filter(pattern.search, paths)) for part, pattern in format.parts.items()}
    spare = {_suffix(path) for path in paths.difference(*having.values()) if not _NOT_DATA.search(path)}
    found, lacking = [part for part in having if having[part]], [part for part in having if not having[part]]
    misplaced = sum(not spare.isdisjoint(_SUFFIX.findall(part.lower())) for part in lacking)
    return _Match(format, found, lacking, misplaced)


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
