"""The dataset formats, and opening a dataset in any of them."""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

from surefoot._files import user_path
from surefoot._plugins import TASKS, import_all, load_plugins
from surefoot.data._dataset import Dataset
from surefoot.data._io.cache import Progress
from surefoot.data._locate import Located, UnknownLayoutError, locate
from surefoot.errors import InputError, _unknown_name


@dataclass(frozen=True)
class Format:
    """`register_format` says what the fields are."""

    name: str
    task: str
    recognise: Callable[[Path], bool]
    read: Callable[[Path], Dataset]
    layout: str
    folders: frozenset[str]
    accept: Callable[[Path], bool]
    priority: int
    refuse: Callable[[Path], None] | None

    def fits(self, root: Path, *, named: bool) -> bool:
        """`named` means that the user asked for this format."""
        return (self.accept if named else self.recognise)(root)


_FORMATS: dict[str, Format] = {}


def register_format(
    name: str,
    *,
    task: str,
    recognise: Callable[[Path], bool],
    read: Callable[[Path], Dataset],
    layout: str = "",
    folders: Iterable[str] = (),
    accept: Callable[[Path], bool] | None = None,
    priority: int = 0,
    refuse: Callable[[Path], None] | None = None,
) -> None:
    """Let `open_dataset` and the commands read one more kind of folder.

    Args:
        name: What `--format` calls it.
        task: "segmentation", "rotated", "lidar" or "points".
        recognise: Whether a folder is laid out so. It is asked of many folders, so it should read little.
        read: Lists a folder's samples. Give them paths or functions, and they are read only when needed.
        layout: What the folder holds, for the error about a folder that nothing recognises.
        folders: Names of folders inside it. Given one of those, Surefoot looks upwards for the whole.
        accept: A looser `recognise`, for when the user names this format.
        priority: Higher ones are tried first. Surefoot's own are below 0.
        refuse: Is given a folder that nothing recognises, and may raise an `InputError` that says why.

    Example:
        >>> def read(root):
        ...     files = sorted(root.glob("*.npz"))
        ...     pairs = [(arrays["image"], arrays["mask"]) for arrays in map(np.load, files)]
        ...     return Dataset({"train": pairs}, ["sky", "road"])
        >>> register_format(
        ...     "npz", task="segmentation", recognise=lambda root: any(root.glob("*.npz")), read=read
        ... )
        >>> np.savez("a.npz", image=np.zeros((4, 4, 3), np.uint8), mask=np.eye(4, dtype=np.uint8))
        >>> open_dataset(".").format
        'npz'
    """
    if task not in TASKS:
        raise _unknown_name("task", str(task), TASKS, "register_format")
    for argument, function in (("recognise", recognise), ("read", read)):
        if not callable(function):
            problem = f"`{argument}` is {function!r}, but must be a function of a folder's path"
            raise InputError(problem, source="register_format", argument=argument)
    names = frozenset(folder.lower() for folder in folders)
    _FORMATS[name.lower()] = Format(
        name.lower(), task, recognise, read, layout, names, accept or recognise, priority, refuse
    )


def formats(task: str | None = None) -> dict[str, Format]:
    """In the order that they are tried."""
    earlier = dict(_FORMATS)  # which outrank built-in ones of the same name
    import_all("surefoot.data._formats")
    _FORMATS.update(earlier)
    load_plugins()
    ordered = sorted(_FORMATS.values(), key=lambda format: (-format.priority, format.name))
    return {format.name: format for format in ordered if task in (None, format.task)}


def open_dataset(path: str | PathLike[str], format: str | None = None) -> Dataset:
    """Open and check the dataset at, just above or just below `path`.

    Its errors are raised, and its warnings are in `report.warnings`. A sample's files are read when its
    `image`, `mask` or `points` is.

    Args:
        format: Its name, if it should not be recognised from the folder.

    Example:
        >>> for folder, pixels in [("images", "9 200"), ("masks", "0 1")]:
        ...     Path(folder).mkdir()
        ...     _ = Path(folder, "a.pgm").write_text(f"P2 2 1 255 {pixels}")
        >>> dataset = open_dataset(".")
        >>> sample = dataset.split("train")[0]
        >>> dataset.task, sample.image.shape, sample.mask.tolist()
        ('segmentation', (1, 2, 3), [[0, 1]])
    """
    dataset = checked(read_dataset(path, None, format))
    assert dataset.report
    dataset.report.raise_for_errors()
    return dataset


def find_dataset(path: str | PathLike[str], task: str | None, format: str | None) -> Located:
    """Its root and its format, which is among those of `task` if that is given."""
    known = formats(task)
    try:
        return locate(Path(path), known, format)
    except UnknownLayoutError:
        for one in known.values():
            if one.refuse:
                one.refuse(user_path(path).resolve())
        raise


def read_dataset(path: str | PathLike[str], task: str | None, format: str | None) -> Dataset:
    """Its samples, listed but not checked."""
    root, name, notes = find_dataset(path, task, format)
    dataset = read_format(formats(task)[name], root)
    dataset._findings = (*notes, *dataset._findings)
    return dataset


def read_format(format: Format, root: Path) -> Dataset:
    dataset = format.read(root)
    if not isinstance(dataset, Dataset):
        problem = f"its `read` returned {type(dataset).__name__}, not a surefoot.data.Dataset"
        raise InputError(
            problem, source=f"the format {format.name!r}", hint="Return Dataset(splits, classes)."
        )
    dataset = copy(dataset)  # `read` may give the same one again.
    dataset.task, dataset.format, dataset.root = format.task, format.name, dataset.root or root
    return dataset


def checked(dataset: Dataset, progress: Progress | None = None, **options: Any) -> Dataset:
    """As its task's own kind of dataset, with a `report`, which may hold errors."""
    return import_module(f"surefoot.data._{dataset.task}").check(dataset, progress, **options)
