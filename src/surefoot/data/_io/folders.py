"""Looking through folders, past what operating systems and archivers leave in them."""

import os
import unicodedata
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from surefoot.data._report import Finding, Findings
from surefoot.errors import InputError

FIRST_CLOUDS = (".bin", ".npy", ".pcd", ".ply")
LATER_CLOUDS = (".las", ".laz", ".xyz", ".pts", ".xyzrgb", ".xyzn")

_LITTER = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir"})


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """What a person would say is in `folder`, sorted by name."""
    try:
        with os.scandir(folder) as found:
            kept = [entry for entry in found if entry.name[0] != "." and entry.name.lower() not in _LITTER]
    except OSError as error:
        raise InputError(f"cannot list this folder: {error.strerror}", source=folder) from None
    return sorted(kept, key=lambda entry: entry.name)


def subfolders(folder: Path) -> dict[str, Path]:
    """The folders in `folder`, by lower-case name."""
    return {entry.name.lower(): folder / entry.name for entry in entries(folder) if entry.is_dir()}


def first_folder(parent: Path, names: Iterable[str]) -> Path | None:
    found = subfolders(parent)
    return next((found[name] for name in names if name in found), None)


def find_file(folder: Path, name: str) -> Path | None:
    """The file in `folder` with this lower-case name, in any letter case."""
    return next((folder / entry.name for entry in entries(folder) if entry.name.lower() == name), None)


def walk(
    folder: Path, suffixes: tuple[str, ...], *, recursive: bool, above: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """The files in `folder` that end in one of the lower-case `suffixes`, sorted."""
    real = folder.resolve()
    if real in above:  # a link that leads back up
        return
    listed = entries(folder)
    converted = converted_clouds(listed) if ".las" in suffixes else ()
    for entry in listed:
        if entry.is_dir():
            if recursive:
                yield from walk(folder / entry.name, suffixes, recursive=True, above=above | {real})
        elif entry.name.lower().endswith(suffixes) and entry.name not in converted:
            yield folder / entry.name


def converted_clouds(listed: list[os.DirEntry[str]]) -> dict[str, str]:
    """Clouds, each with the lower-case name of a conversion beside it, which is what release 0.1 read."""
    originals = [entry.name for entry in listed if entry.name.lower().endswith(LATER_CLOUDS)]
    names = {entry.name.lower() for entry in listed} if originals else ()
    pairs = ((name.lower().rpartition(".")[0] + end, name) for name in originals for end in FIRST_CLOUDS)
    return {name: conversion for conversion, name in pairs if conversion in names}


def folder_at(root: Path | None, *names: str) -> Path | None:
    """`root/a/b`, in any letter case, if there is one."""
    for name in names:
        root = first_folder(root, [name.lower()]) if root else None
    return root


def named_files(
    folder: Path | None,
    suffixes: tuple[str, ...],
    findings: Findings | None = None,
    *,
    nested: bool = True,
    skip: Container[str] = (),
    unless: Container[str] = (),
) -> dict[str, Path]:
    """By the path under `folder`, without its suffix. Two of one name are an error, raised if no `findings`.

    Args:
        skip: Lower-case file names to leave out, `unless` their key is in that.
    """
    found: dict[str, Path] = {}
    if folder is None:
        return found
    for path in walk(folder, suffixes, recursive=nested):
        key = comparable(name_under(folder, path))
        if (key in unless or path.name.lower() not in skip) and found.setdefault(key, path) is not path:
            error = namesake_error(path, found[key].name)
            if findings is None:
                raise error
            findings.append(Finding.of(path, error))
    return found


def name_under(folder: Path, path: Path) -> str:
    """The path of a file under `folder`, with slashes and without its suffix."""
    return "/".join([*path.parts[len(folder.parts) : -1], path.stem])


def namesake_error(path: Path, other: Path | str, hint: str = "Remove or rename one of them.") -> InputError:
    return InputError(f"has the same name as {other}, so it is unclear which to use", source=path, hint=hint)


def numbered_files(folder: Path | None, suffixes: tuple[str, ...]) -> dict[int, Path]:
    """Those that are named by their frame's number."""
    found: dict[int, Path] = {}
    for path in walk(folder, suffixes, recursive=False) if folder else ():
        if is_digits(path.stem) and found.setdefault(int(path.stem), path) is not path:
            problem = f"is the same frame as {found[int(path.stem)].name}, so it is unclear which to use"
            raise InputError(problem, source=path, hint="Remove one of them.")
    return dict(sorted(found.items()))


def is_digits(name: str) -> bool:
    return name.isascii() and name.isdigit()


def comparable(name: str) -> str:
    """`name` without the differences of case and accent encoding that copying between systems brings."""
    return unicodedata.normalize("NFC", name).casefold()


def stamp(*paths: Path) -> str:
    """A text that changes whenever one of the files does."""
    parts = []
    for path in paths:
        try:
            status = path.stat()
        except OSError:
            parts.append("missing")
        else:
            # ctime catches a replacement that kept its size and date, as `cp -p` and unzip can.
            parts.append(f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}")
    return " ".join(parts)
