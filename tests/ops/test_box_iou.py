"""Rotated IoU against known answers and shapely. `anywhere` runs a check on each kind of kernel."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch

from surefoot import ops
from surefoot.ops._boxes import reference
from tests.ops.specs.boxes import cuboids, scattered

CASES = json.loads(Path(__file__).with_name("rotated_iou.json").read_text())


def shapely_iou(a, b):
    shapely = pytest.importorskip("shapely")
    a, b = a.double().cpu(), b.double().cpu()
    signs = torch.tensor([[1, 1], [-1, 1], [-1, -1], [1, -1]])

    def polygons(boxes):
        offsets = torch.view_as_complex(signs * boxes[:, None, 2:4] / 2) * torch.exp(1j * boxes[:, 4:])
        return shapely.polygons((torch.view_as_real(offsets) + (boxes - a)[:, None, :2]).numpy())

    # Snapping to a fine grid makes shapely itself reliable on edges that nearly coincide.
    shared = torch.from_numpy(shapely.area(shapely.intersection(polygons(a), polygons(b), grid_size=1e-10)))
    return shared / (a[:, 2] * a[:, 3] + b[:, 2] * b[:, 3] - shared)


def assert_within(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual.double().cpu(), expected.double().cpu(), rtol=0, atol=tolerance)


def both_ways(a, b):
    return torch.stack([ops.box_iou_rotated(a, b, aligned=True), ops.box_iou_rotated(b, a, aligned=True)])


def awkward_pairs(count):
    """Pairs that differ, in each number, by nothing, by a rounding error or by a lot."""
    torch.manual_seed(0)
    a = scattered(count, 4000.0)
    a[:, 2:4] = 10 ** (torch.rand(count, 2) * 2)
    a[: count // 4, 4] = torch.randint(-4, 5, (count // 4,)) * math.pi / 4
    change = torch.randn(count, 5) * 10.0 ** torch.randint(-9, 1, (count, 5))
    b = a + change * torch.tensor([9.0, 9, 9, 9, 1])
    b[:, 2:4] = b[:, 2:4].abs() + 0.01 * (torch.rand(count, 1) < 0.5)
    b[:, 4] += torch.randint(-2, 3, (count,)) * math.pi / 2
    return a, b


def test_the_reference_equals_shapely():
    a, b = awkward_pairs(3000)
    assert_within(reference.box_iou_rotated(a, b, aligned=True), shapely_iou(a, b), 1e-8)


def check_known_cases(device):
    a, b = (torch.tensor([case[key] for case in CASES], device=device) for key in "ab")
    expected = torch.tensor([case["iou"] for case in CASES], dtype=torch.float64)
    assert_within(both_ways(a, b), expected.expand(2, -1))
    some = slice(None, None, 1 if device == "cuda" else 8)
    assert_within(ops.box_iou_rotated(a[some], b[some]).diagonal(), expected[some])
    assert_within(ops.box_iou_rotated(b[some], a[some]).diagonal(), expected[some])


def check_awkward_pairs(device):
    a, b = (boxes.to(device) for boxes in awkward_pairs(5000))
    iou = both_ways(a, b)
    assert ((iou >= 0) & (iou <= 1)).all()
    assert_within(iou, reference.box_iou_rotated(a, b, aligned=True).expand(2, -1))


def check_other_spellings_of_a_box(device):
    a, b = (boxes.double().to(device) for boxes in awkward_pairs(1000))
    expected = both_ways(a, b)
    turn, shift = a.new_tensor([0, 0, 0, 0, math.pi]), a.new_tensor([-5000.25, 1e6, 0, 0, 0])
    for other in (
        both_ways(a + turn, b),
        both_ways(a[:, [0, 1, 3, 2, 4]] + turn / 2, b),
        both_ways(a + shift, b + shift),
    ):
        assert_within(other, expected, 1e-8)


def check_thin_boxes_against_themselves(device):
    torch.manual_seed(0)
    a = scattered(1000, 1000.0).to(device)
    a[:, 3] = a[:, 2] / 1e4
    assert (both_ways(a, a) == 1).all()
    turn = a.new_tensor([0, 0, 0, 0, math.pi])
    for b in (a + turn, a[:, [0, 1, 3, 2, 4]] + turn / 2):
        assert_within(both_ways(a, b), reference.box_iou_rotated(a, b, aligned=True).expand(2, -1))


def check_upright_boxes_are_rounded_once(device):
    torch.manual_seed(0)
    a, b = (
        torch.randint(1, 30, (2000, 5), device=device) * torch.tensor([1.0, 1, 2, 2, 0], device=device)
        for _ in "ab"
    )
    extent = torch.minimum(a[:, :2] + a[:, 2:4] / 2, b[:, :2] + b[:, 2:4] / 2)
    shared = (extent - torch.maximum(a[:, :2] - a[:, 2:4] / 2, b[:, :2] - b[:, 2:4] / 2)).clamp(min=0).prod(1)
    assert torch.equal(both_ways(a, b)[0], shared / (a[:, 2:4].prod(1) + b[:, 2:4].prod(1) - shared))


def check_extreme_values_stay_in_range(device):
    torch.manual_seed(0)
    values = torch.tensor([0, 1e-44, 1e-30, 1e-12, 1, 7, 1e12, 1e30, 3e38], device=device)
    a, b = values[torch.randint(9, (2, 1500, 5))]
    iou = torch.cat([both_ways(a, b), both_ways(a, a)])
    assert ((iou >= 0) & (iou <= 1)).all()


def check_gradients_of_identical_and_touching_boxes(device):
    a = torch.tensor([[3, 4, 5, 2, 0.7], [0, 0, 2, 2, 0], [0, 0, 2, 2, 0], [1, 1, 0, 0, 0]], device=device)
    b = torch.tensor([[3, 4, 5, 2, 0.7], [2, 0, 2, 2, 0], [2, 2, 2, 2, 0], [1, 1, 0, 0, 0]], device=device)
    tall = [torch.cat([box[:, :2], box[:, :1], box[:, 2:4], box[:, 2:3], box[:, 4:]], 1) for box in (a, b)]
    for function, pair in ((ops.box_iou_rotated, (a, b)), (ops.box_iou_3d, tall)):
        pair = [boxes.clone().requires_grad_() for boxes in pair]
        iou = function(*pair, aligned=True)
        assert iou.tolist() == [1, 0, 0, 0]
        assert_within(torch.stack(torch.autograd.grad(iou.sum(), pair)), torch.zeros(2, *pair[0].shape), 1e-7)

    pair = [boxes.to(device).requires_grad_() for boxes in awkward_pairs(1000)]
    assert torch.stack(torch.autograd.grad(both_ways(*pair).sum(), pair)).isfinite().all()


def check_sparse_and_dense_rows_agree_with_pairs(device):
    torch.manual_seed(0)
    a, b = (
        torch.cat([scattered(40, 600.0), scattered(30, 5.0)]),
        torch.cat([scattered(127, 600.0), scattered(4, 5.0)]),
    )
    a, b = a.to(device), b.to(device)
    small = ops.box_iou_rotated(a[-10:], b[-40:])
    with pytest.MonkeyPatch.context() as patch:
        if "surefoot.ops._boxes.gpu_iou" in sys.modules:  # Give so small a matrix the tiles of a large one.
            patch.setattr("surefoot.ops._boxes.gpu_iou._PROGRAMS_WANTED", 1)
            patch.setattr("surefoot.ops._boxes.gpu_iou._MOST_SMALL_TILES", 0)
        matrix = ops.box_iou_rotated(a, b)
    pairs = ops.box_iou_rotated(a.repeat_interleave(len(b), 0), b.repeat(len(a), 1), aligned=True)
    assert torch.equal(matrix.flatten(), pairs) and torch.equal(matrix[-10:, -40:], small)


@pytest.mark.parametrize(
    "check",
    [
        check_known_cases,
        check_awkward_pairs,
        check_sparse_and_dense_rows_agree_with_pairs,
        check_other_spellings_of_a_box,
        check_thin_boxes_against_themselves,
        check_upright_boxes_are_rounded_once,
        check_extreme_values_stay_in_range,
        check_gradients_of_identical_and_touching_boxes,
    ],
)
def test_overlap(check, anywhere):
    anywhere(check)


@pytest.mark.parametrize(("function", "make"), [(ops.box_iou_rotated, scattered), (ops.box_iou_3d, cuboids)])
def test_the_loss_pulls_boxes_onto_their_targets(function, make, device):
    torch.manual_seed(0)
    targets = make(50).to(device)
    offsets = (0.25 * torch.randn_like(targets)).requires_grad_()
    optimizer = torch.optim.Adam([offsets], 0.01)
    for _ in range(150):
        iou = function(targets + offsets, targets, aligned=True)
        optimizer.zero_grad()
        (-iou.clamp_(min=1e-6).log()).sum().backward()
        optimizer.step()
    assert iou.mean() > 0.97


def test_half_precision_boxes_do_not_overflow(device):
    a = torch.tensor([[30000, 30000, 4096, 4096, 0], [30000, 30000, 4096, 2048, 0]], device=device).half()
    assert ops.box_iou_rotated(a, a.float()).tolist() == [[1, 0.5], [0.5, 1]]


def test_many_rows_and_one_column(device):
    torch.manual_seed(0)
    a, b = scattered(300_000).to(device), scattered(1).to(device)
    assert torch.equal(ops.box_iou_rotated(a, b)[:, 0], ops.box_iou_rotated(a, b.expand_as(a), aligned=True))


def test_a_result_too_large_is_an_ordinary_error(device):
    boxes = scattered(1).to(device)
    with pytest.raises(RuntimeError, match=r"out of memory|can't allocate memory"):
        ops.box_iou_rotated(boxes.expand(10**7, 5), boxes.expand(10**7, 5))
    assert ops.box_iou_rotated(boxes, boxes).item() == 1
