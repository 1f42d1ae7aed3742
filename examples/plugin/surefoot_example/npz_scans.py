"""A dataset format: train/ and val/, with a file for each scan that holds `points`, `boxes` and `names`."""

from functools import partial
from pathlib import Path

import numpy as np

from surefoot.data import Dataset, Sample, register_format


def load(path: Path, key: str) -> np.ndarray:
    with np.load(path) as arrays:
        return arrays[key]


def read(root: Path) -> Dataset:
    names = {path: load(path, "names").tolist() for path in sorted(root.glob("*/*.npz"))}
    classes = sorted({name for own in names.values() for name in own})
    splits: dict[str, list[Sample]] = {}
    for path, own in names.items():
        labels = [classes.index(name) for name in own]
        # Given a function, Surefoot reads the points only when it needs them.
        points, name = partial(load, path, "points"), f"{path.parent.name}/{path.stem}"
        sample = Sample(points=points, boxes=load(path, "boxes"), labels=labels, name=name)
        splits.setdefault(path.parent.name, []).append(sample)
    return Dataset(splits, classes)


register_format(
    "npz-scans",
    task="lidar",
    recognise=lambda root: any(root.glob("train/*.npz")),
    read=read,
    layout="train/NAME.npz and val/NAME.npz, each with points, boxes and names",
)
