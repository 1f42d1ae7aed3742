"""Scoring DOTA result files against label files, with no model and no images."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from surefoot._engine.scores import Scores
from surefoot._files import user_path
from surefoot.data._classes import class_key
from surefoot.data._report import first_few
from surefoot.data._rotated.annotations import classes_among, untangle
from surefoot.data._rotated.results import ClassResults, GroundTruth, read_results
from surefoot.errors import InputError
from surefoot.metrics.rotated import match_image, rotated_scores

_TILE = re.compile(r".+__[0-9.]+__[0-9]+___[0-9]+")


def score_results(
    labels: Path, results: Path, images: Path | None, *, count_difficult: bool, warn: Callable[[str], None]
) -> Scores:
    """Every image with a label file is scored, or only those that the file `images` lists."""
    ground_truth, found = GroundTruth(user_path(labels)), read_results(user_path(results))
    truths = ground_truth.read(images)
    classes = classes_among([*(name for truth in truths.values() for name in truth.names), *found])
    numbers = {class_key(name): number for number, name in enumerate(classes)}
    reported = set(map(class_key, found))
    if missing := [name for name in classes if class_key(name) not in reported]:
        warn(f"classes with no result file score 0: {first_few(missing)}")

    owners = np.concatenate([_image_numbers(own, ground_truth) for own in found.values()])
    polygons = untangle(np.concatenate([own.polygons for own in found.values()]))[0]
    scores = np.concatenate([_ranks(own.scores) for own in found.values()])
    guesses = np.concatenate(
        [np.full(len(own.scores), numbers[class_key(name)]) for name, own in found.items()]
    )
    order = np.argsort(owners, kind="stable")
    bounds = np.searchsorted(owners[order], np.arange(len(ground_truth) + 1))
    matches = []
    for number, truth in truths.items():
        own = order[bounds[number] : bounds[number + 1]]
        true_labels = np.array([numbers[class_key(name)] for name in truth.names], np.int64)
        objects = (
            untangle(truth.polygons())[0],
            true_labels,
            np.array(truth.difficult, bool) & (not count_difficult),
        )
        matches.append(match_image(polygons[own], scores[own], guesses[own], *objects))

    summary, per_class = rotated_scores(matches, classes)
    summary["map_all_classes"] = sum(row["ap"] or 0 for row in per_class.values()) / len(classes)
    return Scores(summary, per_class)


def _ranks(scores: np.ndarray) -> np.ndarray:
    """Scores in the same order, but with ties going to the earlier line, whichever image it is of."""
    return -np.argsort(np.argsort(-scores, kind="stable"))


def _image_numbers(results: ClassResults, ground_truth: GroundTruth) -> np.ndarray:
    numbers = {name: ground_truth.number_of(name) for name in set(results.images)}
    for line, name in zip(results.lines, results.images, strict=True):
        if numbers[name] is None:
            hint = "These look like tiles: merge their detections first." if _TILE.fullmatch(name) else None
            raise InputError(
                f"line {line}: the image {name!r} has no label file in {ground_truth.folder}",
                source=results.path,
                value=name,
                position=(line,),
                hint=hint or "Are the labels and the results of the same split?",
            )
    return np.array([numbers[name] for name in results.images], np.int64)
