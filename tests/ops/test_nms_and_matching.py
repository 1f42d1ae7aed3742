"""NMS and matching must equal their definitions on the IoU matrix of the same device, exactly."""

import math

import pytest
import torch
import torchvision

from surefoot import deferred_checks, ops
from surefoot.errors import InputError
from surefoot.ops._boxes import reference
from tests.ops.specs.boxes import grid_anchors, scattered, upright


def clusters(count, size=20, field=None):
    centres = scattered(-(-count // size), field or 10.0 * math.sqrt(count))
    boxes = centres.repeat_interleave(size, 0)[:count] + torch.randn(count, 5) * torch.tensor(
        [3, 3, 1, 1, 0.1]
    )
    return boxes[torch.randperm(count)].abs()


def assert_greedy(boxes, scores, threshold, groups=None):
    suppresses = (ops.box_iou_rotated(boxes, boxes) > threshold).cpu()
    expected = reference.greedy(suppresses, scores.cpu(), None if groups is None else groups.cpu())
    kept = ops.nms_rotated(boxes, scores, threshold, groups=groups)
    assert kept.device == boxes.device
    assert kept.tolist() == expected.tolist()


def check_equal_scores_go_to_the_lower_index(device):
    boxes = torch.tensor([[0.0, 0, 4, 4, 1], [50, 0, 4, 4, 1]], device=device).repeat(20, 1)
    scores = torch.tensor([0.0, -0.0, -0.0, 0.0], device=device).repeat(10)
    assert ops.nms_rotated(boxes, scores, 0.5).tolist() == [0, 1]
    assert ops.nms_rotated(boxes, scores, 1.0).tolist() == list(range(40))


def check_an_iou_at_the_threshold_is_kept(device):
    boxes = torch.tensor([[15.0, 5, 30, 10, 0], [25, 5, 30, 10, 0], [15, 15, 30, 10, 0]], device=device)
    scores = torch.tensor([math.inf, 1, -math.inf], device=device)
    assert ops.nms_rotated(boxes, scores, 0.5).tolist() == [0, 1, 2]
    assert ops.nms_rotated(boxes, scores, 0.4999999).tolist() == [0, 2]
    assert ops.nms_rotated(boxes, scores, 0).tolist() == [0, 2]


def check_float16_does_not_overflow(device):
    boxes = torch.tensor([[0, 0, 60000, 60000], [0, 0, 60000, 50000], [0, 0, 300, 300]], device=device).half()
    assert ops.nms_upright(boxes, torch.ones(3, device=device).half(), 0.5).tolist() == [0, 2]


def check_groups_never_meet(device):
    boxes = torch.tensor([[-1e6, 1e6, 0.5, 0.25, 1]], device=device).repeat(6, 1)
    groups = torch.tensor([0, 2**32, -(2**63), 2**63 - 1, 2**32, 0], device=device)
    assert ops.nms_rotated(boxes, torch.ones(6, device=device), 0.1, groups=groups).tolist() == [0, 1, 2, 3]


def check_a_removed_box_removes_nothing(device):
    chain = torch.tensor([[3.0 * index, 0, 10, 10, 0] for index in range(70)], device=device)
    assert ops.nms_rotated(chain, -chain[:, 0], 0.5).tolist() == list(range(0, 70, 2))


def check_a_deferred_bad_box_is_harmless(device):
    boxes = torch.tensor([[0, 0, math.inf, 4, 0], [0, 0, 4, 4, 0], [0, 0, 4, 4, 0]], device=device)
    with pytest.raises(InputError, match=r"boxes\[0, 2\] is inf"), deferred_checks():
        kept = ops.nms_rotated(boxes, torch.ones(3, device=device), 0.5)
    assert kept.tolist() == [0, 1]


def check_matching_equals_the_matrix(device):
    torch.manual_seed(0)
    targets, anchors = scattered(10, 64.0).to(device), grid_anchors(8).to(device)
    assert_matches_matrix(targets, anchors)


def assert_matches_matrix(targets, anchors):
    expected = reference.matches_in(ops.box_iou_rotated(targets, anchors))
    matches = ops.match_rotated(targets, anchors)
    torch.testing.assert_close(tuple(matches), expected, rtol=0, atol=0, check_dtype=False)
    assert (matches.claimed_by >= 0).sum() > len(targets)  # So there were ties.


@pytest.mark.parametrize(
    "check",
    [
        check_equal_scores_go_to_the_lower_index,
        check_an_iou_at_the_threshold_is_kept,
        check_float16_does_not_overflow,
        check_groups_never_meet,
        check_a_removed_box_removes_nothing,
        check_a_deferred_bad_box_is_harmless,
        check_matching_equals_the_matrix,
    ],
)
def test_definition(check, anywhere):
    anywhere(check)


def check_sorted_by_place(count=70):
    from surefoot.ops._boxes import gpu_nms

    torch.manual_seed(0)
    boxes, scores, groups = clusters(count, 5), torch.rand(count), torch.randint(-1, 1, (count,))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu_nms, "_LEAST_TO_SORT_BY_PLACE", 0)
        kept = ops.nms_rotated(boxes, scores, 0.3, groups=groups)
    assert kept.tolist() == reference.nms_rotated(boxes, scores, 0.3, groups=groups).tolist()


def test_interpreted_nms_sorted_by_place(interpreter):
    from tests.ops.tester.compiler import compile_launch

    for launch in interpreter.run(check_sorted_by_place):
        assert compile_launch(launch, 90).asm["cubin"]


@pytest.mark.parametrize("count", [1023, 3000, 9000])
@pytest.mark.parametrize(("field", "threshold"), [(None, 0.5), (None, 0.05), (30.0, 0.7)])
def test_nms_equals_the_greedy_definition(count, field, threshold, device):
    torch.manual_seed(count)
    boxes, scores = clusters(count, field=field).to(device), (torch.randint(500, (count,)) / 500).to(device)
    assert_greedy(
        boxes, scores, threshold, torch.randint(-3, 3, (count,), device=device) if count > 3000 else None
    )
    if count > 3000 and device.type == "cuda":
        assert_greedy(boxes, scores, threshold)


def test_a_long_chain(device):
    chain = torch.tensor([3.0, 0, 0, 0, 0]) * torch.arange(20_000)[:, None] + torch.tensor([0, 0, 10, 10, 0])
    kept = ops.nms_rotated(chain.to(device), -chain[:, 0].to(device), 0.5)
    assert kept.tolist() == list(range(0, 20_000, 2))


def test_upright_nms_equals_torchvision(device):
    torch.manual_seed(0)
    boxes, scores = upright(2000, 500.0).round(), torch.randperm(2000).float()
    kept = ops.nms_upright(boxes.to(device), scores.to(device), 0.37123)
    assert kept.tolist() == torchvision.ops.nms(boxes, scores, 0.37123).tolist()


def test_matching_many_anchors_equals_the_matrix(device):
    torch.manual_seed(0)
    anchors = grid_anchors(64).to(device)
    targets = scattered(150, 512.0).to(device)
    assert_matches_matrix(targets, anchors)
    assert_matches_matrix(targets, anchors[torch.randperm(len(anchors))])


@pytest.mark.gpu
def test_a_million_boxes_need_little_memory():
    torch.manual_seed(0)
    boxes, scores = scattered(1_000_000, 30_000.0), torch.rand(1_000_000)
    on_gpu = boxes.cuda(), scores.cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kept = ops.nms_rotated(*on_gpu, 0.3)
    assert torch.cuda.max_memory_allocated() - before < 200e6
    # The CPU works in float64, so a pair within rounding of the threshold may fall the other way.
    assert len(set(kept.tolist()) ^ set(ops.nms_rotated(boxes, scores, 0.3).tolist())) <= 6
