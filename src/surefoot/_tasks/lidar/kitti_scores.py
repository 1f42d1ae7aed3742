"""KITTI's scores for objects or for files, as the commands show them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from surefoot._engine.scores import Scores
from surefoot.data._classes import class_key
from surefoot.data._lidar.kitti_files import DONT_CARE, LABEL_FIELDS, KittiObjects, pair_files, read_objects
from surefoot.data._report import first_few
from surefoot.errors import _unknown_name
from surefoot.metrics.kitti import BENCHMARK_CLASSES, DIFFICULTIES, ClassScores, Objects, kitti_scores
from surefoot.metrics.kitti_curves import RECALLS

_MEASURES = {"3d": "3D", "bev": "BEV", "2d": "2D", "aos": "AOS"}
_MODERATE = list(DIFFICULTIES).index("moderate")
_NO_OBJECTS = KittiObjects((), np.empty((0, LABEL_FIELDS)))


@dataclass(frozen=True)
class KittiScores(Scores):
    """Tables have a row for each class and measure. JSON is nested, as KITTI's scores are usually quoted."""

    nested: dict[str, ClassScores]

    def to_json(self) -> dict[str, Any]:
        return self.nested


def score_objects(
    labels: Sequence[KittiObjects],
    results: Sequence[KittiObjects],
    classes: Sequence[str],
    device: torch.device,
) -> KittiScores:
    """`labels` and `results` have one item for each frame."""
    nested = kitti_scores(joined(labels, classes), joined(results, classes), classes, device)
    rows = {
        f"{name} {title}": {
            f"{sampling}_{difficulty}": value
            for sampling, values in own[measure].items()
            for difficulty, value in zip(DIFFICULTIES, values, strict=True)
        }
        for name, own in nested.items()
        for measure, title in _MEASURES.items()
    }
    summary = {}
    for measure in ("3d", "bev", "2d"):
        moderate = [own[measure]["r40"][_MODERATE] for own in nested.values()]
        if defined := [value for value in moderate if value is not None]:
            summary[f"map_{measure}_moderate"] = fmean(defined)
    return KittiScores(summary, rows, nested)


def objects_counted(labels: Sequence[KittiObjects], classes: Sequence[str]) -> dict[str, int]:
    """How many of each class are tall and visible enough in the image for the moderate difficulty."""
    objects = joined(labels, classes)
    names = objects.names[objects.within(DIFFICULTIES["moderate"])]
    return {name: int((names == name).sum()) for name in classes}


def warn_of_few_objects(counted: Mapping[str, int], warn: Callable[[str], None]) -> None:
    if few := [f"{count} {name}" for name, count in counted.items() if count < RECALLS]:
        warn(
            f"KITTI's AP cannot reach 100 with under {RECALLS} objects, and moderate counts {first_few(few)}"
        )


def score_files(
    labels: Path,
    results: Path,
    frames: Path | None,
    classes: Sequence[str],
    device: torch.device,
    warn: Callable[[str], None],
) -> KittiScores:
    """With no `classes`, score those of the benchmark that the results hold."""
    files = pair_files(labels, results, frames, warn)
    true = [read_objects(path) for path, _ in files]
    found = [read_objects(path) if path else _NO_OBJECTS for _, path in files]
    if any(each.scored for each in true) and not any(each.scored for each in found):
        warn("the labels have scores and the results have none: are --labels and --results swapped?")
    elif unscored := [path for (_, path), each in zip(files, found, strict=True) if each and not each.scored]:
        warn(f"detections with no score are given 1, as in {unscored[0]}")

    labelled, reported = _class_names(true), _class_names(found)
    classes = _as_spelt(classes, [*labelled, *reported]) if classes else _default(labelled, reported, warn)
    warn_of_few_objects(objects_counted(true, classes), warn)
    return score_objects(true, found, classes, device)


def _class_names(frames: Sequence[KittiObjects]) -> list[str]:
    return sorted({name for frame in frames for name in frame.names} - {DONT_CARE})


def _as_spelt(asked: Sequence[str], present: Sequence[str]) -> list[str]:
    known = {class_key(name): name for name in reversed([*BENCHMARK_CLASSES, *present])}
    if unknown := [name for name in asked if class_key(name) not in known]:
        raise _unknown_name("class", unknown[0], known.values())
    return list(dict.fromkeys(known[class_key(name)] for name in asked))


def _default(labelled: list[str], reported: list[str], warn: Callable[[str], None]) -> Sequence[str]:
    if others := [name for name in reported if name not in BENCHMARK_CLASSES]:
        warn(f"the benchmark leaves out {first_few(others)}: to score them, use --classes")
    if not reported:
        warn("the result files hold no detections")
    held = ([name for name in BENCHMARK_CLASSES if name in names] for names in (reported, labelled))
    return next(filter(None, held), BENCHMARK_CLASSES)


def joined(frames: Sequence[KittiObjects], classes: Sequence[str]) -> Objects:
    spellings = {class_key(name): name for name in classes}
    names = tuple(spellings.get(class_key(name), name) for frame in frames for name in frame.names)
    joint = KittiObjects(names, np.concatenate([frame.values for frame in (_NO_OBJECTS, *frames)]))
    (height, width, length), (x, y, z) = joint.sizes.clip(min=0).T, joint.locations.T
    return Objects(
        frames=np.arange(len(frames)).repeat(list(map(len, frames))),
        names=np.array(names, np.str_),
        truncation=joint.truncation,
        occlusion=joint.occlusion,
        alpha=joint.alpha,
        image_boxes=joint.image_boxes,
        cuboids=np.stack([x, z, height / 2 - y, length, width, height, -joint.rotations], 1),
        scores=joint.scores,
    )
