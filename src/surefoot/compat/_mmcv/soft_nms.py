"""The two kinds of NMS that mmcv runs on the CPU whatever the boxes' device."""

import math

import numpy as np
import torch
from torch import Tensor

from surefoot._runtime.arguments import FLOATS, bad_argument, check_tensor
from surefoot._runtime.pool import cpu_kernel

_NAIVE, _LINEAR, _GAUSSIAN = range(3)


def softnms(
    boxes: Tensor, scores: Tensor, dets: Tensor,
    iou_threshold: float, sigma: float, min_score: float, method: int, offset: int,
) -> Tensor:  # fmt: skip
    check_tensor("soft_nms", "boxes", boxes, ("N", 4), FLOATS)
    check_tensor("soft_nms", "scores", scores, (len(boxes),), FLOATS)
    if method == _GAUSSIAN and not sigma > 0:
        raise bad_argument("soft_nms", "sigma", sigma, "above 0")
    lowered = _singles(scores)
    limits = np.float32(iou_threshold), np.float32(sigma), np.float32(min_score)
    kept = torch.from_numpy(_lower_scores(_singles(boxes), lowered, *limits, method, np.float32(offset)))
    dets[: len(kept), :4] = boxes.detach()[kept]
    dets[: len(kept), 4] = torch.from_numpy(lowered)[kept]
    return kept


def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    """Each kept box, followed by those that it removes."""
    check_tensor("nms_match", "dets", dets, ("N", 5), FLOATS)
    rows = _singles(dets)
    order = np.argsort(-rows[:, 4], kind="stable")
    groups: dict[int, list[int]] = {}
    for box, leader in zip(order.tolist(), _leaders(rows[order], np.float32(iou_threshold)), strict=True):
        groups.setdefault(leader, []).append(box)
    return list(groups.values())


def _singles(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format).numpy()


@cpu_kernel
def _lower_scores(
    boxes: np.ndarray, scores: np.ndarray, threshold: float, sigma: float, least: float, method: int,
    offset: float,
) -> np.ndarray:  # fmt: skip
    """Lowers `scores` in place, and returns the boxes that stay above `least`, best first."""
    waiting, kept = np.arange(len(boxes)), np.empty(len(boxes), np.int64)
    left, count = len(boxes), 0
    while left:
        best = waiting[0]
        for box in waiting[:left]:
            if scores[box] > scores[best]:
                best = box
        kept[count], count = best, count + 1
        rivals, left = waiting[:left], 0
        for box in rivals:
            iou = _iou(boxes, best, box, offset)
            if box == best:
                continue
            if method == _GAUSSIAN:
                scores[box] *= math.exp(-iou * iou / sigma) if iou > 0 else 1
            elif iou >= threshold:
                scores[box] *= 1 - iou if method == _LINEAR else 0
            if not scores[box] < least:
                waiting[left], left = box, left + 1
    return kept[:count]


@cpu_kernel
def _leaders(boxes: np.ndarray, threshold: float) -> np.ndarray:
    leaders = np.arange(len(boxes))
    for box in range(len(boxes)):
        if leaders[box] == box:
            for other in range(box + 1, len(boxes)):
                if leaders[other] == other and _iou(boxes, box, other, np.float32(0)) >= threshold:
                    leaders[other] = box
    return leaders


@cpu_kernel
def _iou(boxes: np.ndarray, a: int, b: int, offset: float) -> float:
    wide = min(boxes[a, 2], boxes[b, 2]) - max(boxes[a, 0], boxes[b, 0]) + offset
    tall = min(boxes[a, 3], boxes[b, 3]) - max(boxes[a, 1], boxes[b, 1]) + offset
    if wide <= 0 or tall <= 0:
        return np.float32(0)  # type: ignore[return-value]
    whole = -wide * tall
    for box in (a, b):
        whole += (boxes[box, 2] - boxes[box, 0] + offset) * (boxes[box, 3] - boxes[box, 1] + offset)
    return wide * tall / whole
