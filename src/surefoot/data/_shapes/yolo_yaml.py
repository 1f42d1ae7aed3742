"""The YAML file that gives a YOLO dataset's classes, and says where its splits are."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from surefoot.data._classes import by_number
from surefoot.data._io.folders import entries, first_folder
from surefoot.data._io.images import IMAGE_SUFFIXES
from surefoot.data._io.text import read_text
from surefoot.data._io.yaml_text import TextLoader, naming_lines
from surefoot.data._listing import SPLIT_NAMES, listed_names
from surefoot.data._report import Finding, first_few
from surefoot.errors import InputError

SUFFIXES = (".yaml", ".yml")
MAX_BYTES = 2**20
_USUAL_NAMES = ("data", "dataset")
_HAS_NAMES = re.compile(r"""^[ \t]*["']?names["']?[ \t]*:""", re.MULTILINE | re.IGNORECASE)
_HAS_TRAIN = re.compile(r"""^["']?train["']?[ \t]*:[ \t]*[^\s#]""", re.MULTILINE | re.IGNORECASE)
_NAMES_FORM = "Write 'names: [plane, ship]', or under 'names:' one indented line such as '0: plane' for each."
_NOTHING: tuple[object, ...] = ("", "~", "null", [])
_FOLDERS_ABOVE = 2


class Description(NamedTuple):
    """
    Attributes:
        root: The dataset's folder.
        classes: By number. It is empty if they have no names.
        sources: Each split's folders of images, or its lists. It is empty unless they can be used.
    """

    root: Path
    classes: dict[int, str]
    sources: dict[str, list[Path]]
    findings: list[Finding]
    is_pose: bool = False


def description_files(given: Path) -> list[Path]:
    """The YAML files that name classes in a folder, or the file itself if it looks like a description."""
    if not given.is_dir():
        text = read_text(given, MAX_BYTES)
        return [given] if _HAS_NAMES.search(text) or _HAS_TRAIN.search(text) else []
    paths = [given / entry.name for entry in entries(given) if entry.name.lower().endswith(SUFFIXES)]
    usual = [path for path in paths if path.stem.lower() in _USUAL_NAMES]
    return [path for path in usual or paths if _HAS_NAMES.search(read_text(path, MAX_BYTES))]


def read_description(given: Path) -> Description:
    """Given a folder, the splits are looked for inside it. Given the file, they are where that says."""
    if not (paths := description_files(given)):
        return Description(given, {}, {}, [])
    if len(paths) > 1:
        problem = f"several files name its classes: {first_few([path.name for path in paths])}"
        raise InputError(
            problem, source=given, hint="Give the path of the one to use, in place of the folder."
        )
    (path,) = paths
    with naming_lines(path, text := read_text(path, MAX_BYTES).expandtabs(2), _NAMES_FORM):
        loaded = yaml.load(text, TextLoader)
    content = {key.lower(): value for key, value in loaded.items()} if isinstance(loaded, dict) else {}
    classes = _classes(content, path) if "names" in content or path != given else {}
    stated = {
        key: value if isinstance(value, list) else [value]
        for key in SPLIT_NAMES
        if (value := content.get(key, "")) not in _NOTHING
    }
    root, findings = _root(path, content.get("path"), stated) if path == given else (given, [])
    sources = {}
    for key, places in stated.items():
        found = [(path == given and _exactly(root, one)) or _inside(root, one) for one in places]
        if all(found):
            sources[SPLIT_NAMES[key]] = list(filter(None, found))
        elif SPLIT_NAMES[key] != "test":
            problem = f"what {key!r} names is not in the dataset's folder, so folder names decide the splits"
            sources, findings = {}, [*findings, Finding("warning", path, problem)]
            break
    places = [source for paths in sources.values() for source in paths]
    if len({source.is_file() for source in places}) > 1:
        raise InputError(
            "gives its splits as both folders and lists", source=path, hint="Use one or the other."
        )
    if any(source.is_file() and source.suffix.lower() in IMAGE_SUFFIXES for source in places):
        hint = "Give each split a folder, or a text file that lists its images."
        raise InputError("gives a split as the paths of single images", source=path, hint=hint)
    if "train" not in sources:
        sources = {}
    elif path == given:
        root = _holder(root, places)
    return Description(root, classes, sources, findings, "kpt_shape" in content)


def _classes(content: dict[str, Any], path: Path) -> dict[int, str]:
    names, count = content.get("names"), content.get("nc")
    if isinstance(names, dict) and all(re.fullmatch("[0-9]{1,5}", key) for key in names):
        numbers, names = list(map(int, names)), list(names.values())
    else:
        numbers = list(range(len(names))) if isinstance(names, list) else []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise InputError("'names' is not a list of class names", source=path, hint=_NAMES_FORM)
    counts = map(str, (len(names), max(numbers, default=-1) + 1))
    if isinstance(count, str) and count.isdecimal() and count.lstrip("0") not in counts:
        hint = "Is a name or a comma missing? That would shift every later class."
        raise InputError(f"'nc' is {count[:20]}, but 'names' has {len(names)}", source=path, hint=hint)
    return by_number(zip(numbers, names, strict=True), path)


def _root(path: Path, folder: Any, stated: dict[str, list[Any]]) -> tuple[Path, list[Finding]]:
    """The first likely folder that holds the training split. A guess comes with a warning."""
    folder = folder if isinstance(folder, str) and folder not in _NOTHING else "."
    train = next((places[0] for key, places in stated.items() if SPLIT_NAMES[key] == "train"), None)
    named = list(dict.fromkeys(filter(None, (_existing(base, folder) for base in _bases(path)))))
    named = named[:1] if _parts(folder) == [] else named
    moved = [tail for base in _bases(path) for tail in _tails(base, folder) if os.path.isdir(tail)]  # noqa: PTH112
    for find, roots in [
        (_exactly, named),
        (_inside, [*named, path.parent, *moved]),
        (_exactly, [path.parent]),
    ]:
        for root in roots:
            if find(root, train) if train else root.is_dir():
                problem = f"its 'path', {folder[:200]}, does not hold the dataset, so {root} is read"
                return root, [] if root in (*named, path.parent) else [Finding("warning", path, problem)]
    if first_folder(path.parent, ["images", *SPLIT_NAMES]) and not _parts(folder):
        return path.parent, []
    place = folder[:200] if _parts(folder) else path.parent
    problem = f"its training images, {str(train)[:200]!r}, are not in {place}"
    raise InputError(problem, source=path, hint="Set 'path' to the dataset's folder on this machine.")


def _bases(path: Path) -> Iterator[Path]:
    """Ultralytics starts from the working folder, then from its `datasets`. Both tend to be near."""
    for folder in path.parents[: _FOLDERS_ABOVE + 1]:
        yield from (folder, folder / "datasets")


def _existing(base: Path, stated: str) -> Path | None:
    path = os.path.normpath(base / os.path.expanduser(stated.replace("\\", "/").replace("\0", "")))  # noqa: PTH111
    return Path(path) if os.path.exists(path) else None  # noqa: PTH110 (takes any name)


def _exactly(root: Path, stated: Any) -> Path | None:
    """Roboflow writes `../train/images` for `train/images`."""
    if not isinstance(stated, str):
        return None
    return _existing(root, stated.removeprefix("../")) or _existing(root, stated)


def _parts(stated: str) -> list[str]:
    return [part for part in re.split(r"[/\\]+", stated) if part not in ("", ".", "..")][-16:]


def _tails(root: Path, stated: str) -> Iterator[Path]:
    parts = _parts(stated)
    return (root.joinpath(*parts[start:]) for start in range(len(parts)))


def _inside(root: Path, stated: Any) -> Path | None:
    """The longest tail of a path that exists under `root`: these files hold other machines' paths."""
    if not isinstance(stated, str):
        return None
    parts, found = _parts(stated), next(filter(os.path.exists, _tails(root, stated)), None)
    # A bare `images` left of `val/images` is not that split.
    return None if found == root / "images" and len(parts) > 1 and parts[-2].lower() in SPLIT_NAMES else found


def _holder(root: Path, sources: list[Path]) -> Path:
    """The dataset's own folder, which is `root` unless the splits lead away from that."""
    if sources[0].is_file():
        if first_folder(root, ["images", *SPLIT_NAMES]):
            return root
        lines = (line for source in sources for line in listed_names(source)[:1])
        images = (_existing(line.path.parent, line.text) or _existing(root, line.text) for line in lines)
        sources = [image.parent for image in images if image] or [root]
    common = Path(os.path.commonpath(list(map(_above_images, sources))))
    return common.parent if common != root and common.name.lower() in SPLIT_NAMES else common


def _above_images(source: Path) -> Path:
    """The folder that holds both a split's images and its labels."""
    named = (folder.parent for folder in (source, *source.parents[:2]) if folder.name.lower() == "images")
    return next(named, source)
