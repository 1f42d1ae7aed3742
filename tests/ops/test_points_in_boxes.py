import math

import numpy as np
import pytest
import shapely
import torch
from shapely import affinity

from surefoot import InputError, deferred_checks, ops
from surefoot.ops._points_in_boxes import reference
from tests.ops.specs.points_in_boxes import scene


def footprint(cx, cy, w, h, theta):
    upright = shapely.box(cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2)
    return affinity.rotate(upright, theta, use_radians=True)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("axes", [2, 3])
def test_reference_agrees_with_shapely(axes):
    points, boxes = scene(500, 20, axes)
    shapes = [footprint(*box[:2], *box[axes : axes + 2], box[-1]) for box in boxes.tolist()]
    expected = shapely.covers(np.array(shapes), shapely.points(points[:, None, :2].numpy()))
    if axes == 3:
        bottom, top = boxes[:, 2] - boxes[:, 5] / 2, boxes[:, 2] + boxes[:, 5] / 2
        expected &= ((points[:, 2:] >= bottom) & (points[:, 2:] <= top)).numpy()
    assert expected.any(1).mean() > 0.3
    assert reference.points_in_boxes(points, boxes).tolist() == expected.tolist()
    firsts = [row.index(True) if any(row) else -1 for row in expected.tolist()]
    assert reference.first_box_of_points(points, boxes).tolist() == firsts


def test_a_face_is_inside_and_the_next_float_is_not(device):
    box = torch.tensor([[0.0, 0, 0, 2, 4, 6, 0]], device=device)
    faces = torch.diag(box[0, 3:6] / 2)
    faces = torch.cat([faces, -faces])
    assert ops.points_in_boxes(faces, box).all()
    assert not ops.points_in_boxes(faces.nextafter(2 * faces), box).any()


def test_only_coordinates_need_be_finite(device):
    points = torch.tensor([[0, 0, 0, math.nan], [0, 0, math.nan, 0], [math.inf, 0, 0, 0]], device=device)
    box = torch.tensor([[0.0, 0, 0, 1, 1, 1, 0]], device=device)
    assert ops.first_box_of_points(points, box).tolist() == [0, -1, -1]


@pytest.mark.parametrize("wide", ["points", "boxes"])
def test_float64_on_either_side_is_not_rounded(wide, device):
    gap = {"points": 0.0, "boxes": 0.0, wide: 0.25}  # Far less than a float32 step at this distance.
    dtypes = {"points": torch.float32, "boxes": torch.float32, wide: torch.float64}
    points = torch.tensor([[2**25 + gap["points"], 0]], dtype=dtypes["points"], device=device)
    boxes = [[2**25 + gap["boxes"], 0, side, 1, 0] for side in (0.4, 0.6)]
    inside = ops.points_in_boxes(points, torch.tensor(boxes, dtype=dtypes["boxes"], device=device))
    assert inside.tolist() == [[False, True]]


@pytest.mark.parametrize("count", [40, 67])
def test_enough_points_for_threads_and_long_programs(count, device):
    points, boxes = scene(1001, count)
    many, threads = points.repeat(150, 1).to(device), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        inside, first = (
            ops.points_in_boxes(many, boxes.to(device)),
            ops.first_box_of_points(many, boxes.to(device)),
        )
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(inside.cpu(), reference.points_in_boxes(points, boxes).repeat(150, 1))
    assert torch.equal(first.cpu(), reference.first_box_of_points(points, boxes).repeat(150))


@pytest.mark.parametrize(("column", "value"), [(3, math.inf), (4, -1.0), (6, math.nan)])
def test_a_bad_box_holds_nothing_until_its_deferred_error(column, value, device):
    boxes = torch.tensor([[0.0, 0, 0, 1, 1, 1, 0]] * 2, device=device)
    boxes[0, column] = value
    with pytest.raises(InputError) as raised, deferred_checks():
        first = ops.first_box_of_points(torch.zeros(1, 3, device=device), boxes)
    assert first.tolist() == [1]
    assert raised.value.position == (0, column)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2048, 2049])
def test_more_than_two_billion_pairs(count):
    distinct, boxes = scene(1024, count)
    assert len(distinct) == 1024
    points = distinct.cuda().repeat(1025, 1)
    inside = ops.points_in_boxes(points, boxes.cuda())
    assert inside.numel() > 2**31
    expected = reference.points_in_boxes(distinct.cuda(), boxes.cuda())
    assert torch.equal(inside.view(1025, 1024, count), expected.expand(1025, -1, -1))
    expected = reference.first_box_of_points(distinct.cuda(), boxes.cuda())
    assert torch.equal(ops.first_box_of_points(points, boxes.cuda()), expected.repeat(1025))
