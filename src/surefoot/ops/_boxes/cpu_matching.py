"""Matching in Numba. Each thread takes runs of anchors, and visits only the targets that reach them."""

from itertools import cycle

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
    rows = targets.flatten(0, -2)
    target_table, anchor_table = np.split(make_table(record, rows, anchors.flatten(0, -2)), [len(rows)])
    if len(target_table) == 0 or len(anchor_table) == 0:
        return
    results = (anchor_iou, anchor_target, target_iou, target_anchor, claimed_by)
    if targets.ndim == 2:
        _match_sample((target_table, anchor_table, joint_extents(anchor_table, _RUN)), *results)
        return
    anchor_sets = np.split(anchor_table, 1 if anchors.ndim == 2 else len(anchors))
    with_runs = cycle((table, joint_extents(table, _RUN)) for table in anchor_sets)
    for sample, own_targets in enumerate(np.split(target_table, len(targets))):
        _match_sample((own_targets, *next(with_runs)), *(result[sample] for result in results))


def _match_sample(
    boxes: tuple[np.ndarray, ...],
    anchor_iou: Tensor,
    anchor_target: Tensor,
    target_iou: Tensor,
    target_anchor: Tensor,
    claimed_by: Tensor,
) -> None:
    """`boxes` are the tables of the targets, of the anchors and of their runs."""
    m, n = len(boxes[0]), len(boxes[1])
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
