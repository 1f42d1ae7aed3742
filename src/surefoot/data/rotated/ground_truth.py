"""A folder of DOTA label files by itself, to score results against."""

from pathlib import Path

from surefoot.data._io.folders import first_folder
from surefoot.data._report import raise_for_errors, shorten
from surefoot.data._splits import FileIndex, listed_names, split_folders
from surefoot.data.rotated.annotations import Annotations
from surefoot.data.rotated.label_files import is_dota, read_dota
from surefoot.data.rotated.layouts.dota import OWN_FOLDERS
from surefoot.data.rotated.layouts.label_folders import label_files
from surefoot.errors import InputError

_WHICH_FOLDER = "Give the labelTxt folder of the split that was predicted on."


class GroundTruth:
    """The label files in `folder`, or in its `labelTxt`, numbered in the order of their names."""

    def __init__(self, folder: Path) -> None:
        self.folder = first_folder(folder, OWN_FOLDERS) or folder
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
            problem = f"has the same name as {shorten(paths[1], self.folder)}, so it is unclear which to use"
            raise InputError(problem, source=paths[0], hint=_WHICH_FOLDER)
        return self._numbers[paths[0]] if paths else None

    def read(self, images: Path | None = None) -> dict[int, Annotations]:
        """By number, the objects of every image, or of those that the file `images` lists."""
        numbers = set() if images else set(range(len(self)))
        for line in listed_names(images) if images else ():
            if (number := self.number_of(line.text)) is None:
                raise line.error(f"the image {line.text!r} has no label file in {self.folder}")
            numbers.add(number)
        found = {number: read_dota(self._paths[number]) for number in sorted(numbers)}
        raise_for_errors((error for one in found.values() for error in one.errors), self.folder)
        return found
