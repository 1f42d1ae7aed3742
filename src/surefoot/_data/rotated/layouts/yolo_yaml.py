"""The YAML file that names a YOLO dataset's classes and splits."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from surefoot._data.classes import checked_names, in_number_order
from surefoot._data.findings import Finding, first_few
from surefoot._data.folders import entries
from surefoot._data.splits import SPLIT_NAMES
from surefoot._data.text import read_text
from surefoot.errors import InputError

_MAX_CHARACTERS = 2**20
_MAX_NESTING = 20
_USUAL_NAMES = ("data", "dataset")
_HAS_NAMES = re.compile(r"""^[ \t]*["']?names["']?[ \t]*:""", re.MULTILINE)
_NAMES_FORM = "Write 'names: [plane, ship]', or under 'names:' one indented line such as '0: plane' for each."


class Description(NamedTuple):
    """`sources` has each split's folders of images, or its lists. It is empty unless they can be used."""

    classes: tuple[str, ...] | None
    sources: dict[str, list[Path]]
    findings: list[Finding]


def read_description(root: Path) -> Description:
    paths = [root / entry.name for entry in entries(root) if entry.name.lower().endswith((".yaml", ".yml"))]
    usual = [path for path in paths if path.stem.lower() in _USUAL_NAMES]
    texts = {path: text for path in usual or paths if _HAS_NAMES.search(text := read_text(path))}
    if not texts:
        return Description(None, {}, [])
    if len(texts) > 1:
        problem = f"several files name its classes: {first_few([path.name for path in texts])}"
        raise InputError(problem, source=root, hint="Name the one to use data.yaml, and no other.")
    ((path, text),) = texts.items()
    content = _parse(path, text)
    return Description(_classes(content.get("names"), path), *_sources(content, path))


def _parse(path: Path, text: str) -> dict[str, Any]:
    """Every value stays text, so a class named `no` or `010` keeps its name."""
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"is longer than the limit of {_MAX_CHARACTERS:,} characters", source=path)
    text, depth = text.expandtabs(2), 0
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_NESTING:
                raise InputError(f"is nested deeper than the limit of {_MAX_NESTING}", source=path)
        content = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = f"line {mark.line + 1}: " if mark else ""
        problem += f"is not valid YAML ({getattr(error, 'problem', None) or 'a character is not allowed'})"
        raise InputError(problem, source=path, hint=_NAMES_FORM) from None
    return content if isinstance(content, dict) else {}


def _classes(names: Any, path: Path) -> tuple[str, ...]:
    if isinstance(names, dict) and all(re.fullmatch("[0-9]{1,5}", key) for key in names):
        names = in_number_order({int(key): name for key, name in names.items()}, path)
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise InputError("'names' is not a list of class names", source=path, hint=_NAMES_FORM)
    return checked_names(names, path)


def _sources(content: dict[str, Any], path: Path) -> tuple[dict[str, list[Path]], list[Finding]]:
    sources = {}
    for key, split in SPLIT_NAMES.items():
        if (stated := content.get(key, "")) in ("", "~", "null", []):
            continue
        found = [_inside(path.parent, one) for one in (stated if isinstance(stated, list) else [stated])]
        if all(found):
            sources[split] = list(filter(None, found))
        elif split != "test":
            problem = f"what {key!r} names is not in the dataset's folder, so folder names decide the splits"
            return {}, [Finding("warning", path, problem)]
    if len({source.is_file() for paths in sources.values() for source in paths}) > 1:
        raise InputError(
            "gives its splits as both folders and lists", source=path, hint="Use one or the other."
        )
    return sources if "train" in sources else {}, []


def _inside(root: Path, stated: Any) -> Path | None:
    """The longest tail of a path that exists under `root`: these files hold other machines' paths."""
    if not isinstance(stated, str):
        return None
    parts = [part for part in re.split(r"[/\\]+", stated) if part not in ("", ".", "..")][-16:]
    tails = (root.joinpath(*parts[start:]) for start in range(len(parts)))
    found = next((tail for tail in tails if os.path.exists(tail)), None)  # noqa: PTH110 (takes any name)
    # A bare `images` left of `val/images` is not that split.
    return None if found == root / "images" and len(parts) > 1 and parts[-2].lower() in SPLIT_NAMES else found
