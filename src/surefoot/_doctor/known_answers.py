"""A tiny call from each family of operators, with an answer that can be worked out on paper."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surefoot import nn, ops
from surefoot.structures import SparseTensor

# A square, one that covers half of it, and one far away.
_BOXES = [[0, 0, 2, 2, 0], [1, 0, 2, 2, math.pi / 2], [9, 9, 2, 2, 1]]


class KnownAnswer(NamedTuple):
    """`compute` is given a function that makes a float32 tensor on the device."""

    compute: Callable[[Callable[[Any], Tensor]], Tensor]
    expected: Any


def _loss_and_gradient(tensor: Callable[[Any], Tensor]) -> Tensor:
    logits = tensor([[[[0]], [[math.log(3)]]]]).requires_grad_()
    loss = ops.resize_cross_entropy(logits, tensor([[[1, 1], [1, 255]]]).long())
    return torch.cat([loss.detach()[None], torch.autograd.grad(loss, logits)[0].flatten()])


def _middle_of_a_ramp(tensor: Callable[[Any], Tensor]) -> Tensor:
    ramp = tensor([[[[0, 1, 2, 3]] * 4]])
    return ops.roi_align_rotated(ramp, tensor([[0, 2, 2, 2, 2, math.pi]]), (1, 2), 1.0, 2)


def _cells_counts_and_sums(tensor: Callable[[Any], Tensor]) -> Tensor:
    """The second voxel is too small for its three points, and one point is on the range's upper edge."""
    points = tensor([[1.5, 0, 0], [0.5, 0, 0], [2, 0, 0], [0.25, 0, 0], [0.125, 0, 0]])
    voxels, cells, counts = ops.voxelize(points, 1, (0, 0, 0, 2, 1, 1), 2, 4)
    return torch.stack([cells[:, 0], counts, voxels.sum((1, 2))])


def _sums_of_neighbours(tensor: Callable[[Any], Tensor]) -> Tensor:
    voxels = SparseTensor(tensor([[1], [2], [4]]), tensor([[0, 0, 0, -1], [0, 0, 0, 0], [1, 0, 0, 0]]).int())
    layer = nn.SparseConv3d(1, 1).to(voxels.coords.device).requires_grad_(False)
    layer.weight.fill_(1)
    return layer(voxels).features


KNOWN_ANSWERS = {
    "box_iou_rotated": KnownAnswer(
        lambda tensor: ops.box_iou_rotated(tensor(_BOXES[:1]), tensor(_BOXES)), [[1, 1 / 3, 0]]
    ),
    "match_rotated": KnownAnswer(
        lambda tensor: ops.match_rotated(tensor(_BOXES[1:]), tensor(_BOXES)).target_anchor, [1, 2]
    ),
    "nms_rotated": KnownAnswer(
        lambda tensor: ops.nms_rotated(tensor(_BOXES), tensor([2, 3, 1]), 0.3), [1, 2]
    ),
    "points_in_boxes": KnownAnswer(
        lambda tensor: ops.points_in_boxes(tensor([[1.5, 0]]), tensor(_BOXES)), [[False, True, False]]
    ),
    "resize_argmax": KnownAnswer(
        lambda tensor: ops.resize_argmax(tensor([[[[1, 0]], [[0, 1]]]]), (1, 4)), [[[0, 0, 1, 1]]]
    ),
    "resize_bilinear": KnownAnswer(
        lambda tensor: ops.resize_bilinear(tensor([[[[0, 4]]]]), (1, 4)), [[[[0, 1, 3, 4]]]]
    ),
    "resize_cross_entropy": KnownAnswer(_loss_and_gradient, [math.log(4 / 3), 0.25, -0.25]),
    "roi_align_rotated": KnownAnswer(_middle_of_a_ramp, [[[[2, 1]]]]),
    "scatter_pillars": KnownAnswer(
        lambda tensor: ops.scatter_pillars(tensor([[7]]), tensor([[1, 0, 0]]).int(), (2, 2)),
        [[[[0, 7], [0, 0]]]],
    ),
    "segment_reduce": KnownAnswer(
        lambda tensor: ops.segment_reduce(tensor([[1], [2], [4]]), tensor([0, 2, 2, 3]).long(), "sum"),
        [[3], [0], [4]],
    ),
    "SparseConv3d": KnownAnswer(_sums_of_neighbours, [[3], [3], [4]]),
    "voxelize": KnownAnswer(_cells_counts_and_sums, [[1, 0], [1, 2], [1.5, 0.75]]),
}


def check(name: str, device: str) -> None:
    """Raises whatever the operator does, or `ArithmeticError` for a wrong answer."""
    compute, expected = KNOWN_ANSWERS[name]
    found = compute(lambda values: torch.tensor(values, dtype=torch.float32, device=device)).cpu().double()
    wanted = torch.tensor(expected, dtype=torch.float64)
    if found.shape != wanted.shape or not torch.allclose(found, wanted, rtol=0, atol=1e-4):
        raise ArithmeticError(f"the answer is {found.tolist()}, not {expected}")
