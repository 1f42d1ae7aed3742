"""DOTA as it is downloaded, and any dataset with its label files."""

from functools import partial
from pathlib import Path

from surefoot.data._classes import read_class_names
from surefoot.data._io.folders import find_file, first_folder, subfolders
from surefoot.data._locate import CLASS_LIST
from surefoot.data._registry import register_format
from surefoot.data._report import Finding
from surefoot.data._rotated.annotations import Listing
from surefoot.data._rotated.label_files import (
    DOTA_FOLDERS,
    DOTA_VERSIONS,
    IMAGE_FOLDERS,
    Pairing,
    find_parts,
    holds_dota,
    read_dota,
    settle_splits,
)

_ANY_LABELS = (*DOTA_FOLDERS, "labels", "annotations")


def recognise(root: Path, names: tuple[str, ...] = _ANY_LABELS, named: bool = False) -> bool:
    return any(
        labels and (named or _is_own(labels) or holds_dota(labels))
        for _, _, labels in find_parts(root, partial(first_folder, names=names))
    )


def read(root: Path, names: tuple[str, ...] = _ANY_LABELS) -> Listing:
    """`names` are those of label folders. Of several versions, the oldest is read."""
    pairing = Pairing(root, read_dota, optional=False)
    for part in find_parts(root, partial(first_folder, names=names)):
        if part.labels and names == _ANY_LABELS:
            pairing.findings += _other_versions(part.labels)
        pairing.add(part)
    splits = settle_splits(pairing.splits, root, pairing.findings)
    listed = find_file(root, CLASS_LIST)
    return Listing(splits, read_class_names(listed) if listed else None, pairing.findings, spelt_out=True)


def _is_own(labels: Path) -> bool:
    return labels.name.lower() in DOTA_FOLDERS or labels.parent.name.lower() in DOTA_FOLDERS


def _other_versions(labels: Path) -> list[Finding]:
    beside = subfolders(labels.parent)
    return [
        Finding(
            "warning", beside[name], f"is not used; {labels.name} is", f"--format dota-v{version} uses it."
        )
        for version, name in list(DOTA_VERSIONS.items())[1:]
        if beside.get(name, labels) != labels
    ]


_register = partial(
    register_format, task="rotated", folders=(*IMAGE_FOLDERS, *_ANY_LABELS, "trainval"), priority=-30
)
_register(
    "dota",
    recognise=recognise,
    read=read,
    layout="images/ and labelTxt/, either flat or with splits (train/images/)",
    accept=partial(recognise, named=True),
)
for _version in ("1.5", "2.0"):  # These are read only when they are asked for.
    _names = (DOTA_VERSIONS[_version],)
    _register(
        f"dota-v{_version}",
        recognise=lambda root: False,
        read=partial(read, names=_names),
        layout=f"as dota, with labelTxt-v{_version}/",
        accept=partial(recognise, names=_names, named=True),
    )
