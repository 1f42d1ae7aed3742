import pickle
import tracemalloc
from dataclasses import astuple

import numpy as np
import pytest
import torch

from surefoot import InputError
from surefoot.data import Sample
from surefoot.metrics import MeanIoU, _iou
from surefoot.metrics._iou import PointIoU, segmentation_scores


@pytest.fixture(params=["dense", "sparse"])
def either_storage(request, monkeypatch):
    if request.param == "sparse":
        monkeypatch.setattr(_iou, "MOST_DENSE_CLASSES", 0)


def test_matches_values_worked_out_on_paper():
    confusion = np.array([[6, 2, 0, 0], [1, 2, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
    summary, per_class = astuple(segmentation_scores(confusion, ["road", "car", "only predicted", "absent"]))
    assert list(per_class["road"]) == ["iou", "accuracy", "precision", "recall", "dice"]
    assert {name: list(row.values()) for name, row in per_class.items()} == {
        "road": pytest.approx([600 / 9, 75, 600 / 7, 75, 80]),
        "car": pytest.approx([200 / 6, 50, 50, 50, 50]),
        "only predicted": [0, None, 0, None, 0],
        "absent": [None] * 5,
    }
    means = ["mean_accuracy", "mean_precision", "mean_recall", "mean_dice"]
    assert list(summary) == ["miou", "pixel_accuracy", *means]
    assert list(summary.values()) == pytest.approx([100 / 3, 800 / 12, 62.5, 950 / 21, 62.5, 130 / 3])


def test_two_classes_lead_with_the_foreground_if_there_is_any():
    finds_nothing = np.array([[97, 0], [3, 0]])
    scores = segmentation_scores(finds_nothing, ["metal", "defect"])
    assert scores.headline == ("foreground_iou", 0)
    assert (scores["miou"], scores["foreground_precision"]) == (48.5, 0)
    assert segmentation_scores(finds_nothing, ["defect", "Background"]).headline == ("foreground_iou", 97)
    clean = segmentation_scores(np.diag([9, 0]), ["metal", "defect"])
    assert (clean.headline, clean["foreground_iou"]) == (("miou", 100), None)


def test_huge_counts_do_not_overflow():
    summary, _ = astuple(segmentation_scores(np.array([[3, 1], [1, 3]]) << 58, ["a", "b"]))
    assert (summary["miou"], summary["pixel_accuracy"], summary["mean_dice"]) == (60, 75, 75)


def test_repeated_names_stay_apart():
    _, per_class = astuple(segmentation_scores(np.diag([1, 0, 1]), ["wall", "wall", "door"]))
    assert {name: row["iou"] for name, row in per_class.items()} == {
        "wall": 100,
        "wall (1)": None,
        "door": 100,
    }


def test_a_numbered_name_never_takes_another_class_name():
    _, per_class = astuple(segmentation_scores(np.diag([1, 0, 1]), ["wall", "wall", "wall (1)"]))
    assert len(per_class) == 3 and per_class["wall (1)"]["iou"] == 100


def test_no_labelled_pixels_is_an_error():
    with pytest.raises(InputError, match="no pixel has a label"):
        segmentation_scores(np.zeros((2, 2), dtype=np.int64), ["a", "b"])


def test_logits_count_as_their_resized_labels_do_and_merge_across_processes(device, either_storage):
    torch.manual_seed(0)
    logits, target = torch.randn(2, 3, 4, 5, device=device), torch.randint(-1, 3, (2, 8, 10))
    labels = torch.nn.functional.interpolate(logits, (8, 10), mode="bilinear").argmax(1)
    whole, first, second = MeanIoU(3), MeanIoU(3), MeanIoU(3)
    whole.update(logits, target)
    first.update(labels[0], Sample(mask=target[0]))
    second.update(labels[1].cpu().numpy(), target[1].where(target[1] >= 0, 255))
    assert whole.confusion_matrix.sum() == (target >= 0).sum()
    assert first.merge(pickle.loads(pickle.dumps(second))).compute() == whole.compute()


def test_logits_may_be_arrays_or_those_of_points(either_storage):
    metric = MeanIoU(2)
    metric.update(np.array([[0.1, 0.9], [0.8, 0.2]]), [1, 1])
    metric.update(np.array([1.0, 0.0]).reshape(1, 2, 1, 1), np.zeros((2, 2), np.uint16))
    assert metric.confusion_matrix.tolist() == [[4, 0], [1, 1]]
    assert dict(metric.compute()) == metric.compute().to_json()


def test_255_is_a_class_where_there_are_that_many():
    metric = MeanIoU(300)
    metric.update([255, 0, 0], [255, 255, 65535])
    assert metric.compute()["per_class"]["255"]["accuracy"] == 50


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda metric: metric.update([0, 2], [0, 1]), "a label of the prediction is 2, but must be 0..1"),
        (lambda metric: metric.update([0, 1], [0, 7]), "a label of the ground truth is 7"),
        (lambda metric: metric.update([0, 1], [[0, 1]]), "in the ground truth's shape"),
        (
            lambda metric: metric.update(torch.zeros(1, 3, 2, 2), np.zeros((2, 2), int)),
            r"logits \(N, 2, h, w\)",
        ),
        (
            lambda metric: metric.update(torch.zeros(1, 2, 2, 2), [[0, 1], [2, 0]]),
            r"target\[0, 1, 0\] is 2, but 2 classes allow",
        ),
        (lambda metric: metric.compute(), "no pixel has a label"),
        (lambda metric: metric.merge(MeanIoU(3)), "same kind and classes"),
    ],
)
def test_mistakes_are_named(call, message, either_storage):
    with pytest.raises(InputError, match=message):
        call(MeanIoU(2))


