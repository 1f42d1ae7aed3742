"""The images that `predict` was given, and what their results are called."""

from collections.abc import Sequence
from pathlib import Path

from surefoot.data._io.images import list_images
from surefoot.errors import InputError


def find_images(inputs: Sequence[Path], *, skip: Sequence[Path]) -> dict[str, Path]:
    """Files and folders' contents, by name without extension. Those in a folder keep their subfolders.

    Args:
        skip: Folders of results, which are not searched, so that a second call does not read the first's.
    """
    skipped = [folder.resolve() for folder in skip]
    named: dict[str, Path] = {}
    for given in inputs:
        if not given.exists():
            raise InputError("does not exist", source=given, hint="Give image files or folders of them.")
        found = list_images(given, recursive=True) if given.is_dir() else [given]
        found = [path for path in found if not any(map(path.resolve().is_relative_to, skipped))]
        if not found:
            hint = "Give image files or folders of them, outside the folders that the results go to."
            raise InputError("holds no image to predict", source=given, hint=hint)
        for path in found:
            name = path.relative_to(given if given.is_dir() else given.parent).with_suffix("").as_posix()
            if not named.setdefault(name, path).samefile(path):
                hint = "Rename one, give a folder that holds them in different subfolders, or use two --out."
                raise InputError(f"its result would replace that of {named[name]}", source=path, hint=hint)
    return named
