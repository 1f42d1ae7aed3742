"""Matching in Numba. Each thread takes runs of anchors, and visits only the targets that reach them."""

import numpy as np
import torch
from torch import Tensor

from surefoot._runtime.pool import cpu_kernel, parallel_for
from surefoot.ops._boxes.cpu_overlap import extents_meet, joint_extents, make_table, overlap

_RUN = 64


def match(
    targets: Tensor,
    anchors: Tensor,
    anchor_iou: Tensor,
    anchor_target: Tensor,
    target_iou: Tensor,
    target_anchor: Tensor,
    claimed_by: Tensor,
    record: Tensor,
) -> None:
    m, n = len(targets), len(anchors)
    tables = np.split(make_table(record, targets, anchors), [m])
    if m == 0 or n == 0:
        return
    boxes = (*tables, joint_extents(tables[1], _RUN))

    # Each part of the anchors has its own best IoU, and first and last best anchor, for every target.
    parts = min(torch.get_num_threads(), len(boxes[2]))
    best, ends = np.zeros((parts, m), np.float32), np.zeros((parts, m, 2), np.int64)
    found = (anchor_iou.zero_().numpy(), anchor_target.zero_().numpy())
    parallel_for(_scan_targets, parts, *boxes, best, ends, *found, False, nanoseconds_each=m * n / parts)
    overall = best.max(0)
    target_iou.copy_(torch.from_numpy(overall))
    target_anchor.copy_(torch.from_numpy(ends[best.argmax(0), np.arange(m), 0]))

    best[best < overall] = 0
    claims = (np.zeros(n, np.float32), claimed_by.fill_(-1).numpy())
    parallel_for(
        _scan_targets, parts, *boxes, best, ends, *claims, True, nanoseconds_each=m * n / parts / _RUN
    )


@cpu_kernel
def _scan_targets(
    start: int,
    stop: int,
    targets: np.ndarray,
    anchors: np.ndarray,
    runs: np.ndarray,
    best: np.ndarray,
    ends: np.ndarray,
    highest: np.ndarray,
    winner: np.ndarray,
    claiming: bool,
) -> None:
    """The second pass, `claiming`, counts only the pairs that equal their target's best."""
    for part in range(start, stop):
        for run in range(len(runs) * part // len(best), len(runs) * (part + 1) // len(best)):
            first, last = run * _RUN, min((run + 1) * _RUN, len(anchors)) - 1
            for t in range(len(targets)):
                no_tie = claiming and (
                    best[part, t] == 0 or ends[part, t, 0] > last or ends[part, t, 1] < first
                )
                if no_tie or not extents_meet(targets, t, runs, run):
                    continue
                for a in range(first, last + 1):
                    if not extents_meet(targets, t, anchors, a):
                        continue
                    iou = np.float32(overlap(targets, t, anchors, a, False))
                    if iou > highest[a] and (not claiming or iou == best[part, t]):
                        highest[a], winner[a] = iou, t
                    if not claiming and iou > 0 and iou >= best[part, t]:
                        if iou > best[part, t]:
                            best[part, t], ends[part, t, 0] = iou, a
                        ends[part, t, 1] = a
