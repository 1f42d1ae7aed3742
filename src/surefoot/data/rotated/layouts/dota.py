"""DOTA as it is downloaded, and any dataset with its label files."""

from pathlib import Path

from surefoot.data._classes import read_class_names
from surefoot.data._io.folders import find_file, first_folder, subfolders
from surefoot.data._locate import CLASS_LIST
from surefoot.data._report import Finding
from surefoot.data.rotated.annotations import Listing
from surefoot.data.rotated.label_files import read_dota
from surefoot.data.rotated.layouts.label_folders import IMAGE_FOLDERS, Pairing, find_parts, holds_dota
from surefoot.data.rotated.layouts.splitting import settle_splits

_VERSIONED = {version: f"labeltxt-v{version}" for version in ("1.0", "1.5", "2.0")}
OWN_FOLDERS = ("labeltxt", *_VERSIONED.values(), "annfiles")
_COMMON_FOLDERS = ("labels", "annotations")


class Dota:
    """A `version` is recognised only when asked for. Without one, the oldest labels there are read."""

    FOLDER_NAMES = frozenset({*IMAGE_FOLDERS, *OWN_FOLDERS, *_COMMON_FOLDERS, "trainval"})

    def __init__(self, version: str | None = None) -> None:
        self._version = version
        self._folders = (_VERSIONED[version],) if version else (*OWN_FOLDERS, *_COMMON_FOLDERS)
        self.LAYOUT = (
            f"as dota, with labelTxt-v{version}/"
            if version
            else "images/ and labelTxt/, either flat or with splits (train/images/)"
        )

    def recognise(self, root: Path, *, named: bool) -> bool:
        if self._version and not named:
            return False
        return any(
            labels and (named or _is_own(labels) or holds_dota(labels))
            for _, _, labels in find_parts(root, self._labels_in)
        )

    def read(self, root: Path) -> Listing:
        pairing = Pairing(root, read_dota, optional=False)
        for part in find_parts(root, self._labels_in):
            if part.labels and not self._version:
                pairing.findings += _other_versions(part.labels)
            pairing.add(part)
        splits = settle_splits(pairing.splits, root, pairing.findings)
        listed = find_file(root, CLASS_LIST)
        return Listing(splits, read_class_names(listed) if listed else None, pairing.findings)

    def _labels_in(self, folder: Path) -> Path | None:
        return first_folder(folder, self._folders)


def _is_own(labels: Path) -> bool:
    return labels.name.lower() in OWN_FOLDERS or labels.parent.name.lower() in OWN_FOLDERS


def _other_versions(labels: Path) -> list[Finding]:
    beside = subfolders(labels.parent)
    return [
        Finding(
            "warning", beside[name], f"is not used; {labels.name} is", f"--format dota-v{version} uses it."
        )
        for version, name in list(_VERSIONED.items())[1:]
        if beside.get(name, labels) != labels
    ]
