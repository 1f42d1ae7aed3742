"""Matching anchors and targets by IoU, without the matrix."""

from typing import NamedTuple

import torch
from torch import Tensor

from surefoot._runtime.arguments import FLOATS, check_devices, check_tensor
from surefoot._runtime.declare import kernels, operator
from surefoot.ops._boxes.checks import run_on_boxes

_OP = "match_rotated"


class Matches(NamedTuple):
    """The maxima of the `(M, N)` IoU matrix of targets and anchors, both ways. IoUs are float32.

    Equal IoUs go to the lower index, so a box that overlaps nothing has IoU 0 and index 0. The index is -1
    only if there are no boxes on the other side.

    Attributes:
        anchor_iou: `(N,)` each anchor's best IoU.
        anchor_target: `(N,)` the target that gives it.
        target_iou: `(M,)` each target's best IoU.
        target_anchor: `(M,)` the first anchor that gives it.
        claimed_by: `(N,)` the target of which this is a best anchor, ties included, or -1. Of several such
            targets, the one that it overlaps most. A target that overlaps nothing claims nothing.
    """

    anchor_iou: Tensor
    anchor_target: Tensor
    target_iou: Tensor
    target_anchor: Tensor
    claimed_by: Tensor


def match_rotated(targets: Tensor, anchors: Tensor) -> Matches:
    """Match `(M, 5)` targets with `(N, 5)` anchors, in memory that grows with M + N.

    It is fastest when neighbouring anchors lie near each other, as on a grid.

    Raises:
        InputError: A box is not finite or has a negative side.
    """
    check_tensor(_OP, "targets", targets, ("M", 5), FLOATS)
    check_tensor(_OP, "anchors", anchors, ("N", 5), FLOATS)
    check_devices(_OP, targets=targets, anchors=anchors)
    return Matches(*_match_rotated(targets.detach(), anchors.detach()))


def _empty_matches(targets: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    m, n = targets.shape[0], anchors.shape[0]
    return (
        anchors.new_empty(n, dtype=torch.float32),
        anchors.new_empty(n, dtype=torch.int64),
        anchors.new_empty(m, dtype=torch.float32),
        anchors.new_empty(m, dtype=torch.int64),
        anchors.new_empty(n, dtype=torch.int64),
    )


@operator(fake=_empty_matches, reads_values=True)
def _match_rotated(targets: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    matches = _empty_matches(targets, anchors)
    run_on_boxes(kernels(__package__, anchors).match, _OP, ("targets", "anchors"), targets, anchors, *matches)
    if len(targets) == 0 or len(anchors) == 0:
        for result in matches:
            result.fill_(0 if result.is_floating_point() else -1)
    return matches
