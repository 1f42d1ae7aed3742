import numpy as np
import pytest

from surefoot.data import Sample
from surefoot.metrics import Box3DAP
from surefoot.structures import Detections


def boxes(*centres):
    return np.array([(*centre, 4, 2, 1, 0) for centre in centres], np.float32).reshape(-1, 7)


def test_each_threshold_and_view_judges_by_its_own_overlap(device):
    truth = boxes((0, 0, 0), (10, 0, 0), (20, 0, 0), (30, 0, 0), (40, 0, 0), (50, 0, 0))
    labels, ignored = np.array([0, 0, 0, 0, 0, 1]), np.arange(6) == 4
    # On the ignored object; exact; IoU 0.6; IoU 1/3, but exact from above; on an object of another class.
    guesses = boxes((40, 0, 0), (0, 0, 0), (11, 0, 0), (20, 0, 0.5), (50, 0, 0))
    found = Detections(guesses, np.linspace(1, 0.5, 5), np.zeros(5, np.int64))
    nothing = Detections(boxes(), np.empty(0), np.empty(0, np.int64))
    metric = Box3DAP(["crate", "drum", "absent"], device=device)
    metric.update(found, Sample(boxes=truth, labels=labels, difficult=ignored))
    metric.update(nothing, Sample(boxes=truth[5:], labels=labels[5:]))
    metric.update(Detections(*(field[4:] for field in found)), Sample(boxes=[], labels=[]))
    summary, per_class = metric.compute().summary, metric.compute().per_class
    assert per_class["crate"] == pytest.approx({"ap": 50, "ap25": 75, "ap70": 25, "ap_bev": 75})
    assert (per_class["drum"]["ap"], per_class["absent"]["ap"]) == (0, None)
    assert summary == pytest.approx({"map": 25, "ap25": 37.5, "ap70": 12.5, "map_bev": 37.5})
