"""Folders of files that are named by their frame's number."""

from pathlib import Path

from surefoot.data._io.folders import first_folder, walk
from surefoot.errors import InputError


def folder_at(root: Path | None, *names: str) -> Path | None:
    """`root/a/b`, in any letter case, if there is one."""
    for name in names:
        root = first_folder(root, [name.lower()]) if root else None
    return root


def numbered_files(folder: Path | None, suffixes: tuple[str, ...]) -> dict[int, Path]:
    found: dict[int, Path] = {}
    for path in walk(folder, suffixes, recursive=False) if folder else ():
        if is_number(path.stem) and found.setdefault(int(path.stem), path) is not path:
            problem = f"is the same frame as {found[int(path.stem)].name}, so it is unclear which to use"
            raise InputError(problem, source=path, hint="Remove one of them.")
    return dict(sorted(found.items()))


def is_number(name: str) -> bool:
    return name.isascii() and name.isdigit()
