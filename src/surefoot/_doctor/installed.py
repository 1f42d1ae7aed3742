"""Finding the compiled libraries that link to torch, without importing any."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from surefoot._guard.binaries import needed_libraries

TORCH_LIBRARY = re.compile(r"lib(c10|torch)(_(cpu|cuda|hip|xpu|python)\w*)?\.so")
_LIBRARY = re.compile(r"\.so(\.\d+)*$")


def import_folders() -> list[Path]:
    """`sys.path`, then the projects installed with `pip install -e`, which need not be on it."""
    folders = [Path(entry) for entry in sys.path]
    for distribution in distributions():
        try:
            origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        except ValueError:
            continue
        if origin.get("dir_info", {}).get("editable"):
            project = Path(url2pathname(urlparse(origin["url"]).path))
            folders += [project, project / "src"]
    return folders


def torch_extensions(folders: Iterable[Path]) -> dict[str, list[Path]]:
    """By the name that imports them. As in Python, the first package of a name hides the others."""
    found: dict[str, list[Path]] = {}
    taken = {"torch"}
    for folder in dict.fromkeys(folders):
        entries = [entry for entry in _importable(folder) if _name(entry) not in taken]
        taken.update(map(_name, entries))
        for entry in entries:
            for path in _libraries_under(entry):
                if any(map(TORCH_LIBRARY.fullmatch, needed_libraries(path))):
                    found.setdefault(_name(entry), []).append(path)
    return found


def _name(entry: Path) -> str:
    return entry.name.partition(".")[0]


def _importable(folder: Path) -> Iterator[Path]:
    """A project's folder may hold datasets too, so only its regular packages are searched."""
    only_packages = folder.name in ("site-packages", "dist-packages")
    for _, subfolders, files in os.walk(folder):
        yield from (folder / name for name in sorted(files) if _LIBRARY.search(name))
        for name in sorted(filter(str.isidentifier, subfolders)):
            if only_packages or os.access(folder / name / "__init__.py", os.F_OK):
                yield folder / name
        return


def _libraries_under(entry: Path) -> list[Path]:
    if _LIBRARY.search(entry.name):
        return [entry]
    files = ((folder, name) for folder, _, names in os.walk(entry) for name in names)
    return sorted(Path(folder, name) for folder, name in files if _LIBRARY.search(name))
