import itertools
import math

import cv2
import numpy as np
import pytest
import shapely
import torch
from torchvision.ops import box_convert

from surefoot import ops

RANGES = {
    "oc": lambda angle: (angle >= -math.pi / 2) & (angle < 0),
    "le90": lambda angle: (angle >= -math.pi / 2) & (angle < math.pi / 2),
    "le135": lambda angle: (angle >= -math.pi / 4) & (angle < 3 * math.pi / 4),
    "opencv": lambda angle: (angle >= -90) & (angle < 0),
    "opencv-4.5.1": lambda angle: (angle > 0) & (angle <= 90),
}
ROTATED = ["surefoot", "detectron2", "torchvision", *RANGES]


@pytest.fixture
def boxes():
    torch.manual_seed(0)
    drawn = [100 * torch.randn(200, 2), 1 + 50 * torch.rand(200, 2), 5 * torch.randn(200, 1)]
    return torch.cat(drawn, dim=1).double()


def assert_same_corners(ours, theirs, tolerance=1e-9):
    """In any order."""
    gaps = (ours[:, :, None] - theirs[:, None]).norm(dim=-1)
    assert max(gaps.amin(1).max(), gaps.amin(2).max()) < tolerance


def opencv_rectangle(vertices):
    centre, sides, angle = cv2.minAreaRect(vertices.float().numpy())
    return [*centre, *sides, angle]


def test_corner_order():
    quarter_turned = torch.tensor([10, 20, 30, 4, 2, 6, math.pi / 2])
    footprint = [[11.0, 18], [11, 22], [9, 22], [9, 18]]
    expected = [[*corner, z] for z in (27, 33) for corner in footprint]
    torch.testing.assert_close(ops.box_corners(quarter_turned), torch.tensor(expected))
    torch.testing.assert_close(ops.box_corners(quarter_turned[[0, 1, 3, 4, 6]]), torch.tensor(footprint))


def test_torchvision_draws_the_same_corners(boxes):
    theirs = box_convert(ops.convert_boxes(boxes, "surefoot", "torchvision"), "cxcywhr", "xyxyxyxy")
    torch.testing.assert_close(ops.box_corners(boxes), theirs.view(-1, 4, 2))


@pytest.mark.parametrize("name", ["opencv", "opencv-4.5.1"])
def test_opencv_draws_the_same_corners(name, boxes):
    converted = ops.convert_boxes(boxes, "surefoot", name).tolist()
    theirs = np.stack([cv2.boxPoints((box[:2], box[2:4], box[4])) for box in converted])
    assert_same_corners(ops.box_corners(boxes), torch.from_numpy(theirs), 1e-3)


def test_opencv_writes_the_same_numbers(boxes):
    version = tuple(int(part) for part in cv2.__version__.split(".")[:2])
    theirs = boxes.new_tensor([opencv_rectangle(corners) for corners in ops.box_corners(boxes)])
    ours = ops.convert_boxes(boxes, "surefoot", "opencv" if version >= (4, 13) else "opencv-4.5.1")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("oc", [1, 2, 3, 5, -60 * math.pi / 180]),
        ("le90", [1, 2, 5, 3, 30 * math.pi / 180]),
        ("le135", [1, 2, 5, 3, 30 * math.pi / 180]),
        ("detectron2", [1, 2, 3, 5, -120]),
        ("opencv-4.5.1", [1, 2, 5, 3, 30]),
    ],
)
def test_a_worked_example(target, expected):
    box = torch.tensor([1, 2, 3, 5, 120 * math.pi / 180])
    torch.testing.assert_close(ops.convert_boxes(box, "surefoot", target), box.new_tensor(expected))


def test_every_conversion_keeps_the_rectangle(boxes):
    for source, target in itertools.product(ROTATED, repeat=2):
        converted = ops.convert_boxes(ops.convert_boxes(boxes, "surefoot", source), source, target)
        back = ops.convert_boxes(converted, target, "surefoot")
        assert_same_corners(ops.box_corners(back), ops.box_corners(boxes))


