import numpy as np
import pytest

from surefoot import InputError
from surefoot.metrics.segmentation import segmentation_scores


def test_matches_values_worked_out_on_paper():
    confusion = np.array([[6, 2, 0, 0], [1, 2, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
    summary, per_class = segmentation_scores(confusion, ["road", "car", "only predicted", "absent"])
    assert per_class == {
        "road": {"iou": pytest.approx(600 / 9), "accuracy": 75},
        "car": {"iou": pytest.approx(200 / 6), "accuracy": 50},
        "only predicted": {"iou": 0, "accuracy": None},
        "absent": {"iou": None, "accuracy": None},
    }
    assert list(summary) == ["miou", "pixel_accuracy", "mean_accuracy"]
    assert list(summary.values()) == pytest.approx([100 / 3, 800 / 12, 62.5])


def test_huge_counts_do_not_overflow():
    summary, _ = segmentation_scores(np.array([[3, 1], [1, 3]]) << 58, ["a", "b"])
    assert summary == {"miou": 60, "pixel_accuracy": 75, "mean_accuracy": 75}


def test_repeated_names_stay_apart():
    _, per_class = segmentation_scores(np.diag([1, 0, 1]), ["wall", "wall", "door"])
    assert {name: row["iou"] for name, row in per_class.items()} == {
        "wall": 100,
        "wall (1)": None,
        "door": 100,
    }


def test_a_numbered_name_never_takes_another_class_name():
    _, per_class = segmentation_scores(np.diag([1, 0, 1]), ["wall", "wall", "wall (1)"])
    assert len(per_class) == 3 and per_class["wall (1)"]["iou"] == 100


def test_no_labelled_pixels_is_an_error():
    with pytest.raises(InputError, match="no pixel has a label"):
        segmentation_scores(np.zeros((2, 2), dtype=np.int64), ["a", "b"])


def test_matrix_must_fit_the_classes():
    with pytest.raises(InputError, match="does not fit 2 classes"):
        segmentation_scores(np.eye(3, dtype=np.int64), ["a", "b"])
