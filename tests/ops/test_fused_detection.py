"""The GPU's fused steps of a detector equal the plain ones, which define them and run on the CPU."""

import math

import pytest
import torch

from surefoot import InputError
from surefoot.models.layers import (
    AnchorGenerator,
    DeltaXYWHACoder,
    MidpointOffsetCoder,
    RegionProposalNetwork,
)
from surefoot.models.layers._postprocessing import best_survivors, take
from surefoot.models.layers._soft_labels import Candidates, best_candidates, loss_sums
from surefoot.ops._boxes.batched import fused_survivors
from surefoot.ops._proposals import corrected_boxes
from surefoot.ops._soft_labels import assign_soft_labels, fused_candidates, fused_sums
from tests.ops.specs import soft_labels
from tests.ops.test_nms_and_matching import clusters


def check_survivors(device, count=20, most=12):
    torch.manual_seed(0)
    boxes = clusters(2 * count, 4, 3.0 * math.sqrt(count)).view(2, count, 5)
    scores, groups = torch.randint(-3, 4, (2, count)) / 2, torch.randint(3, (count,))
    valid = torch.rand(2, count) < torch.tensor([[0.9], [0.3]])
    boxes[~valid], scores[~valid] = math.nan, math.nan
    inputs = [each.to(device) for each in (boxes, scores, groups, valid)]
    rows, real = (each.cpu() for each in fused_survivors(*inputs, 0.3, most))
    expected, expected_real = best_survivors(boxes, scores, groups, valid, 0.3, most)
    assert real.equal(expected_real) and rows.equal(expected * real) and not real.all()


def check_a_valid_nan_is_named(device):
    boxes, scores = torch.ones(2, 2, 4, device=device), torch.ones(2, 2, device=device)
    scores[1, 0] = math.nan
    with pytest.raises(InputError, match=r"scores\[2\] is nan"):
        fused_survivors(boxes, scores, torch.arange(2, device=device), scores != 0, 0.5, 2)


def check_candidates(device, coder=None, dtype=torch.float16, sizes=((5, 7), (3, 4)), count=40, batch=1):
    torch.manual_seed(0)
    anchors = AnchorGenerator(16, angles=(0.0,) if coder is None else (0.5,))
    rpn = RegionProposalNetwork(4, 2, anchors, coder or MidpointOffsetCoder(), axis_aligned=coder is None)
    levels = [torch.empty(batch, 4, *size) for size in sizes]
    predicted = torch.randn(batch, 3 * sum(h * w for h, w in sizes), 1 + rpn.coder.size)
    predicted[:, ::2, 0].round_()  # Ties, with zeros of both signs.
    predicted[:, 0, :3:2], predicted[:, 1, 0], predicted[:, 1, 3:5] = math.nan, 9, -99
    predicted = predicted.to(dtype)
    expected = rpn._candidates(predicted, levels, count)
    found = [each.cpu() for each in rpn.to(device)._fused_candidates(predicted.to(device), levels, count)]
    for sample in range(batch):  # Within a level they come by index, not by score.
        order = found[2][sample].argsort(descending=True, stable=True)
        order = order[found[3][sample][order].argsort(stable=True)]
        for ours, right in zip(found, expected, strict=True):
            pair = map(any_spelling, (ours[sample][order], right[sample]))
            torch.testing.assert_close(*pair, rtol=1e-4, atol=5e-3, equal_nan=True)
    assert not (found[0][..., 4].abs() > math.pi / 2).any()


def any_spelling(boxes):
    """Rounding may take an angle to the other end of its range, or turn a square by a quarter."""
    if boxes.ndim == 1:
        return boxes
    excess, doubled = boxes[:, 2:3] - boxes[:, 3:4], 2 * boxes[:, 4:]
    return torch.cat([boxes[:, :4], excess * doubled.cos(), excess * doubled.sin()], 1)


def check_corrected_boxes(device):
    torch.manual_seed(0)
    deltas, labels = 5 * torch.randn(2, 9, 3, 5), torch.randint(3, (2, 9, 2))
    proposals = clusters(18).view(2, 9, 5)
    expected = DeltaXYWHACoder(10, 5, 8).decode(
        deltas.take_along_dim(labels[..., None], 2), proposals[:, :, None]
    )
    found = corrected_boxes(deltas.to(device), labels.to(device), proposals.to(device), [10.0, 5.0, 8.0])
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-5, atol=1e-4)


