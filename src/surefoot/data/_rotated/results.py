"""DOTA's result files, one `Task1_CLASS.txt` a class, and the label files that they are scored against."""

import re
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot._files import atomic_path
from surefoot.data._classes import class_key, file_safe
from surefoot.data._io.folders import entries, first_folder, namesake_error, subfolders
from surefoot.data._io.text import (
    MAX_WHOLE_SPLIT_BYTES,
    count_of,
    is_comment,
    is_number,
    lines_of,
    numbers,
    read_text,
    split_fields,
)
from surefoot.data._listing import FileIndex, listed_names, split_folders
from surefoot.data._report import first_few, raise_for_errors, shorten
from surefoot.data._rotated.label_files import (
    DOTA_FOLDERS,
    Annotations,
    is_later_dota,
    read_dota,
)
from surefoot.data._shapes.lines import is_dota, label_files
from surefoot.errors import InputError

_FILE_NAME = re.compile(r"task1_(.+)\.txt", re.IGNORECASE)
_FORM = "A line is 'image score x1 y1 x2 y2 x3 y3 x4 y4'."
_WHICH_FOLDER = "Give the labelTxt folder of the split that was predicted on."


class ClassResults(NamedTuple):
    """One file's detections, in parallel. `polygons` are `(N, 4, 2)`."""

    path: Path
    lines: list[int]
    images: list[str]
    scores: np.ndarray
    polygons: np.ndarray


def write_results(
    folder: Path, classes: Sequence[str], images: Mapping[str, tuple[np.ndarray, np.ndarray, np.ndarray]]
) -> None:
    """Write a file for every class, from each image's `(N, 4, 2)` polygons, scores and labels."""
    lines: list[list[str]] = [[] for _ in classes]
    for image, (polygons, scores, labels) in images.items():
        rows = zip(polygons.reshape(-1, 8).tolist(), scores.tolist(), labels.tolist(), strict=True)
        for corners, score, label in rows:
            # Scores near 1 need seven places to keep their order.
            lines[label].append(f"{image} {score:.7f} {' '.join(f'{value:.2f}' for value in corners)}\n")
    folder.mkdir(parents=True, exist_ok=True)
    for name, own in zip(classes, lines, strict=True):
        with atomic_path(folder / f"Task1_{file_safe(name)}.txt", durable=False) as scratch:
            scratch.write_text("".join(own), encoding="utf-8", errors="backslashreplace")


def read_results(folder: Path) -> dict[str, ClassResults]:
    """By class, from the files in `folder` or in its one subfolder that has any."""
    paths: dict[str, tuple[str, Path]] = {}
    for name, path in _find(folder):
        if (other := paths.setdefault(class_key(name), (name, path))[1]) != path:
            raise InputError(f"is for the same class as {other.name}", source=path, hint="Keep one of them.")
    return {name: _read(path) for name, path in paths.values()}


def _find(folder: Path) -> list[tuple[str, Path]]:
    if files := _files_in(folder):
        return files
    below = {child.name: files for child in subfolders(folder).values() if (files := _files_in(child))}
    if len(below) > 1:
        problem = f"holds several sets of results: {first_few(list(below))}"
        raise InputError(problem, source=folder, hint="Give the folder of one.")
    if not below:
        content = first_few([entry.name for entry in entries(folder)]) or "nothing"
        raise InputError(f"has no Task1_CLASS.txt file; it holds {content}", source=folder, hint=_FORM)
    return below.popitem()[1]


def _files_in(folder: Path) -> list[tuple[str, Path]]:
    matches = (_FILE_NAME.fullmatch(entry.name) for entry in entries(folder))
    return [(match[1], folder / match[0]) for match in matches if match]


def _read(path: Path) -> ClassResults:
    lines, images, values = [], [], array("d")  # A list of floats would take four times the memory.
    for line in lines_of(read_text(path, MAX_WHOLE_SPLIT_BYTES), path):
        fields = line.text.rsplit(maxsplit=9)  # which leaves an image's name as it is
        if not (len(fields) == 10 and is_number(fields[1]) and is_number(fields[-1])):
            fields = split_fields(line.text, 10)
        if not fields or (is_comment(line.text) and not (len(fields) >= 10 and is_number(fields[-1]))):
            continue
        if len(fields) < 10:
            task = ", like a Task2 result" if len(fields) == 6 else ""
            raise line.error(f"has {count_of(fields)}{task}, but needs 10", _FORM)
        values.extend(numbers(fields[-9:], line, _FORM))
        images.append(" ".join(fields[:-9]).strip('"'))
        lines.append(line.number)
    table = np.array(values, np.float64).reshape(-1, 9)
    return ClassResults(path, lines, images, table[:, 0], table[:, 1:].reshape(-1, 4, 2))


class GroundTruth:
    """The label files in `folder`, or in its `labelTxt`, numbered in the order of their names.

    Attributes:
        passed_over: The folders of other versions' labels.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = first_folder(folder, DOTA_FOLDERS) or folder
        versions = [path for name, path in subfolders(folder).items() if name in DOTA_FOLDERS]
        self.passed_over = [path for path in versions if path != self.folder]
        if len(split_folders(self.folder)) > 1:
            raise InputError("holds several splits", source=self.folder, hint=_WHICH_FOLDER)
        self._paths = list(label_files(self.folder, is_dota))
        if not self._paths:
            raise InputError("holds no label files", source=self.folder, hint=_WHICH_FOLDER)
        self._numbers = {path: number for number, path in enumerate(self._paths)}
        self._index = FileIndex(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def number_of(self, image: str) -> int | None:
        paths = self._index.find(image)
        if len(paths) > 1:
            raise namesake_error(paths[0], shorten(paths[1], self.folder), _WHICH_FOLDER)
        return self._numbers[paths[0]] if paths else None

    def read(self, images: Path | None = None) -> dict[int, Annotations]:
        """By number, the objects of every image, or of those that the file `images` lists."""
        numbers = set() if images else set(range(len(self)))
        for line in listed_names(images) if images else ():
            if (number := self.number_of(line.text)) is None:
                raise line.error(f"the image {line.text!r} has no label file in {self.folder}")
            numbers.add(number)
        paths = {number: self._paths[number] for number in sorted(numbers)}
        found = {number: read_dota(path, is_later_dota(path.absolute())) for number, path in paths.items()}
        raise_for_errors((error for one in found.values() for error in one.errors), self.folder)
        return found
