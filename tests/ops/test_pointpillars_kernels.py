"""The kernels at the ends of PointPillars' prediction, beside the layers' own code."""

import math
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from surefoot.models.layers import Anchor3DHead, AnchorGenerator3D, PillarEncoder, SECONDBackbone
from surefoot.models.layers._heads import Predictions, best_rows
from surefoot.ops import _pointpillars


def both_ways(work):
    with torch.no_grad():
        with patch.object(_pointpillars, "serves", lambda _: False):
            expected = work()
        with patch.object(_pointpillars, "serves", lambda _: True):
            return work(), expected


def check_kernels(device, point_width=5, channels=6):
    """Some pillars are full, some norms have a negative weight, and one box is NaN."""
    torch.manual_seed(0)
    options = {
        "point_width": point_width,
        "max_points": 3,
        "max_eval_pillars": 20,
        "absolute": point_width != 4,
    }
    encoder = PillarEncoder((0, -1, -3, 2, 1, 1), 0.5, channels, **options).eval()
    backbone = SECONDBackbone(
        8, (8, 40), (0, 0), channels + -channels % 8, stride=4 if point_width == 5 else 2
    ).eval()
    for norm in encoder.norm, *(block[1] for block in backbone.enlargers):
        for values in norm.weight, norm.bias, norm.running_mean:
            values.data.normal_()
        norm.running_var.uniform_(0.5, 2)
    points = torch.randn(2, 70, point_width)
    points[1, 40:] = math.nan
    assert_close(*both_ways(lambda: encoder.to(device)(points.to(device))), rtol=1e-5, atol=1e-5)

    maps = torch.randn(2, 8, 12, 28).to(device, torch.float16)
    assert_close(*both_ways(lambda: backbone.to(maps)(maps)), rtol=0.01, atol=0.01)

    anchors = AnchorGenerator3D([(4, 2, 1.5, -1), (1, 0.5, 2, 0)], (0, -4), 0.5, (3, 5))
    head, best = Anchor3DHead(8, anchors).to(device), torch.randint(60, (2, 40), device=device)
    predictions = Predictions(*(4 * torch.randn(2, 60, width, device=device) for width in (2, 7, 2)))
    for values in predictions:
        values[0, best[0, 0]] = math.nan
    found, (boxes, scores, labels, valid) = both_ways(lambda: head._decoded(predictions, best, 0.3))
    assert_close(found, (boxes, scores, labels.expand(2, -1), valid), rtol=1e-5, atol=1e-5, equal_nan=True)


def test_interpreted_kernels_match_the_layers(interpreter):
    launches = interpreter.run(check_kernels, "cpu", 3, 70)
    assert {"_encode", "_enlarge", "_decode"} <= {launch.name for launch in launches}


@pytest.mark.gpu
@pytest.mark.parametrize(("point_width", "channels"), [(3, 70), (4, 64), (5, 6)])
def test_kernels_match_the_layers(point_width, channels):
    check_kernels("cuda", point_width, channels)


@pytest.mark.gpu
def test_the_best_anchors_are_those_of_topk():
    logits = torch.randperm(6000, device="cuda").view(2, -1) - 3000.0
    rows, expected = both_ways(lambda: best_rows(logits, 90))
    assert_close(rows, expected.sort().values)