@pytest.mark.parametrize("target", RANGES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_angles_at_the_ends_of_a_range_stay_inside(target, dtype, device):
    ends = (torch.arange(-16, 17, dtype=torch.float64) * math.pi / 4).to(dtype)
    angles = torch.cat([ends, ends.nextafter(ends + 1), ends.nextafter(ends - 1)])
    given = torch.cat([ends.new_tensor([0, 0, 2, 3]).expand(len(angles), 4), angles[:, None]], dim=1)
    converted = ops.convert_boxes(given.to(device), "surefoot", target).cpu()
    assert RANGES[target](converted[:, 4]).all()
    if target.startswith("le"):
        assert (converted[:, 2] >= converted[:, 3]).all()
    back = ops.convert_boxes(converted.double(), target, "surefoot")
    assert_same_corners(ops.box_corners(back), ops.box_corners(given.double()), 50 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", RANGES)
def test_a_box_in_range_is_left_alone(name, boxes):
    boxes[:20, 2] = boxes[:20, 3]
    once = ops.convert_boxes(boxes.float(), "surefoot", name)
    assert torch.equal(ops.convert_boxes(once, name, name), once)


def test_upright_boxes(boxes):
    corners = ops.box_corners(boxes)
    upright = ops.convert_boxes(boxes, "surefoot", "xyxy")
    torch.testing.assert_close(upright, torch.cat([corners.amin(1), corners.amax(1)], dim=1))
    expected = torch.cat([box_convert(upright, "xyxy", "cxcywh"), torch.zeros(len(boxes), 1)], dim=1)
    torch.testing.assert_close(ops.convert_boxes(upright, "xyxy", "surefoot"), expected)
    assert torch.equal(ops.convert_boxes(upright, "xyxy", "xyxy"), upright)


def test_corners_come_back_as_their_box(boxes, device):
    found = ops.polygons_to_boxes(ops.box_corners(boxes.to(device)).flatten(1))
    torch.testing.assert_close(found.cpu(), ops.convert_boxes(boxes, "surefoot", "le90"))


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 9, 60])
@pytest.mark.parametrize("kind", ["random", "small grid", "thin and far"])
def test_polygons_get_the_least_area(kind, count, device):
    torch.manual_seed(count)
    polygons = 20 * torch.randn(150, count, 2)
    if kind == "small grid":  # Full of repeated and collinear vertices.
        polygons = torch.randint(4, polygons.shape).float()
    elif kind == "thin and far":
        polygons = polygons @ torch.tensor([[3.0, 4.0], [-0.04, 0.03]]) + 5000
    found = ops.polygons_to_boxes(polygons.to(device)).cpu().double()
    areas = found[:, 2] * found[:, 3]

    centred = (polygons - polygons[:, :1]).double()
    by_shapely = shapely.area(shapely.minimum_rotated_rectangle(shapely.multipoints(centred.numpy())))
    by_opencv = [math.prod(opencv_rectangle(vertices)[2:4]) for vertices in centred]
    for theirs in (by_shapely, by_opencv):
        assert ((areas - torch.as_tensor(theirs)).abs() <= 2e-6 * found[:, 2] ** 2).all()
    rectangles = shapely.convex_hull(shapely.multipoints(ops.box_corners(found).numpy()))
    assert shapely.distance(rectangles[:, None], shapely.points(polygons.numpy())).max() < 1e-3


@pytest.mark.parametrize("vertices", [[[0, 0], [4, 0], [1, 3], [2, 1]], [[0, 0], [5, 1], [4, 3], [-1, 2]]])
def test_vertex_order_changes_nothing(vertices, device):
    orders = torch.tensor(list(itertools.permutations(vertices)), dtype=torch.float32, device=device)
    found = ops.polygons_to_boxes(orders)
    torch.testing.assert_close(found, found[:1].expand_as(found))


@pytest.mark.parametrize(
    ("vertices", "expected"),
    [
        ([[2, 3]] * 4, [2, 3, 0, 0, 0]),
        ([[3, 4], [0, 0], [6, 8], [3, 4]], [3, 4, 10, 0, math.atan2(4, 3)]),
        ([[1, 0], [1, 4], [1, 4], [1, 0]], [1, 2, 4, 0, -math.pi / 2]),
    ],
)
def test_degenerate_polygons_have_a_box_and_a_finite_gradient(vertices, expected):
    polygon = torch.tensor(vertices, dtype=torch.float32, requires_grad=True)
    box = ops.polygons_to_boxes(polygon)
    torch.testing.assert_close(box, box.new_tensor(expected))
    assert torch.autograd.grad(box.sum(), polygon)[0].isfinite().all()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_vertex_that_is_not_finite_spoils_only_its_own_box(value, boxes):
    polygons = ops.box_corners(boxes[:2])
    polygons[0, 2, 1] = value
    assert ops.polygons_to_boxes(polygons).isfinite().all(1).tolist() == [False, True]


def convert_every_way(boxes):
    converted = [ops.convert_boxes(boxes, "surefoot", name) for name in (*ROTATED, "xyxy")]
    return [*converted, ops.polygons_to_boxes(ops.box_corners(boxes))]


def test_no_value_is_read(boxes):
    assert all(result.is_meta for result in convert_every_way(boxes.to("meta")))


@pytest.mark.gpu
def test_the_gpu_is_never_waited_for(boxes):
    on_gpu = boxes.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = convert_every_way(on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(results, convert_every_way(boxes), check_device=False)