def test_points_may_count_for_their_weights(either_storage):
    weighted, plain = PointIoU(2), PointIoU(2)
    weighted.update([0, 1, 1, 0], [0, 0, 1, 255], np.array([0.25, 0.5, 0.125, 9]))
    plain.update([1], [1])
    plain.merge(pickle.loads(pickle.dumps(weighted)))
    assert plain.confusion_matrix.tolist() == [[0.25, 0.5], [0, 1.125]]
    assert plain.compute()["point_accuracy"] == 100 * 1.375 / 1.875


def test_many_updates_of_many_classes_add_up():
    rng, classes = np.random.default_rng(0), 2100
    metric, expected = MeanIoU(classes), np.zeros((classes, classes), np.int64)
    for size in rng.integers(300, size=40):
        truth, predicted = rng.integers(30, size=(2, size)) * 70
        metric.update(predicted, truth)
        np.add.at(expected, (truth, predicted), 1)
    np.testing.assert_array_equal(metric.confusion_matrix, expected, strict=True)
    assert metric.compute() == segmentation_scores(expected, metric.classes)


def test_the_most_classes_are_scored_and_merged_without_their_square(device):
    MeanIoU(3000).update(torch.zeros(1, 3000, 1, 1, device=device), [[0]])  # Imports and compiles.
    classes = 65_535
    logits = torch.zeros(1, classes, 1, 2, device=device)
    logits[0, -1, 0, 0] = logits[0, 7, 0, 1] = 1
    first, second = MeanIoU(classes), MeanIoU(classes)
    tracemalloc.start()
    try:
        first.update(logits, np.array([[65_534, 65_534], [65_535, 7]], np.uint16))
        second.update([65_534, 3], [65_534, 3])
        sent = pickle.dumps(second)
        assert len(sent) < 2**21 and tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()
    scores = first.merge(pickle.loads(sent)).compute()
    assert scores["per_class"] is scores["per_class"]
    ious = {name: row["iou"] for name, row in scores["per_class"].items() if row["iou"] is not None}
    assert ious == {"3": 100, "7": 50, "65534": 200 / 3} and scores["pixel_accuracy"] == 80
