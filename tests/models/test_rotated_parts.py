"""The detectors' parts, each against a plain way of doing the same."""

import math

import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from surefoot import ops
from surefoot.models.layers import (
    FPN,
    AnchorGenerator,
    DeltaXYWHACoder,
    MaxIoUAssigner,
    MidpointOffsetCoder,
    RegionProposalNetwork,
    multiclass_nms,
)
from surefoot.models.layers._assigners import class_counts, random_sample
from surefoot.models.layers._coders import axis_aligned_around
from surefoot.models.layers._postprocessing import best_survivors, take
from tests.ops.specs.boxes import cuboids, scattered, upright

STRIDES = (4, 8, 16, 32, 64)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def levels_of(height, width, device="cpu"):
    sizes = [(-(-height // stride), -(-width // stride)) for stride in STRIDES]
    return [torch.randn(2, 4, *size, device=device, requires_grad=True) for size in sizes]


@pytest.mark.parametrize(
    "coder", [DeltaXYWHACoder(10, 5, 10), MidpointOffsetCoder()], ids=["turn", "midpoint"]
)
def test_decoding_undoes_encoding(coder):
    boxes, references = scattered(400), scattered(400)
    boxes[:8, 4] = torch.arange(-4, 4) * math.pi / 2
    boxes[8:12, 4] = torch.tensor([1e-6, -1e-6, math.pi / 4, -math.pi / 4])
    if isinstance(coder, MidpointOffsetCoder):
        references = axis_aligned_around(references)
    decoded = coder.decode(coder.encode(boxes, references), references)
    assert ops.box_iou_rotated(decoded, boxes, aligned=True).min() > 0.9999


def test_the_delta_coder_writes_detectron2s_deltas_from_an_upright_anchor():
    box, anchor = torch.tensor([60, 45, 80, 10, 0.5]), torch.tensor([50.0, 50, 40, 20, 0])
    assert_close(
        DeltaXYWHACoder().encode(box, anchor),
        torch.tensor([10 / 40, -5 / 20, math.log(2), -math.log(2), 0.5]),
    )


def test_anchors_go_by_level_row_column_and_shape():
    levels, generator = levels_of(96, 160), AnchorGenerator(32, angles=(0, 1))
    expected = [
        [column * stride, row * stride, w * stride / 4, h * stride / 4, angle]
        for maps, stride in zip(levels, STRIDES, strict=True)
        for row in range(maps.shape[2])
        for column in range(maps.shape[3])
        for w, h, angle in generator.base_anchors().tolist()
    ]
    assert generator(levels).tolist() == expected


def test_the_pyramid_is_torchvisions():
    ours, theirs = FPN([4] * 4, 6, extra_level=True), FeaturePyramidNetwork([4] * 4, 6, LastLevelMaxPool())
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.state_dict().values(), strict=True)))
    stages = levels_of(96, 160)[:4]
    assert_close(ours(stages), list(theirs(dict(enumerate(stages))).values()))


