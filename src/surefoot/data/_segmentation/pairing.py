"""Matching images with their masks, and with splits by their folders and by lists such as `train.txt`."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

from surefoot.data._io.folders import comparable, name_under, named_files
from surefoot.data._io.images import IMAGE_SUFFIXES
from surefoot.data._io.text import PADDING, Line, read_lines
from surefoot.data._listing import (
    BACKGROUND_OPT_IN,
    CHOOSE_SPLITS,
    SPLIT_NAMES,
    Listing,
    find_lists,
    missing_masks_are_background,
)
from surefoot.data._report import Findings, counted
from surefoot.data._segmentation.dataset import Pair
from surefoot.data._segmentation.label_map import LabelMap
from surefoot.errors import InputError

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "img_dir")
IMAGE_PATTERN = rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})$"
_MASK_ENDINGS = ("_mask", "-mask", "_label", "_labels", "_seg", "_segmentation", "_gt", "_l")
_NO_MASK = "has no mask"
_SAME_NAME = "Images and masks are matched by file name."
# A path ends at its extension, not at a space: folders have spaces in their names.
_PATH_END = re.compile(rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?:[\s,;\"']+|$)")
_FORM = "Each line names one image, optionally followed by its mask."


class MaskFiles(Listing):
    """Its samples are pairs of files.

    Attributes:
        labels: The label map. If the masks decide that, a function that is given a way to scan them all,
            and that gives the map and its warnings.
    """

    def __init__(self, root: Path, labels: LabelMap | Callable[..., Any], **defaults: Any) -> None:
        super().__init__(root, **defaults)
        self.labels = labels

    def add(self, split: str, images: Path, masks: Path | None, endings: tuple[str, str] = ("", "")) -> None:
        """Pair the files under two folders. With `endings`, only names that end so are images and masks."""
        image_files, mask_files = map(self.by_name, (images, masks), endings)
        mask_files = mask_files or self.by_name(masks, endings[1], (".npy",))
        self.require_masks(self.add_files(split, images, image_files, mask_files, endings[0]), masks)

    def add_files(
        self,
        split: str,
        images: Path,
        image_files: Mapping[str, Path],
        mask_files: dict[str, Path],
        image_ending: str = "",
    ) -> list[Path]:
        """Pair the files that `by_name` has found. Gives the images that lack a mask, if others have one."""
        if not mask_files:
            if image_files and split != "test":  # test labels are often withheld
                problem = f"has {counted(len(image_files), 'image')} and no mask"
                self.findings.warn(images, f"{problem}, so the {split} split is left out")
            return []
        samples, bare, is_background = [], [], missing_masks_are_background.get()
        for key, image in image_files.items():
            candidates = [key + ending for ending in (image.suffix.lower(), *_MASK_ENDINGS)]
            candidates = [key, *(candidate for candidate in candidates if candidate not in image_files)]
            match = next((candidate for candidate in candidates if candidate in mask_files), None)
            if match or is_background:
                name, mask = name_under(images, image), mask_files.pop(match) if match else image
                samples.append(
                    Pair(name[: len(name) - len(image_ending)], image, mask, is_background=not match)
                )
            else:
                bare.append(image)
        may_be_misnamed = any(sample.is_background for sample in samples)
        for mask in mask_files.values():
            if may_be_misnamed:
                problem = "has no image, and may be the mask of one that would be read as all background"
                self.findings.error(mask, problem, f"Rename it, or move it away. {_SAME_NAME}")
            else:
                self.findings.warn(mask, "has no image, so it is left out", _SAME_NAME)
        if samples:
            self.splits[split] = tuple(samples)
        return bare

    def require_masks(self, bare: Iterable[Path], place: object) -> None:
        hint = (
            f"Add its mask to {place}, or move the image away. {_SAME_NAME} "
            f"If images without a mask show only background, set {BACKGROUND_OPT_IN}."
        )
        for image in bare:
            self.findings.error(image, _NO_MASK, hint)

    def apply_lists(self, lists: Mapping[str, Sequence[Path]]) -> None:
        """Give each listed split the samples that its list names. Other splits keep what no list takes."""
        index: dict[tuple[str, ...], list[Pair]] = {}
        for sample in chain.from_iterable(self.splits.values()):
            parts = _parts(name_under(self.root, sample.image))
            for start in range(len(parts)):
                index.setdefault(parts[start:], []).append(sample)
        # The lists decide what is needed, so a stray image without a mask is no longer an error.
        self.findings[:] = [
            replace(finding, severity="warning") if finding.problem == _NO_MASK else finding
            for finding in self.findings
        ]
        taken: dict[Pair, Path] = {}
        listed = {split: self._listed(split, path, index, taken) for split, (path,) in lists.items()}
        found, self.splits = self.splits, {}
        for split in dict.fromkeys(SPLIT_NAMES.values()):
            rest = tuple(sample for sample in found.get(split, ()) if sample not in taken)
            if split in listed:
                names = [sample.image.name for sample in rest]
                self.findings.warn_of(names, lists[split][0], "images in no list are left out:")
            if samples := listed.get(split, rest):
                self.splits[split] = samples

    def settle_splits(self, layout: str, *, is_flat: bool) -> Self:
        """Lists outrank folders. With neither, some images are held out."""
        if lists := find_lists(self.root):
            self.apply_lists(lists)
        self.require_samples(layout)
        if is_flat and not lists:
            self.splits = self.hold_out(self.splits["train"], "image", CHOOSE_SPLITS)
        return self

    def require_samples(self, layout: str) -> Self:
        if not self.splits:
            examples = {finding.problem: Path(finding.file).name for finding in reversed(self.findings)}
            details = "".join(f"; {name}: {problem}" for problem, name in list(examples.items())[-3:])
            hint = f"Expected {layout}. {_SAME_NAME}"
            raise InputError(f"holds no image with a mask{details}", source=self.root, hint=hint)
        return self

    def by_name(
        self,
        folder: Path | None,
        ending: str = "",
        suffixes: Sequence[str] = IMAGE_SUFFIXES,
        *,
        nested: bool = True,
    ) -> dict[str, Path]:
        files = named_files(
            folder, tuple(ending + suffix for suffix in suffixes), self.findings, nested=nested
        )
        return {key.removesuffix(ending): path for key, path in files.items()}

    def _listed(self, split: str, path: Path, index: dict, taken: dict[Pair, Path]) -> tuple[Pair, ...]:
        found, problems, own = dict[Pair, None](), Findings(), frozenset(self.splits.get(split, ()))
        for line in read_lines(path):
            if line.text.startswith("#") or not line.text.strip(PADDING):
                continue
            place, result = f"line {line.number}", _resolve(line, index, own)
            if isinstance(result, str):
                problems.error(path, f"{place}: {result}", _FORM)
                continue
            if result in taken:
                problems.warn(path, f"{place}: {result.image.name} is already listed in {taken[result].name}")
            taken.setdefault(result, path)
            found[result] = None
        if not found and not problems:
            problems.error(path, "lists no images", f"Fill it or remove it. {_FORM}")
        if found or split != "test":  # the test files are often left out, and their list left in
            self.findings += problems
        return tuple(found)


def masks_among(files: Iterable[Path]) -> set[Path]:
    """Each NAME_mask.png, or the like, that has an image NAME beside it."""
    images = [
        (path, path.parent, comparable(path.stem)) for path in files if path.suffix.lower() in IMAGE_SUFFIXES
    ]
    wanted = {(folder, f"{name}_mask") for _, folder, name in images}
    return {path for path, folder, name in images if (folder, name) in wanted}


def _resolve(line: Line, index: dict[tuple[str, ...], list[Pair]], own: frozenset[Pair]) -> Pair | str:
    """The sample that `line` names, or what is wrong with the line."""
    paths = [_parts(path) for path in _PATH_END.split(comparable(line.text.strip(PADDING))) if path]
    if not 1 <= len(paths) <= 2:
        return f"{line.text!r} is not an image and a mask"
    image = paths[0][-8:]
    # Lists carry the folders of the machine that made them, so the longest known tail decides.
    matches = next((index[image[start:]] for start in range(len(image)) if image[start:] in index), [])
    if len(matches) > 1:
        matches = [sample for sample in matches if sample in own] or matches
    if len(matches) != 1:
        return f"{line.text!r} names {'several images' if matches else 'no image that is here with its mask'}"
    if len(paths) == 2 and paths[1][-1] != comparable(matches[0].mask.stem):
        return f"{line.text!r} pairs the image with another mask than {matches[0].mask.name}"
    return matches[0]


def _parts(path: str) -> tuple[str, ...]:
    return tuple(comparable(path).replace("\\", "/").split("/"))
