"""Lists such as `train.txt`, which say what belongs to a split."""

import re
from dataclasses import replace
from pathlib import Path

from surefoot.data._io.folders import comparable
from surefoot.data._io.images import IMAGE_SUFFIXES
from surefoot.data._io.text import Line, read_lines
from surefoot.data._report import Finding, first_few
from surefoot.data._splits import SPLIT_NAMES
from surefoot.data.segmentation.dataset import Sample
from surefoot.data.segmentation.layouts.pairing import NO_MASK, Pairs

_PADDING = " \t,;\"'"
# A path ends at its extension, not at a space: folders have spaces in their names.
_PATH_END = re.compile(rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?:[\s,;\"']+|$)")
_FORM = "Each line names one image, optionally followed by its mask."


def apply_split_lists(pairs: Pairs, lists: dict[str, Path], root: Path) -> Pairs:
    """Give each listed split the samples that its list names. Other splits keep what no list takes."""
    index: dict[tuple[str, ...], list[Sample]] = {}
    for samples in pairs.splits.values():
        for sample in samples:
            parts = _parts(sample.image.relative_to(root).as_posix().rpartition(".")[0])
            for start in range(len(parts)):
                index.setdefault(parts[start:], []).append(sample)
    # The lists decide what is needed, so a stray image without a mask is no longer an error.
    findings = [
        replace(finding, severity="warning") if finding.problem == NO_MASK else finding
        for finding in pairs.findings
    ]
    listed: dict[str, tuple[Sample, ...]] = {}
    taken: dict[Sample, Path] = {}
    for split, path in lists.items():
        found: dict[Sample, None] = {}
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


def _resolve(line: Line, index: dict[tuple[str, ...], list[Sample]], own: frozenset[Sample]) -> Sample | str:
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