def test_predicting_at_some_anchors_equals_predicting_everywhere(device):
    rpn, levels = (
        RegionProposalNetwork(4, 1, AnchorGenerator(angles=(-1, 0, 1)), DeltaXYWHACoder()).to(device),
        levels_of(32, 96, device),
    )
    for parameter in rpn.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    cells, _ = rpn._grid(levels)
    first = torch.arange(len(cells.level), device=device) * 9
    rows = first + torch.randint(9, (2, len(first)), device=device)

    def with_gradients(predicted):
        return predicted, torch.autograd.grad(predicted.square().mean(), [*levels, *rpn.parameters()])

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = with_gradients(take(rpn._predict_everywhere(levels), rows))
    assert_close(with_gradients(rpn._predict_at(levels, cells, rows)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("positives", "negatives", "expected"),
    [(50, 40, (4, 16)), (2, 90, (2, 16)), (0, 90, (0, 16)), (9, 3, (4, 7)), (0, 0, (0, 0))],
)
def test_a_sample_holds_its_share_of_positives_and_no_row_twice(positives, negatives, expected, device):
    place = torch.arange(100, device=device).expand(200, -1)
    positive, negative = place < positives, place >= 100 - negatives
    sample = random_sample(positive, negative, torch.ones_like(place), 16, 0.25)
    assert {*zip(sample.positive.sum(1).tolist(), sample.filled.sum(1).tolist(), strict=True)} == {expected}
    assert take(positive, sample.rows)[sample.positive].all()
    assert take(negative, sample.rows)[sample.filled & ~sample.positive].all()
    assert len(sample.rows[0, sample.filled[0]].unique()) == expected[1]
    assert len(sample.rows[sample.filled].unique()) == positives + negatives  # Each has its turn.


def test_a_rare_class_is_drawn_as_often_as_a_common_one():
    labels = torch.tensor([0] * 200 + [2] * 10 + [-1] * 3).expand(1000, -1)
    sample = random_sample(labels >= 0, labels < -1, class_counts(labels, 3), 4, 0.25)
    assert 450 < (take(labels, sample.rows)[sample.positive] == 2).sum() < 550


@pytest.mark.parametrize(
    ("make", "nms"), [(upright, ops.nms_upright), (scattered, ops.nms_rotated), (cuboids, ops.nms_bev)]
)
@pytest.mark.parametrize("most", [5, 1000])
def test_nms_over_a_batch_is_nms_of_each_sample(make, nms, most, device):
    boxes, scores = make(3 * 80).view(3, 80, -1).to(device), torch.randn(3, 80, device=device).round()
    groups = torch.randint(3, (3, 80), device=device)
    alive = torch.rand(3, 80, device=device) < torch.tensor([[0.7], [0], [1]], device=device)
    boxes[~alive], scores[~alive] = math.nan, math.nan
    rows, real = best_survivors(boxes, scores, groups, alive, 0.2, most)
    for sample, own in enumerate(alive):
        kept = nms(boxes[sample, own], scores[sample, own], 0.2, groups=groups[sample, own], max_kept=most)
        assert_close(rows[sample, real[sample]], own.nonzero()[kept, 0])


@pytest.mark.parametrize("low_quality", [False, True])
def test_the_assigner_follows_the_iou_matrix(low_quality):
    boxes, anchors = scattered(6, 40.0), scattered(300, 40.0)
    index, positive, negative = MaxIoUAssigner(0.4, 0.2, low_quality)(boxes[None], anchors)
    iou = ops.box_iou_rotated(boxes, anchors)
    best, owner = iou.max(0)
    claimed = (iou == iou.amax(1, keepdim=True)).any(0) & low_quality
    assert torch.equal(positive[0], (best >= 0.4) | claimed) and positive.any()
    assert torch.equal(negative[0], (best < 0.2) & ~claimed)
    assert torch.equal(index[0, best >= 0.4], owner[best >= 0.4])


def test_a_proposal_network_at_another_stride_learns_its_box_and_skips_padding():
    rpn = RegionProposalNetwork(4, 1, AnchorGenerator(16, stride=8), DeltaXYWHACoder())
    levels = [torch.zeros(1, 4, 8, 8), torch.zeros(1, 4, 4, 4)]
    levels[0][0, :, 3, 5] = 3
    boxes, labels = torch.tensor([[[41.0, 25, 20, 14, 0.1], [math.nan] * 5]]), torch.tensor([[0, -1]])
    optimizer = torch.optim.Adam(rpn.parameters(), 0.01)
    for step in range(100):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / 100)
        optimizer.zero_grad()
        sum(rpn.losses(levels, boxes, labels, 32).values()).backward()
        optimizer.step()
    assert ops.box_iou_rotated(rpn(levels, 5).boxes[0, :1], boxes[0, :1]) > 0.8


def test_multiclass_nms_takes_narrow_dtypes():
    boxes = torch.tensor([[[0, 0, 9, 9], [1, 0, 9, 9], [1, 0, 9, 9]]]).expand(200, -1, -1).bfloat16()
    scores, labels = torch.tensor([0.5, 0.9, 0.7]).expand(200, -1), torch.tensor([0, 0, 2], dtype=torch.uint8)
    assert multiclass_nms(boxes, scores, labels, 0.5, 9).labels.tolist() == [[0, 2, -1]] * 200
