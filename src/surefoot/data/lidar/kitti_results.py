"""A folder of KITTI result files, paired by name with a folder of labels."""

from collections.abc import Callable
from pathlib import Path

from surefoot._files import user_path
from surefoot.data._io.folders import comparable, first_folder, walk
from surefoot.data._report import first_few
from surefoot.data._splits import FileIndex, listed_names
from surefoot.errors import InputError

_LABEL_FOLDERS = ("label_2", "training", "object")
_RESULT_FOLDERS = ("data", *_LABEL_FOLDERS)
_DEEPEST = 3


def pair_files(
    labels: Path, results: Path, frames: Path | None, warn: Callable[[str], None]
) -> list[tuple[Path, Path | None]]:
    """The label and result file of each frame that has a result, or of each that the file `frames` lists."""
    labels, results = _descend(labels, _LABEL_FOLDERS), _descend(results, _RESULT_FOLDERS)
    true, found = _by_name(labels, "label"), _by_name(results, "result")
    if frames:
        names = _listed(frames, true, labels)
        if missing := [true[name].stem for name in names if name not in found]:
            warn(f"frames with no result file count as having no detections: {first_few(missing, 3)}")
        return [(true[name], found.get(name)) for name in names]
    if strays := [path for name, path in found.items() if name not in true]:
        hint = "Are the labels and the results of the same split? --frames scores only those in a list."
        raise InputError(f"has no label file in {labels}", source=strays[0], hint=hint)
    if len(found) < len(true):
        warn(
            f"only {len(found):,} of the {len(true):,} labelled frames have a result file, and only those "
            "are scored. If frames with no detections have no file, list every frame with --frames."
        )
    return [(true[name], path) for name, path in found.items()]


def _descend(folder: Path, names: tuple[str, ...]) -> Path:
    """Into the usual subfolders, unless the files of numbered frames are here already."""
    folder = user_path(folder)
    for _ in range(_DEEPEST):
        inner = first_folder(folder, names)
        if inner is None or any(path.stem.isdecimal() for path in walk(folder, (".txt",), recursive=False)):
            break
        folder = inner
    return folder


def _by_name(folder: Path, kind: str) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in walk(folder, (".txt",), recursive=False):
        if path.stem.startswith("stats_"):  # The official evaluator's output.
            continue
        if (other := files.setdefault(comparable(path.stem), path)) is not path:
            raise InputError(f"is for the same frame as {other.name}", source=path, hint="Keep one of them.")
    if not files:
        hint = "Give the folder that has a file such as 000123.txt for each frame."
        raise InputError(f"holds no {kind} files", source=folder, hint=hint)
    return files


def _listed(frames: Path, true: dict[str, Path], labels: Path) -> list[str]:
    index, names = FileIndex(true.values()), set()
    for line in listed_names(user_path(frames)):
        if not (matches := index.find(line.text)):
            raise line.error(f"the frame {line.text!r} has no label file in {labels}")
        names.add(comparable(matches[0].stem))
    if not names:
        raise InputError("lists no frames", source=frames, hint="Write one name a line, such as 000123.")
    return sorted(names)
