"""Models written from public names alone, and the mistakes that their authors will make."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from surefoot import InputError
from surefoot.models import layers
from tests.models.pillars import RANGE, scene, tiny

CAR = (3.9, 1.6, 1.56, -1.0)


def anchors(size=(4, 6)):
    return layers.AnchorGenerator3D([CAR], (0, 0), 0.5, size)


def test_the_public_parts_make_pointpillars():
    whole, (points, boxes, labels) = tiny(1), scene(classes=1)
    torch.manual_seed(0)
    encoder = layers.PillarEncoder(RANGE, 0.16, 8, max_points=4)
    backbone = layers.SECONDBackbone(8, (8, 16, 32), (1, 0, 0), 16)
    generator = layers.AnchorGenerator3D([CAR], RANGE[:2], 0.32, [side // 2 for side in encoder.size])
    head = layers.Anchor3DHead(backbone.out_channels, generator)
    parts = nn.Sequential(encoder, backbone, head)
    boxes[labels < 0] = torch.nan
    assert_close(head.losses(parts(points), boxes, labels), whole(points, boxes, labels), rtol=0, atol=0)
    found = head.detect(parts.eval()(list(points)), score_threshold=0)
    assert_close(found, whole.eval()(points, score_threshold=0), rtol=0, atol=0)
    assert (found.labels == 0).any()


def head_losses(labels):
    head = layers.Anchor3DHead(2, anchors())
    return head.losses(head(torch.zeros(1, 2, 4, 6)), torch.ones(1, 1, 7), torch.tensor(labels))


def maps(*sizes):
    return [torch.zeros(1, 2, *size) for size in sizes]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layers.Anchor3DHead(2, anchors((6, 4)))(*maps((4, 6))), r"must have shape \(B, 2, 6, 4\)"),
        (lambda: head_losses([[1]]), r"Anchor3DHead: labels\[0, 0\] is 1"),
        (lambda: layers.AnchorGenerator3D([], (0, 0), 0.5, (4, 4)), "a row for each class"),
        (lambda: layers.AnchorGenerator3D([CAR], RANGE, 0.5, (4, 4)), r"origin is .* must be \(x, y\)"),
        (lambda: layers.PillarEncoder(RANGE, 0.16)(torch.zeros(1, 9, 3)), r"must have shape \(B, P, 4\)"),
        (lambda: layers.PillarEncoder(RANGE, 0), "pillar_size is 0"),
        (lambda: layers.SECONDBackbone(2, (2, 2), (1,)), "a count for each"),
        (lambda: layers.SECONDBackbone(2, (2, 2), (0, 0))(*maps((4, 6))), "multiples of 4"),
        (lambda: layers.FPN([2, 2], 2)(maps((4, 6), (3, 2))), r"(?s)sizes \[\(4, 6\), \(3, 2\)\].*Pad"),
        (lambda: layers.FPN([2, 2], 2)(maps((4, 6))), "must be 2 maps"),
        (lambda: layers.AnchorGenerator()(maps((8, 8), (2, 2))), "each half as large"),
        (lambda: layers.AnchorGenerator(ratios=()), "at least one ratio"),
        (lambda: layers.MaxIoUAssigner(0.3, 0.7), "no less than negative_iou"),
        (lambda: layers.FCNHead(2, 2, 2, dropout=1), "dropout is 1"),
        (lambda: layers.multiclass_nms(torch.ones(1, 2, 6), None, None, 0.5, 9), "4, 5, 7 or 9 wide"),
        (lambda: layers.create_backbone("test_vit", dilated=True), "test_vit cannot be dilated"),
        (lambda: layers.create_backbone("resnet18", choices=["resnet34"]), "Choose from: resnet34"),
        (lambda: layers.create_backbone(dilated=True, freeze=True), "False for a dilated backbone"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
