"""Settling which split each image is in: by its folder, by lists, or by holding some out."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

from surefoot.data._report import Finding
from surefoot.data._splits import find_lists, hold_out, listed_splits
from surefoot.data.rotated.annotations import Entry
from surefoot.data.rotated.layouts.label_folders import UNSPLIT
from surefoot.errors import InputError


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
        lists = {split: [path] for split, path in find_lists(root).items()}
    if lists:
        by_image = {entry.image: entry for entry in chain.from_iterable(found.values())}
        return listed_splits(by_image, lists, root, findings, "image")
    if UNSPLIT not in found:
        return {split: tuple(entries) for split, entries in found.items()}
    hint = "To choose them yourself, use train and val folders, or list their names in val.txt."
    splits, note = hold_out(found[UNSPLIT], root, noun="images", hint=hint)
    findings.insert(0, note)
    return splits
