"""What a layout finds: the files of each frame, and its split."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from surefoot.data._io.folders import comparable, walk
from surefoot.data._locate import CLASS_LIST
from surefoot.data._report import Finding, first_few
from surefoot.data._splits import SPLIT_NAMES, find_lists, hold_out, listed_splits
from surefoot.errors import InputError

NOT_LABELS = frozenset({CLASS_LIST, "readme.txt", "trainval.txt", *(f"{name}.txt" for name in SPLIT_NAMES)})

_NO_LABELS = "has no label file"
_SAME_NAME = "The files of a frame are matched by name."


class Entry(NamedTuple):
    """The files of a frame. The last three are for KITTI's layout, where a reduced scan is the `cloud`."""

    name: str
    cloud: Path
    labels: Path
    calibration: Path | None = None
    image: Path | None = None
    full_scan: Path | None = None


@dataclass
class Listing:
    """`unlabelled` counts the scans of a test split that has no labels."""

    root: Path
    splits: dict[str, tuple[Entry, ...]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    unlabelled: int = 0

    def files(
        self, folder: Path | None, suffixes: tuple[str, ...], *, nested: bool = False, of: Container[str] = ()
    ) -> dict[str, Path]:
        """By the path under `folder`, without its suffix. `test.txt` is a list, unless `of` has its key."""
        found: dict[str, Path] = {}
        depth = len(folder.parts) if folder else 0
        for path in walk(folder, suffixes, recursive=nested) if folder else ():
            key = comparable("/".join([*path.parts[depth:-1], path.stem]))
            if (key in of or path.name.lower() not in NOT_LABELS) and found.setdefault(key, path) is not path:
                problem = f"has the same name as {found[key].name}, so it is unclear which to use"
                self.findings.append(Finding("error", path, problem, "Remove or rename one of them."))
        return found

    def pair(self, clouds: Mapping[str, Path], labels: Mapping[str, Path]) -> list[str]:
        """The keys that have both files."""
        hint = f"Add one, empty if there are no objects, or move the scan away. {_SAME_NAME}"
        self.findings += [
            Finding("error", cloud, _NO_LABELS, hint) for key, cloud in clouds.items() if key not in labels
        ]
        if spare := [path for key, path in labels.items() if key not in clouds]:
            problem = f"label files with no scan are left out: {first_few([path.name for path in spare], 3)}"
            self.findings.append(Finding("warning", spare[0].parent, problem, _SAME_NAME))
        return [key for key in clouds if key in labels]

    def settle_splits(self, listable: Iterable[str]) -> None:
        """Where the folders give only frames to train on, lists divide them, or else some are held out."""
        self.splits = {split: entries for split, entries in self.splits.items() if entries}
        if not self.splits:
            causes = "".join(f"; {finding.file.name}: {finding.problem}" for finding in self.findings[:3])
            raise InputError(f"holds no labelled scan{causes}", source=self.root)
        if "train" not in self.splits or "val" in self.splits:
            return
        entries = self.splits.pop("train")
        if found := find_lists(self.root, set(listable) - self.splits.keys()):
            lists = {split: [path] for split, path in found.items()}
            by_cloud = {entry.cloud: entry for entry in entries}
            splits = listed_splits(by_cloud, lists, self.root, self.findings, "scan")
            self._excuse_unlisted()
        else:
            hint = "To choose them yourself, list their names in ImageSets/train.txt and ImageSets/val.txt."
            splits, note = hold_out(entries, self.root, noun="frames", hint=hint)
            self.findings.insert(0, note)
        self.splits = splits | self.splits

    def _excuse_unlisted(self) -> None:
        """The lists decide what is needed, and name any listed scan that has no labels."""
        bare = [finding.file for finding in self.findings if finding.problem == _NO_LABELS]
        if bare:
            self.findings = [finding for finding in self.findings if finding.problem != _NO_LABELS]
            problem = f"scans with no label file are left out: {first_few([path.name for path in bare], 3)}"
            self.findings.append(Finding("warning", bare[0].parent, problem))
