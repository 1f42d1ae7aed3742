"""mmcv's own Python functions for boxes, over our adapters."""

import math

import pytest
import torch
import torchvision
from torch.testing import assert_close

from surefoot import InputError
from surefoot.ops._boxes import reference


def upright(count, device="cpu"):
    """With whole corners, so that many overlaps are exactly at a threshold."""
    corners = torch.randint(30, (count, 2))
    return torch.cat([corners, corners + torch.randint(1, 20, (count, 2))], 1).to(device, torch.float32)


def rotated(count):
    return torch.rand(count, 5) * torch.tensor([30, 30, 15, 15, 6]) + torch.tensor([0, 0, 2, 2, -3])


def cuboids(count):
    return torch.rand(count, 7) * torch.tensor([9, 9, 2, 4, 4, 2, 6]) + 0.5


def flipped(boxes):
    return boxes * boxes.new_tensor([1, 1, 1, 1, -1])


@pytest.mark.parametrize("offset", [0, 1])
def test_nms_takes_an_inverted_box_to_be_empty(mmcv, device, offset):
    boxes, scores = upright(150), torch.rand(150)
    boxes[::9, 2] -= 25
    expected = torchvision.ops.nms(boxes + torch.tensor([0, 0, offset, offset]), scores, 0.5)
    assert mmcv.nms(boxes.to(device), scores.to(device), 0.5, offset)[1].tolist() == expected.tolist()
    assert mmcv.nms(boxes[:0].to(device), scores[:0].to(device), 0.5)[0].shape == (0, 5)


@pytest.mark.parametrize(
    ("method", "lowered"), [("naive", []), ("linear", [0.4]), ("gaussian", [0.8 * math.exp(-0.25 / 0.5)])]
)
def test_soft_nms_lowers_scores_from_the_threshold_itself(mmcv, device, method, lowered):
    boxes = torch.tensor([[0.0, 0, 4, 2], [9, 9, 11, 11], [0, 0, 4, 4], [20, 20, 21, 21]], device=device)
    scores = torch.tensor([0.8, 0.6, 0.9, 1e-4], device=device)
    found, kept = mmcv.soft_nms(boxes, scores, 0.5, method=method)
    assert kept.tolist() == [2, 1, 0][: 2 + len(lowered)]
    assert_close(found, torch.column_stack([boxes[kept], boxes.new_tensor([0.9, 0.6, *lowered])]))
    assert scores[0] == 0.8


def test_nms_match_groups_each_box_under_the_one_that_removes_it(mmcv):
    rows = torch.tensor([[0, 0, 4, 2, 0.8], [9, 9, 11, 11, 0.6], [0, 0, 4, 4, 0.9]])
    assert [group.tolist() for group in mmcv.nms_match(rows, 0.5)] == [[2, 0], [1]]


def test_rotated_nms_ignores_labels_as_mmcv_does(mmcv, device):
    boxes, scores, labels = rotated(80), torch.rand(80), torch.arange(80, device=device)
    expected = reference.nms_rotated(boxes, scores, 0.3).tolist()
    boxes, scores = boxes.to(device), scores.to(device)
    assert mmcv.nms_rotated(boxes, scores, 0.3, labels)[1].tolist() == expected
    assert mmcv.nms_rotated(flipped(boxes), scores, 0.3, clockwise=False)[1].tolist() == expected


def test_3d_nms_and_overlap_are_seen_from_above(mmcv, device):
    boxes, scores = cuboids(60), torch.rand(60)
    footprints, given = boxes[:, [0, 1, 3, 4, 6]], (boxes.to(device), scores.to(device), 0.2)
    assert mmcv.nms3d(*given).tolist() == reference.nms_rotated(footprints, scores, 0.2).tolist()
    footprints[:, 4] = 0
    assert mmcv.nms3d_normal(*given).tolist() == reference.nms_rotated(footprints, scores, 0.2).tolist()
    found = mmcv.boxes_iou3d(given[0], given[0][:9]).cpu()
    assert_close(found, reference.box_iou_3d(boxes, boxes[:9]).float())


@pytest.mark.parametrize("mode", ["iou", "iof"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_rotated_iou(mmcv, device, mode, dtype):
    a, b = rotated(7).to(dtype), rotated(9).to(dtype)
    expected = reference.box_iou_rotated(a, b, mode=mode).to(device, dtype)
    a, b = a.to(device), b.to(device)
    assert_close(mmcv.box_iou_rotated(a, b, mode), expected)
    assert_close(mmcv.box_iou_rotated(a, b[:7], mode, aligned=True), expected.diagonal())
    assert_close(mmcv.box_iou_rotated(torch.cat([a, a[:, :1]], 1), b, mode), expected)  # With scores.
    assert mmcv.box_iou_rotated(a[:0], b).shape == (0, 9)


def test_a_negative_side_overlaps_nothing_and_nan_is_named(mmcv, device):
    boxes = torch.tensor([[5.0, 5, 4, 4, 0], [5, 5, -4, 4, 0]], device=device)
    assert mmcv.box_iou_rotated(boxes, boxes).tolist() == [[1, 0], [0, 0]]
    boxes[1, 3] = math.nan
    with pytest.raises(InputError, match=r"boxes2\[1, 3\] is nan"):
        mmcv.box_iou_rotated(boxes[:1], boxes)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_upright_iou(mmcv, device, offset, dtype):
    a, b, wider = upright(8, device), upright(11, device), torch.tensor([0, 0, offset, offset], device=device)
    expected = torchvision.ops.box_iou(a + wider, b + wider).to(dtype)
    a, b = a.to(dtype), b.to(dtype)
    assert_close(mmcv.bbox_overlaps(a, b, offset=offset), expected)
    assert_close(mmcv.bbox_overlaps(a, b[:8], aligned=True, offset=offset), expected.diagonal())
    halves = a.new_tensor([[0, 0, 4, 4], [1, 1, 1, 1]]), a.new_tensor([[0, 0, 4, 2]])
    assert mmcv.bbox_overlaps(*halves, mode="iof").tolist() == [[0.5], [0]]


def test_differentiable_iou_and_its_gradient(mmcv, device):
    a, b = rotated(200).double().requires_grad_(), rotated(200).double()
    expected = reference.box_iou_rotated(a, b, aligned=True)
    found = mmcv.diff_iou_rotated_2d(a[None].to(device), b[None].to(device))[0].cpu()
    assert_close(found, expected, atol=1e-6, rtol=0)
    assert_close(*(torch.autograd.grad(iou.sum(), a) for iou in (found, expected)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("turn", [0, math.pi, 1e-3])
def test_differentiable_iou_of_boxes_that_coincide(mmcv, device, turn):
    a = rotated(300).double()
    b = a + torch.tensor([0, 0, 0, 0, turn], dtype=a.dtype)
    found = mmcv.diff_iou_rotated_2d(a[None].to(device), b[None].to(device))[0].cpu()
    assert_close(found, reference.box_iou_rotated(a, b, aligned=True), atol=1e-4, rtol=0)


def test_any_other_operator_imports_and_says_that_it_is_absent(mmcv):
    with pytest.raises(
        NotImplementedError, match=r"mmcv\._ext\.tin_shift_forward is not provided by Surefoot"
    ):
        mmcv.tin_shift(torch.rand(1, 2, 2, 1), torch.zeros(1, 2).int())