def check_soft_label_losses(device, width=5, exponential=True, dtype=torch.float32, **sizes):
    torch.manual_seed(0)
    call = soft_labels.scene(width, exponential, **sizes)
    (logits, raw, boxes, labels), grid = call.args[:4], call.args[4:]
    logits, raw = (each.to(dtype).requires_grad_() for each in (logits, raw))
    given = [logits, raw, boxes, labels, *assign_soft_labels(logits, raw, boxes, labels, *grid)]
    found = []
    for function, place in ((fused_sums, device), (loss_sums, "cpu")):
        sums = function(*(each.to(place) for each in given), *grid).cpu()
        found.append([sums, *torch.autograd.grad(sums[0] + 3 * sums[1], (logits, raw))])
    assert found[1][2].count_nonzero() > 10
    torch.testing.assert_close(*found, rtol=max(1e-4, torch.finfo(dtype).eps), atol=2e-5)
    raw.data[0, 0, 1] = math.inf
    assert fused_sums(*(each.to(device) for each in given), *grid)[1].isnan()


def check_generalised_iou_loss(device):
    check_soft_label_losses(device, 4, False)


def check_best_pairs(device, width=5, dtype=torch.float16, most=9, **sizes):
    torch.manual_seed(0)
    logits, raw, _, _, size, exponential = soft_labels.scene(width, width == 5, **sizes).args
    logits, raw, most = (logits - 2).to(dtype), raw.to(dtype), min(most, logits[0].numel())
    every = best_candidates(logits, raw, logits[0].numel(), size, exponential, 0.6)
    with pytest.MonkeyPatch.context() as patch:
        if device == "cpu":  # The interpreter is slow.
            patch.setattr("surefoot.ops._proposals.gpu_select._CHUNKS", 2)
        found = fused_candidates(logits.to(device), raw.to(device), most, *size, exponential, 0.6)
    found = Candidates(*(each.cpu() for each in found))
    torch.testing.assert_close(found.scores.sort(descending=True).values, every.scores[:, :most])
    pairs = [each.points * logits.shape[2] + each.labels for each in (every, found)]
    rows = pairs[0].argsort().gather(1, pairs[1])
    for ours, right in zip(found, every, strict=True):
        both = [each.flatten(0, 1) for each in (ours, take(right, rows))]
        torch.testing.assert_close(*(map(any_spelling, both) if width == 5 else both), rtol=1e-4, atol=5e-3)


def check_sorting(device, count=70, fan=2):
    from surefoot.ops._boxes import gpu_sort

    keys = torch.randint(-9, 9, (1, 2, count)) << 59
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu_sort, "_FAN", fan)
        patch.setattr(gpu_sort, "_FIRST_RUN", 32 if fan == 2 else 64)
        order, places = (each[0].cpu() for each in gpu_sort.sort_rows(keys.to(device)))
    assert order.equal((keys[0].argsort(stable=True) + torch.tensor([[0], [count]])).flatten())
    assert places.equal(order.argsort())


def check_every_kernel(device):
    check_survivors(device, 6)
    check_candidates(device, sizes=((3, 2),), count=7)
    check_corrected_boxes(device)
    check_soft_label_losses(device)
    check_best_pairs(device)


@pytest.mark.parametrize(
    "check",
    [
        *(
            check_survivors,
            check_a_valid_nan_is_named,
            check_candidates,
            check_corrected_boxes,
            check_sorting,
        ),
        *(check_soft_label_losses, check_generalised_iou_loss, check_best_pairs),
    ],
)
def test_interpreted(check, interpreter):
    interpreter.run(check, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("count", [20, 2048, 9000])
def test_survivors_on_a_gpu(count):
    check_survivors("cuda", count, count // 2)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 1024, 30_001, 2**17 + 1])
def test_sorting_on_a_gpu(count):
    check_sorting("cuda", count, 8)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("coder", [None, DeltaXYWHACoder(2, 3, 4)], ids=["midpoints", "deltas"])
def test_candidates_on_a_gpu(coder, dtype):
    check_candidates("cuda", coder, dtype, ((201, 150), (101, 75), (51, 38), (26, 19)), 2000, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [4, 5])
def test_rtmdets_losses_and_candidates_on_a_gpu(width, dtype):
    sizes = {"size": (9, 13), "classes": 19, "count": 60}
    for exponential in (False, True):
        check_soft_label_losses("cuda", width, exponential, dtype, **sizes)
    check_best_pairs("cuda", width, dtype, 5000, **sizes)


@pytest.mark.gpu
def test_the_rest_on_a_gpu():
    check_corrected_boxes("cuda")
    check_a_valid_nan_is_named("cuda")
