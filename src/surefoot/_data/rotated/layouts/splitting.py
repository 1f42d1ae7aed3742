"""Settling which split each image is in: by its folder, by lists, or by holding some out."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

from surefoot._data.findings import Finding, first_few
from surefoot._data.folders import comparable, find_file
from surefoot._data.images import IMAGE_SUFFIXES
from surefoot._data.rotated.annotations import Entry
from surefoot._data.rotated.layouts.label_folders import UNSPLIT
from surefoot._data.splits import SPLIT_NAMES, hold_out
from surefoot._data.text import Line, read_lines
from surefoot.errors import InputError

_PADDING = " \t,;\"'"


class FileIndex:
    """Finds files by the paths that another machine knew them by: the longest matching tail decides."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._by_tail: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for path in paths:
            *folders, name = _parts(str(path))
            for last in (name, name.rpartition(".")[0]):
                for start in range(len(folders) + 1):
                    self._by_tail[*folders[start:], last].append(path)

    def __bool__(self) -> bool:
        return bool(self._by_tail)

    def find(self, text: str) -> list[Path]:
        """The best matches. Failing the stated extension, or with none, any will do."""
        *folders, name = _parts(text)[-16:]
        stem = name.rpartition(".")[0] if name.endswith((*IMAGE_SUFFIXES, ".txt")) else name
        tails = ((*folders[start:], last) for start in range(len(folders) + 1) for last in (name, stem))
        return next((self._by_tail[tail] for tail in tails if tail in self._by_tail), [])


def listed_names(path: Path) -> list[Line]:
    lines = (line._replace(text=line.text.strip(_PADDING)) for line in read_lines(path))
    return [line for line in lines if line.text and line.text[0] != "#"]


def settle_splits(
    found: Mapping[str, Sequence[Entry]],
    root: Path,
    findings: list[Finding],
    lists: Mapping[str, Sequence[Path]] | None = None,
) -> dict[str, tuple[Entry, ...]]:
    """The entries of each split. Adds to `findings`."""
    if not any(found.values()):
        causes = "".join(f"; {finding.file.name}: {finding.problem}" for finding in findings[:3])
        raise InputError(f"holds no labelled image{causes}", source=root)
    if not lists and UNSPLIT in found:
        lists = {
            split: [path] for name, split in SPLIT_NAMES.items() if (path := find_file(root, f"{name}.txt"))
        }
    if lists:
        return _listed(list(chain.from_iterable(found.values())), lists, root, findings)
    if UNSPLIT not in found:
        return {split: tuple(entries) for split, entries in found.items()}
    hint = "To choose them yourself, use train and val folders, or list their names in val.txt."
    splits, note = hold_out(found[UNSPLIT], root, noun="images", hint=hint)
    findings.insert(0, note)
    return splits


def _listed(
    entries: list[Entry], lists: Mapping[str, Sequence[Path]], root: Path, findings: list[Finding]
) -> dict[str, tuple[Entry, ...]]:
    """Without a list for training, it gets what no list takes."""
    by_image = {entry.image: entry for entry in entries}
    index, rest = FileIndex(by_image), dict(by_image)
    splits = {}
    for split, paths in lists.items():
        images, errors = {}, []
        for line in chain.from_iterable(map(listed_names, paths)):
            if len(matches := index.find(line.text)) == 1:
                images[matches[0]] = by_image[matches[0]]
            else:
                problem = f"{line.text!r} names {'several images' if matches else 'no labelled image'}"
                errors.append(Finding("error", line.path, f"line {line.number}: {problem}"))
        if images or split != "test":  # the test files are often left out, and their list left in
            findings += errors
        if shared := [image.name for image in images if rest.pop(image, None) is None]:
            findings.append(Finding("warning", paths[0], f"also in another split: {first_few(shared, 3)}"))
        splits[split] = tuple(images.values())
    if "train" not in splits:
        splits = {"train": tuple(rest.values()), **splits}
    elif rest:
        names = first_few([image.name for image in rest], 3)
        findings.append(Finding("warning", root, f"images in no list are left out: {names}"))
    return {split: part for split, part in splits.items() if part or split == "train"}


def _parts(path: str) -> list[str]:
    return re.split(r"[/\\]+", comparable(path))
