"""Matching images with their masks, and with splits by their folders and by lists such as `train.txt`."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from surefoot.data._io.folders import comparable
from surefoot.data._io.images import IMAGE_SUFFIXES, list_images
from surefoot.data._io.text import Line, read_lines
from surefoot.data._report import Finding, first_few
from surefoot.data._segmentation.dataset import Pair
from surefoot.data._splits import SPLIT_NAMES
from surefoot.errors import InputError

_MASK_ENDINGS = ("_mask", "-mask", "_label", "_labels", "_seg", "_segmentation", "_gt", "_l")
_NO_MASK = "has no mask"
_SAME_NAME = "Images and masks are matched by file name."
_PADDING = " \t,;\"'"
# A path ends at its extension, not at a space: folders have spaces in their names.
_PATH_END = re.compile(rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?:[\s,;\"']+|$)")
_FORM = "Each line names one image, optionally followed by its mask."


@dataclass
class Pairs:
    """The samples of each split, and what did not pair up."""

    splits: dict[str, tuple[Pair, ...]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def add(self, split: str, images: Path, masks: Path | None, endings: tuple[str, str] = ("", "")) -> None:
        """Pair the files under two folders. With `endings`, only names that end so are images and masks."""
        image_files = self._by_name(images, endings[0])
        mask_files = self._by_name(masks, endings[1]) if masks else {}
        if not mask_files:
            if image_files and split != "test":  # test labels are often withheld
                problem = (
                    f"none of its {len(image_files)} images has a mask, so the {split} split is left out"
                )
                self.findings.append(Finding("warning", images, problem))
            return
        samples = []
        for key, (name, image) in image_files.items():
            candidates = [key + ending for ending in (image.suffix.lower(), *_MASK_ENDINGS)]
            candidates = [key, *(candidate for candidate in candidates if candidate not in image_files)]
            if match := next((candidate for candidate in candidates if candidate in mask_files), None):
                samples.append(Pair(name, image, mask_files.pop(match)[1]))
            else:
                hint = f"Add its mask to {masks}, or move the image away. {_SAME_NAME}"
                self.findings.append(Finding("error", image, _NO_MASK, hint))
        self.findings += [
            Finding("warning", mask, "has no image, so it is left out", _SAME_NAME)
            for _, mask in mask_files.values()
        ]
        if samples:
            self.splits[split] = tuple(samples)

    def require_samples(self, root: Path, layout: str) -> None:
        if not self.splits:
            examples = {finding.problem: Path(finding.file).name for finding in reversed(self.findings)}
            details = "".join(f"; {name}: {problem}" for problem, name in list(examples.items())[-3:])
            hint = f"Expected {layout}. {_SAME_NAME}"
            raise InputError(f"holds no image with a mask{details}", source=root, hint=hint)

    def _by_name(self, folder: Path, ending: str) -> dict[str, tuple[str, Path]]:
        files: dict[str, tuple[str, Path]] = {}
        depth = len(folder.parts)
        for path in list_images(folder, recursive=True):
            name = "/".join(path.parts[depth:]).rpartition(".")[0]
            if not name.lower().endswith(ending):
                continue
            name = name[: len(name) - len(ending)]
            if (other := files.setdefault(comparable(name), (name, path))[1]) is not path:
                problem = f"has the same name as {other.name}, so it is unclear which to use"
                self.findings.append(Finding("error", path, problem, "Remove or rename one of them."))
        return files


def apply_split_lists(pairs: Pairs, lists: dict[str, Path], root: Path) -> Pairs:
    """Give each listed split the samples that its list names. Other splits keep what no list takes."""
    index: dict[tuple[str, ...], list[Pair]] = {}
    for samples in pairs.splits.values():
        for sample in samples:
            parts = _parts(sample.image.relative_to(root).as_posix().rpartition(".")[0])
            for start in range(len(parts)):
                index.setdefault(parts[start:], []).append(sample)
    # The lists decide what is needed, so a stray image without a mask is no longer an error.
    findings = [
        replace(finding, severity="warning") if finding.problem == _NO_MASK else finding
        for finding in pairs.findings
    ]
    listed: dict[str, tuple[Pair, ...]] = {}
    taken: dict[Pair, Path] = {}
    for split, path in lists.items():
        found: dict[Pair, None] = {}
        problems = []
        own = frozenset(pairs.splits.get(split, ()))
        for line in read_lines(path):
            if line.text.startswith("#") or not line.text.strip(_PADDING):
                continue
            result = _resolve(line, index, own)
            if isinstance(result, str):
                problems.append(Finding("error", path, f"line {line.number}: {result}", _FORM))
                continue
            if result in taken:
                problem = f"line {line.number}: {result.image.name} is already listed in {taken[result].name}"
                problems.append(Finding("warning", path, problem))
            taken.setdefault(result, path)
            found[result] = None
        if not found and not problems:
            problems.append(Finding("error", path, "lists no images", f"Fill it or remove it. {_FORM}"))
        if found or split != "test":  # the test files are often left out, and their list left in
            findings += problems
        listed[split] = tuple(found)
    splits = {}
    for split in dict.fromkeys(SPLIT_NAMES.values()):
        rest = tuple(sample for sample in pairs.splits.get(split, ()) if sample not in taken)
        if split in listed and rest:
            names = first_few([sample.image.name for sample in rest], 3)
            findings.append(Finding("warning", lists[split], f"images in no list are left out: {names}"))
        if samples := listed.get(split, rest):
            splits[split] = samples
    return Pairs(splits, findings)


def _resolve(line: Line, index: dict[tuple[str, ...], list[Pair]], own: frozenset[Pair]) -> Pair | str:
    """The sample that `line` names, or what is wrong with the line."""
    paths = [_parts(path) for path in _PATH_END.split(comparable(line.text.strip(_PADDING))) if path]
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
