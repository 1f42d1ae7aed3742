"""A plain folder of clouds, each with a text file of boxes: one a line, in the frame of the cloud."""

from collections.abc import Iterator
from functools import partial
from itertools import compress, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot.data._classes import class_key
from surefoot.data._io.clouds import CLOUD_FOLDERS, CLOUD_SUFFIXES
from surefoot.data._io.folders import comparable, first_folder, name_under, walk
from surefoot.data._io.text import Line, is_number, numbers
from surefoot.data._lidar.dataset import GREATEST_YAW, Frame, LidarDataset
from surefoot.data._lidar.kitti_files import LABEL_FIELDS, is_word, object_rows
from surefoot.data._lidar.listing import NOT_BOXES, Labelled, ScanFiles
from surefoot.data._listing import LIST_FOLDERS, split_folders, split_roots
from surefoot.data._registry import register_format
from surefoot.data._repeats import Repeats
from surefoot.data._report import Findings

_LABEL_FOLDERS = ("labels", "label", "boxes", "annotations")
_FILES_JUDGED = 1000
_NUMBERS = 7
_FORM = "A line is 'x y z dx dy dz yaw class': the centre and the sides in metres, and the yaw in radians."


class _Part(NamedTuple):
    """Only a folder that is named for clouds is searched below its top, which `nested` says."""

    split: str
    clouds: Path
    labels: Path | None
    nested: bool


def recognise(root: Path, *, named: bool = False) -> bool:
    for part in _parts(root):
        stems = _first_stems(part.clouds, CLOUD_SUFFIXES, part.nested)
        if stems and part.labels:
            is_apart = named and part.labels != part.clouds
            if is_apart or stems & _first_stems(part.labels, (".txt",), part.nested):
                return True
    return False


def read(root: Path) -> LidarDataset:
    listing = ScanFiles(root)
    for split, cloud_folder, label_folder, nested in _parts(root):
        clouds = listing.files(cloud_folder, CLOUD_SUFFIXES, nested=nested)
        labels = listing.files(label_folder, (".txt",), nested=nested, of=clouds)
        if labels:
            listing.splits[split] = [
                Frame(name_under(cloud_folder, clouds[key]), clouds[key], label_file=labels[key])
                for key in listing.pair(clouds, labels)
            ]
        elif split == "test":
            listing._unlabelled = list(clouds.values())
        elif clouds:
            problem = f"none of its {len(clouds):,} clouds has a label file, so they are left out"
            listing.findings.warn(cloud_folder, problem)
    listing.settle_splits(("train", "val", "test"))
    return listing.dataset(LidarDataset, lambda frame: _labelled(frame.files[1], listing.findings))


def _labelled(path: Path, findings: Findings) -> Labelled:
    boxes, names, lines = read_boxes(path)
    repeats = Repeats(map(class_key, names), boxes)
    findings += repeats.findings(path, lambda row: f"line {lines[row]}")
    return Labelled(
        boxes[repeats.kept], tuple(compress(names, repeats.kept)), tuple(compress(lines, repeats.kept))
    )


def _parts(root: Path) -> Iterator[_Part]:
    """For `points`, `points/train` or `train/points`, and for clouds that lie beside their labels."""
    whole = _part("train", root)
    if whole.nested and whole.labels and (splits := split_folders(whole.clouds)):
        beside = split_folders(whole.labels)
        yield from (_Part(split, folder, beside.get(split), True) for split, folder in splits.items())
    elif not whole.nested and (splits := split_roots(root, CLOUD_FOLDERS)):
        yield from (_part(split, folder) for split, folder in splits.items())
    else:
        yield whole


def _part(split: str, folder: Path) -> _Part:
    clouds = first_folder(folder, CLOUD_FOLDERS)
    labels = first_folder(folder, _LABEL_FOLDERS)
    return _Part(split, clouds or folder, labels or clouds or folder, bool(clouds))


def _first_stems(folder: Path, suffixes: tuple[str, ...], nested: bool) -> set[str]:
    files = islice(walk(folder, suffixes, recursive=nested), _FILES_JUDGED)
    return {comparable(path.stem) for path in files if path.name.lower() not in NOT_BOXES}


def read_boxes(path: Path) -> Labelled:
    """A class is a name, first or last, or a whole number, last."""
    rows = [(*_parse(line, fields), line.number) for line, fields in object_rows(path, _NUMBERS + 1)]
    boxes, names, lines = zip(*rows, strict=True) if rows else ((), (), ())
    return Labelled(np.array(boxes, np.float32).reshape(-1, _NUMBERS), names, lines)


def _parse(line: Line, fields: list[str]) -> tuple[list[float], str]:
    if len(fields) >= LABEL_FIELDS and not is_number(fields[0]):
        hint = "KITTI's labels need its layout, with label_2/, calib/ and velodyne/."
        raise line.error(f"has {len(fields)} fields, like a KITTI label", hint)
    values, words = fields[:_NUMBERS], fields[_NUMBERS:]
    if is_word(fields[0]) and not is_word(fields[-1]):
        values, words = fields[-_NUMBERS:], fields[:-_NUMBERS]
    if not words or (len(words) > 1 and any(map(is_number, words))):
        raise line.error(f"has {len(fields)} fields, but needs {_NUMBERS + 1}", _FORM)
    box, name = numbers(values, line, _FORM), " ".join(words)
    if abs(box[-1]) > GREATEST_YAW:
        raise line.error(f"the yaw is {box[-1]:g}, as if in degrees", _FORM)
    if is_number(name):
        (number,) = numbers(words, line, _FORM)
        if number < 0 or not number.is_integer():
            raise line.error(f"the class is {name[:40]!r}, not a name or a whole number", _FORM)
        name = str(int(number))
    return box, name


register_format(
    "clouds",
    task="lidar",
    recognise=recognise,
    accept=partial(recognise, named=True),
    read=read,
    layout="points/ (.bin, .npy, .ply, .pcd) and labels/ (.txt), either flat or with splits (train/points/)",
    folders=(*CLOUD_FOLDERS, *_LABEL_FOLDERS, *LIST_FOLDERS),
    priority=-21,
)
