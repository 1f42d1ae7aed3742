"""Opening a dataset from whichever folder of it the user names."""

from dataclasses import replace
from pathlib import Path

from surefoot._data.findings import Finding, first_few, shorten
from surefoot._data.folders import entries, find_file, subfolders
from surefoot._data.segmentation.dataset import SPLIT_NAMES, SegmentationDataset
from surefoot._data.segmentation.layouts import ade20k, camvid, cityscapes, folder
from surefoot._data.segmentation.scan import Progress
from surefoot.errors import InputError, _unknown_name

# In the order that they are tried: a plain folder would also claim ADE20K.
_LAYOUTS = {"ade20k": ade20k, "cityscapes": cityscapes, "camvid": camvid, "folder": folder}
FORMATS = tuple(_LAYOUTS)

_INNER_FOLDERS = folder.FOLDER_NAMES | cityscapes.FOLDER_NAMES
_SEARCH_DEPTH = 2
_SEARCH_WIDTH = 100


def open_dataset(
    path: Path | str, format: str | None = None, *, use_cache: bool = True, progress: Progress | None = None
) -> SegmentationDataset:
    """Open the dataset at, just above or just below `path`.

    `use_cache` and `progress` apply to a plain folder whose classes have to be read from its masks.
    """
    if format is not None and (format := format.lower()) not in _LAYOUTS:
        raise _unknown_name("dataset format", format, FORMATS)
    given = Path(path).expanduser().resolve()
    try:
        if not given.is_dir():
            hint = "Give the dataset's folder; unpack it first if it is an archive."
            raise InputError(
                "is not a folder" if given.exists() else "does not exist", source=path, hint=hint
            )
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", source=path) from None
    root, format = _locate(given, format)
    if format == "folder":
        dataset = folder.read(root, use_cache=use_cache, progress=progress)
    else:
        dataset = _LAYOUTS[format].read(root)
    if root in given.parents:
        note = Finding("warning", given, f"is part of the dataset in {root}, all of which is used")
        dataset = replace(dataset, findings=(note, *dataset.findings))
    return dataset


def _locate(given: Path, wanted: str | None) -> tuple[Path, str]:
    here = _format_of(given, wanted)
    if here and not _is_one_split(given):
        return given, here
    inner = given
    for _ in range(_SEARCH_DEPTH):
        if inner.name.lower() not in _INNER_FOLDERS:
            break
        inner = inner.parent
        if (above := _format_of(inner, wanted)) and not _is_one_split(inner):
            return inner, above
    if here:
        return given, here
    below = _search(given, wanted, _SEARCH_DEPTH)
    if len(below) == 1:
        return below[0]
    if below:
        names = first_few([f"{shorten(root, given)} ({format})" for root, format in below])
        raise InputError(f"holds several datasets: {names}", source=given, hint="Give the folder of one.")
    ade20k.refuse_full_release(given)
    found = first_few([entry.name + "/" * entry.is_dir() for entry in entries(given)]) or "nothing"
    layouts = [f"{name}: {layout.LAYOUT}" for name, layout in _LAYOUTS.items() if wanted in (None, name)]
    problem = f"is not laid out as {wanted or 'a known dataset'}; it holds {found}"
    raise InputError(problem, source=given, hint="\n    ".join(["The known layouts are", *layouts]))


def _format_of(root: Path, wanted: str | None) -> str | None:
    try:
        if wanted:
            return wanted if _LAYOUTS[wanted].recognise(root, named=True) else None
        return next((name for name, layout in _LAYOUTS.items() if layout.recognise(root, named=False)), None)
    except InputError:  # a folder that cannot be listed is not the one we are looking for
        return None


def _is_one_split(root: Path) -> bool:
    """Whether `root` is the `train` of `train/images`, which looks like a whole dataset by itself."""
    if root.name.lower() not in SPLIT_NAMES or not _format_of(root.parent, "folder"):
        return False
    has_siblings = len(SPLIT_NAMES.keys() & subfolders(root.parent).keys()) > 1
    return has_siblings or find_file(root.parent, folder.CLASS_LIST) is not None


def _search(parent: Path, wanted: str | None, depth: int) -> list[tuple[Path, str]]:
    try:
        children = list(subfolders(parent).values())[:_SEARCH_WIDTH]
    except InputError:
        return []
    found = []
    for child in children:
        if format := _format_of(child, wanted):
            found.append((child, format))
        elif depth > 1:
            found += _search(child, wanted, depth - 1)
    return found
