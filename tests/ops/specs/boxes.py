import math

import torch

from surefoot import ops
from surefoot.ops._boxes import reference
from surefoot.ops._boxes.labels import checked_labels
from tests.ops.tester.spec import Call, OpSpec


def scattered(count, field=100.0, sides=(8, 64)):
    centres, sizes = torch.rand(count, 2) * field, sides[0] + torch.rand(count, 2) * (sides[1] - sides[0])
    return torch.cat([centres, sizes, (torch.rand(count, 1) - 0.5) * 4 * math.pi], 1)


def batch_of(samples, count, field=100.0):
    return scattered(samples * count, field, (30, 40)).view(samples, count, 5)


def cuboids(count, field=60.0):
    flat = scattered(count, field)
    return torch.cat(
        [flat[:, :2], torch.rand(count, 1) * 4, flat[:, 2:4], 1 + torch.rand(count, 1) * 4, flat[:, 4:]], 1
    )


def upright(count, field=100.0):
    flat = scattered(count, field)
    return torch.cat([flat[:, :2], flat[:, :2] + flat[:, 2:4]], 1)


def grid_anchors(cells, stride=8):
    """Nine upright anchors a cell. Those that lie inside a larger target tie exactly."""
    centres = torch.cartesian_prod(*[torch.arange(cells) * float(stride)] * 2).flip(1)
    shapes = torch.tensor([[w, h, 0] for w in (8, 16, 32) for h in (8, 16, 32)], dtype=torch.float32)
    return torch.cat([centres.repeat_interleave(9, 0), shapes.repeat(len(centres), 1)], 1)


def spoiled(boxes, row, column, value):
    boxes[row, column] = value
    return boxes


def tracked(make, count):
    return make(count, 30.0).requires_grad_()


def overlap_spec(function, definition, make, side):
    return OpSpec(
        function,
        definition,
        samples={
            "aligned": lambda: Call(tracked(make, 6), tracked(make, 6), aligned=True),
            "aligned iof": lambda: Call(tracked(make, 150), tracked(make, 150), aligned=True, mode="iof"),
            "aligned, some apart": lambda: Call(make(150).requires_grad_(), make(150), aligned=True),
            "matrix": lambda: Call(make(5), make(131)),
            "matrix iof": lambda: Call(make(3), make(20), mode="iof"),
            "mostly apart": lambda: Call(make(12, 1000.0), make(9)),
            "no area": lambda: Call(
                spoiled(make(3, 5.0), 1, side, 0), spoiled(make(4, 5.0), 2, side + 1, 0), mode="iof"
            ),
            "no rows": lambda: Call(make(0), make(3)),
            "no columns": lambda: Call(make(3), make(0)),
            "no pairs": lambda: Call(tracked(make, 0), tracked(make, 0), aligned=True),
        },
        errors={
            "nan": (
                lambda: Call(spoiled(make(4), 3, 1, math.nan), make(2)),
                r"a\[3, 1\] is nan.*row 3 must be finite",
            ),
            "infinite angle": (
                lambda: Call(make(2), spoiled(make(200), 130, -1, math.inf)),
                r"b\[130, \d\] is inf",
            ),
            "negative side": (
                lambda: Call(make(2), spoiled(make(2), 0, side, -2), aligned=True),
                "is -2.*0 or more",
            ),
            "bad beside nothing": (
                lambda: Call(make(0), spoiled(make(2), 1, 0, -math.inf)),
                r"b\[1, 0\] is -inf",
            ),
            "width": (lambda: Call(make(2), upright(2)), r"b has shape \(2, 4\)"),
            "lengths": (lambda: Call(make(2), make(3), aligned=True), r"must have shape \(2, \d\)"),
            "mode": (lambda: Call(make(2), make(2), mode="giou"), "mode is 'giou'"),
        },
        other_variants=("matrix",),
    )


def nms_spec(function, make, as_rotated):
    def definition(boxes, *arguments, **options):
        return reference.nms_rotated(as_rotated(boxes), *arguments, **options)

    def call(count, threshold, field=100.0, **options):
        return Call(make(count, field), torch.randint(20, (count,)) / 20, threshold, **options)

    return OpSpec(
        function,
        definition,
        samples={
            "typical": lambda: call(12, 0.2, 40.0),
            "groups": lambda: call(40, 0.1, groups=torch.randint(-1, 2, (40,)) * 2**40, max_kept=15),
            "one box": lambda: call(1, 0.0),
            "no boxes": lambda: call(0, 0.5, groups=torch.zeros(0, dtype=torch.uint8)),
        },
        errors={
            "box": (
                lambda: Call(spoiled(make(3), 2, 0, math.nan), torch.rand(3), 0.5),
                r"boxes\[2, 0\] is nan",
            ),
            "side": (
                lambda: Call(spoiled(make(3), 1, 3, -500), torch.rand(3), 0.5),
                r"boxes\[1, 3\] is -500",
            ),
            "score": (lambda: Call(make(3), torch.tensor([0, math.nan, 1]), 0.5), r"scores\[1\] is nan"),
            "scores": (lambda: Call(make(3), torch.rand(4), 0.5), r"scores has shape \(4,\)"),
            "groups": (lambda: call(3, 0.5, groups=torch.rand(3)), "groups is torch.float32"),
            "threshold": (lambda: call(3, 50), "iou_threshold is 50"),
            "cap": (lambda: call(3, 0.5, max_kept=-1), "max_kept is -1"),
        },
        other_variants=("groups",),
    )


