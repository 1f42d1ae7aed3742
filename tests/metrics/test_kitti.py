"""KITTI's AP against the official evaluator's curves, and against its rules written out as plain loops."""

import math
import tarfile
from typing import NamedTuple

import numpy as np
import pytest
import torch
from shapely import Polygon, box

from surefoot.data._lidar.kitti_files import KittiObjects, read_objects
from surefoot.metrics import KittiAP, _kitti_curves
from surefoot.metrics._kitti import joined, kitti_curves

CPU = torch.device("cpu")
OFFICIAL_FILES = {"2d": "detection", "bev": "detection_ground", "3d": "detection_3d", "aos": "orientation"}
OFFICIAL_FRAMES = 7480
# IoU, and the class that is neither right nor wrong.
RULES = {"Car": (0.7, "Van"), "Pedestrian": (0.5, "Person_sitting"), "Cyclist": (0.5, None)}
LEVELS = [(40, 0, 0.15), (25, 1, 0.3), (25, 2, 0.5)]


class Thing(NamedTuple):
    name: str = "Car"
    truncation: float = 0
    occlusion: float = 0
    alpha: float = 0
    left: float = 100
    top: float = 100
    right: float = 200
    bottom: float = 150
    height: float = 1.5
    width: float = 1.6
    length: float = 4
    x: float = 0
    y: float = 1.7
    z: float = 20
    turn: float = 0.4
    score: float = 1


def objects(things):
    return KittiObjects(
        tuple(one.name for one in things), np.reshape([one[1:] for one in things], (-1, 15)) * 1.0
    )


def score_objects(labels, results, classes, device):
    metric = KittiAP(classes, device=device)
    for pair in zip(labels, results, strict=True):
        metric._add_objects(*pair)
    return metric.compute()


def curves_of(labels, results, classes, device=CPU):
    return kitti_curves(joined(labels, classes), joined(results, classes), classes, device)


