"""Finding a dataset and its format, from whichever folder of it the user names."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from surefoot._files import user_path
from surefoot.data._io.folders import entries, find_file, subfolders
from surefoot.data._report import Finding, first_few, shorten
from surefoot.data._splits import SPLIT_NAMES
from surefoot.errors import InputError, _unknown_name

CLASS_LIST = "classes.txt"
_SEARCH_DEPTH = 2
_SEARCH_WIDTH = 100


class Layout(Protocol):
    """What is used here of a registered format."""

    @property
    def layout(self) -> str: ...

    @property
    def folders(self) -> frozenset[str]: ...

    def fits(self, root: Path, *, named: bool) -> bool: ...


class Located(NamedTuple):
    root: Path
    format: str
    findings: tuple[Finding, ...]


class UnknownLayoutError(InputError):
    """A folder that no layout recognises."""


def locate(path: Path | str, layouts: Mapping[str, Layout], format: str | None = None) -> Located:
    """The dataset at, just above or just below `path`. The first layout that recognises a folder has it."""
    if format is not None:
        if (format := format.lower()) not in layouts:
            raise _unknown_name("dataset format", format, layouts)
        layouts = {format: layouts[format]}
    given, finder = _existing_folder(path), _Finder(layouts, named=format is not None)
    found = finder.at_or_above(given) or finder.below(given, _SEARCH_DEPTH)
    if len(found) > 1:
        names = first_few([f"{shorten(root, given)} ({name})" for root, name in found])
        raise InputError(f"holds several datasets: {names}", source=given, hint="Give the folder of one.")
    if not found:
        content = first_few([entry.name + "/" * entry.is_dir() for entry in entries(given)]) or "nothing"
        known = [f"{name}: {layout.layout}" for name, layout in layouts.items()]
        problem = f"is not laid out as {format or 'a known dataset'}; it holds {content}"
        raise UnknownLayoutError(problem, source=given, hint="\n    ".join(["The known layouts are", *known]))
    root, format = found[0]
    note = Finding("warning", given, f"is part of the dataset in {root}, all of which is used")
    return Located(root, format, (note,) if root in given.parents else ())


def _existing_folder(path: Path | str) -> Path:
    given = user_path(path).resolve()
    try:
        if given.is_dir():
            return given
        problem = "is not a folder" if given.exists() else "does not exist"
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", source=path) from None
    raise InputError(
        problem, source=path, hint="Give the dataset's folder; unpack it first if it is an archive."
    )


class _Finder:
    def __init__(self, layouts: Mapping[str, Layout], *, named: bool) -> None:
        self._layouts, self._named = layouts, named
        self._inner_folders = set(SPLIT_NAMES).union(*(layout.folders for layout in layouts.values()))

    def at_or_above(self, given: Path) -> list[tuple[Path, str]]:
        folder = given
        for _ in range(_SEARCH_DEPTH + 1):
            if (format := self._format_of(folder)) and not self._is_one_split(folder):
                return [(folder, format)]
            if folder.name.lower() not in self._inner_folders:
                break
            folder = folder.parent
        return [(given, format)] if (format := self._format_of(given)) else []

    def below(self, parent: Path, depth: int) -> list[tuple[Path, str]]:
        try:
            children = list(subfolders(parent).values())[:_SEARCH_WIDTH]
        except InputError:
            return []
        found = []
        for child in children:
            if format := self._format_of(child):
                found.append((child, format))
            elif depth > 1:
                found += self.below(child, depth - 1)
        return found

    def _format_of(self, root: Path) -> str | None:
        names = (name for name, layout in self._layouts.items() if layout.fits(root, named=self._named))
        try:
            return next(names, None)
        except InputError:  # a folder that cannot be listed is not the one we are looking for
            return None

    def _is_one_split(self, root: Path) -> bool:
        """Whether `root` is the `train` of `train/images`, which looks like a whole dataset by itself."""
        if root.name.lower() not in SPLIT_NAMES or not self._format_of(root.parent):
            return False
        has_siblings = len(SPLIT_NAMES.keys() & subfolders(root.parent).keys()) > 1
        return has_siblings or find_file(root.parent, CLASS_LIST) is not None