def upright_as_rotated(boxes):
    return torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2], 0 * boxes[:, :1]], 1)


TIED_TARGETS = [
    [20, 20, 50, 50, 0],
    [20, 20, 50, 50, 0],
    [12, 4, 4, 4, 0],
    [900, 0, 9, 9, 0],
    [16, 16, 32, 32, 0],
]

SPECS = [
    overlap_spec(ops.box_iou_rotated, reference.box_iou_rotated, scattered, 2),
    overlap_spec(ops.box_iou_3d, reference.box_iou_3d, cuboids, 3),
    OpSpec(
        ops.match_rotated,
        reference.match_rotated,
        samples={
            "typical": lambda: Call(scattered(3, sides=(30, 40)), scattered(20, sides=(30, 40))),
            "several blocks": lambda: Call(scattered(40, 400.0, (30, 40)), scattered(140, 400.0, (30, 40))),
            "ties": lambda: Call(torch.tensor(TIED_TARGETS, dtype=torch.float32), grid_anchors(6)),
            "no targets": lambda: Call(scattered(0), scattered(3)),
            "no anchors": lambda: Call(scattered(3), scattered(0)),
            "batch": lambda: Call(batch_of(3, 5), batch_of(3, 37)),
            "batch, shared anchors": lambda: Call(batch_of(2, 5), batch_of(1, 37)[0]),
            "batch that fills a block": lambda: Call(batch_of(3, 42, 900.0), batch_of(3, 7, 900.0)),
            "batch, no targets": lambda: Call(batch_of(2, 0), scattered(3)),
        },
        errors={
            "target": (lambda: Call(spoiled(scattered(3), 2, 3, -1), scattered(4)), r"targets\[2, 3\] is -1"),
            "anchor": (
                lambda: Call(scattered(0), spoiled(scattered(4), 0, 0, math.nan)),
                r"anchors\[0, 0\] is nan",
            ),
            "width": (lambda: Call(cuboids(2), scattered(2)), r"targets has shape \(2, 7\)"),
            "anchor in a batch": (
                lambda: Call(batch_of(2, 3), spoiled(scattered(8), 6, 2, -1).view(2, 4, 5)),
                r"anchors\[1, 2, 2\] is -1",
            ),
            "batches": (lambda: Call(batch_of(2, 3), batch_of(3, 3)), r"must have shape \(2, N, 5\)"),
            "batch of anchors alone": (
                lambda: Call(scattered(3), batch_of(3, 3)),
                r"must have shape \(N, 5\)",
            ),
        },
        other_variants=("batch", "batch, shared anchors"),
    ),
    OpSpec(
        ops.nms_mask,
        reference.nms_mask,
        samples={
            "typical": lambda: Call(scattered(12, 40.0), torch.rand(12), 0.2, groups=torch.arange(12) % 2),
            "no boxes": lambda: Call(scattered(0), torch.rand(0), 0.2),
        },
        errors={
            "score": (lambda: Call(upright(2), torch.tensor([0, math.nan]), 0.5), r"scores\[1\] is nan"),
            "width": (lambda: Call(torch.ones(2, 6), torch.ones(2), 0.5), "must be 4, 5 or 7 wide"),
        },
    ),
    OpSpec(
        checked_labels,
        lambda labels, *_: labels.long(),
        samples={
            "typical": lambda: Call(torch.randint(-1, 3, (2, 9), dtype=torch.int32), 3, "model"),
            "no labels": lambda: Call(torch.zeros(2, 0, dtype=torch.int64), 3, "model"),
        },
        errors={
            "high": (lambda: Call(torch.tensor([[0], [3]]), 3, "model"), r"model: labels\[1, 0\] is 3"),
            "low": (lambda: Call(torch.tensor([[-1, -2]]), 3, "model"), r"labels\[0, 1\] is -2"),
        },
    ),
    nms_spec(ops.nms_rotated, scattered, lambda boxes: boxes),
    nms_spec(ops.nms_upright, upright, upright_as_rotated),
    nms_spec(ops.nms_bev, cuboids, lambda boxes: boxes[:, [0, 1, 3, 4, 6]]),
]