@pytest.fixture(scope="module")
def reference(sample_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kitti_eval")
    with tarfile.open(sample_data("kitti_eval.tar.xz")) as archive:
        for member in archive:
            if member.name.endswith(".txt"):
                (folder / "-".join(member.name.split("/")[-2:])).write_bytes(
                    archive.extractfile(member).read()
                )
    labels, results = (
        [read_objects(folder / f"{kind}-{number:06d}.txt") for number in range(OFFICIAL_FRAMES)]
        for kind in ("label_2", "data")
    )
    official = {
        key: np.loadtxt(folder / f"results-stats_car_{name}.txt") for key, name in OFFICIAL_FILES.items()
    }
    return labels, results, official


def test_every_point_of_every_curve_is_the_official_one(reference, device):
    labels, results, official = reference
    for measure, curve in curves_of(labels, results, ["Car"], device)["Car"].items():
        np.testing.assert_allclose(curve, official[measure], atol=1e-6, rtol=0, err_msg=measure)


def test_real_labels_score_100_against_themselves(reference):
    labels = reference[0][:1500]
    rows = score_objects(labels, labels, list(RULES), CPU).per_class
    assert {value for row in rows.values() for value in row.values()} == {100}


def crowd(rng):
    """Objects so close, and scores so often equal, that the order of matching matters."""
    names = ["Car", "Car", "Van", "Pedestrian", "Person_sitting", "Cyclist", "DontCare"]
    labels = [
        Thing(
            rng.choice(names),
            truncation=rng.choice([0, 0, 0.15, 0.3, 0.6]),
            occlusion=rng.choice([0, 0, 0, 1, 2, 3]),
            bottom=rng.choice([125, 127, 140, 143, 150]),
            x=rng.uniform(0, 0.6),
        )
        for _ in range(rng.integers(7))
    ]
    results = []
    for one in [*labels, *labels, Thing(left=600, right=700, x=9)]:
        moved = {key: getattr(one, key) + rng.normal(0, 0.15) for key in ("x", "y", "z", "turn", "length")}
        name = one.name if rng.random() < 0.7 else rng.choice(list(RULES))
        pixels = {"left": one.left + rng.normal(0, 15), "bottom": one.bottom + rng.integers(-4, 4)}
        results.append(
            one._replace(name=name, alpha=rng.normal(), score=rng.integers(30) / 10 - 1, **moved, **pixels)
        )
    return labels, [one for one in results if rng.random() < 0.8]


def overlap(found, true, measure, *, of_found=False):
    def shape(one):
        if measure == "2d":
            return box(one.left, one.top, one.right, one.bottom)
        along = np.array([math.cos(one.turn), -math.sin(one.turn)]) * one.length / 2
        across = np.array([math.sin(one.turn), math.cos(one.turn)]) * one.width / 2
        return Polygon(
            [(one.x, one.z) + a * along + b * across for a, b in ((1, 1), (1, -1), (-1, -1), (-1, 1))]
        )

    a, b = shape(found), shape(true)
    shared, size_a, size_b = a.intersection(b).area, a.area, b.area
    if measure == "3d":
        shared *= max(0, min(found.y, true.y) - max(found.y - found.height, true.y - true.height))
        size_a, size_b = size_a * found.height, size_b * true.height
    return shared / (size_a if of_found else size_a + size_b - shared)


def judge(frame, name, level, cutoff):
    """The true pairs, the number of false detections and the objects that count. None matches by score."""
    labels, results, ious, covers = frame
    (least, lookalike), (height, occlusion, truncation) = RULES[name], level
    small = [one.bottom - one.top < height for one in results]
    free = [
        j
        for j, one in enumerate(results)
        if (small[j] or one.name == name) and one.score >= (-9 if cutoff is None else cutoff)
    ]
    pairs, counted = [], 0
    for i, true in enumerate(labels):
        plain = (
            true.bottom - true.top > height and true.occlusion <= occlusion and true.truncation <= truncation
        )
        counts = plain and true.name == name
        counted += counts
        if true.name in (name, lookalike) and (near := [j for j in free if ious[i][j] > least]):
            merit = {j: results[j].score if cutoff is None else 0 if small[j] else ious[i][j] for j in near}
            free.remove(best := max(merit, key=merit.get))
            if counts and not small[best]:
                pairs.append((true, results[best]))
    return pairs, sum(not small[j] and covers[j] <= least for j in free), counted


def curves_by_loops(frames, name, level):
    first = [judge(frame, name, level, None) for frame in frames]
    scores = sorted((found.score for pairs, _, _ in first for _, found in pairs), reverse=True)
    total, wanted, points = sum(counted for _, _, counted in first), 0, np.zeros((2, 41))
    for rank, score in enumerate(scores, 1):
        if rank == len(scores) or (rank + 1) / total - wanted >= wanted - rank / total:
            judged = [judge(frame, name, level, score) for frame in frames]
            angles = [true.alpha - found.alpha for pairs, _, _ in judged for true, found in pairs]
            reported = max(1, len(angles) + sum(false for _, false, _ in judged))
            points[:, round(wanted * 40)] = len(angles) / reported, (1 + np.cos(angles)).sum() / 2 / reported
            wanted += 1 / 40
    return np.maximum.accumulate(points[:, ::-1], 1)[:, ::-1]


@pytest.mark.parametrize("measure", ["2d", "bev", "3d"])
def test_crowded_frames_score_as_the_rules_say(measure, device, monkeypatch):
    monkeypatch.setattr(_kitti_curves, "_PAIRS_AT_ONCE", 500)
    rng = np.random.default_rng(0)
    scenes, frames = [crowd(rng) for _ in range(90)], []
    for labels, results in scenes:
        unlabelled = [one for one in labels if one.name == "DontCare"]
        covers = [
            max((overlap(one, area, measure, of_found=True) for area in unlabelled), default=0)
            for one in results
        ]
        frames.append(
            (labels, results, [[overlap(one, true, measure) for one in results] for true in labels], covers)
        )
    found = curves_of(
        *([objects(things) for things in side] for side in zip(*scenes, strict=True)), list(RULES), device
    )
    for name in RULES:
        precision, similarity = np.stack([curves_by_loops(frames, name, level) for level in LEVELS], 1)
        assert 0 < precision.mean() < 0.9
        np.testing.assert_allclose(found[name][measure], precision, atol=1e-12)
        if measure == "2d":
            np.testing.assert_allclose(found[name]["aos"], similarity, atol=1e-12)


def car_scores(true, found, frames=41):
    return score_objects([objects(true)] * frames, [objects(found)] * frames, ["Car"], CPU).to_json()["Car"]


@pytest.mark.parametrize(("cars", "r40", "r11"), [(1, 0, 100 / 11), (21, 50, 600 / 11), (41, 100, 100)])
def test_few_objects_cannot_reach_100(cars, r40, r11):
    expected = {"r40": pytest.approx([r40] * 3), "r11": pytest.approx([r11] * 3)}
    assert car_scores([Thing()], [Thing()], cars)["3d"] == expected


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"alpha": math.pi / 2}, [100, 100, 100, 50]),
        ({"y": 2.2}, [0, 100, 100, 100]),
        ({"alpha": -10}, [100, 100, 100, None]),
        ({"height": -1, "width": -1, "length": -1, "x": -1000, "z": -1000}, [None, None, 100, 100]),
        ({"left": -1, "top": -1, "right": -1, "bottom": -1}, [0, 0, None, None]),
    ],
    ids=str,
)
def test_each_measure_looks_at_its_own_fields(change, expected):
    scores = car_scores([Thing()], [Thing(**change)])
    assert [scores[measure]["r40"][1] for measure in ("3d", "bev", "2d", "aos")] == expected


@pytest.mark.parametrize(("true", "found"), [([], []), ([Thing()], []), ([], [Thing()])])
def test_nothing_to_match_scores_zero(true, found):
    assert {value for own in car_scores(true, found).values() for value in own["r40"] + own["r11"]} == {0}
