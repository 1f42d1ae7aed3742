"""`best_survivors` of `models/layers/_postprocessing.py`, fused for a GPU. That function defines it."""

from typing import Any

import torch
from torch import Tensor

from surefoot._runtime.declare import kernels, operator
from surefoot.ops._boxes.checks import run_on_boxes
from surefoot.ops._boxes.nms import OPS, check_arguments


def fused_survivors(
    boxes: Tensor, scores: Tensor, groups: Tensor, valid: Tensor, threshold: float, most: int
) -> tuple[Tensor, Tensor]:
    boxes, scores = boxes.detach().flatten(0, 1), scores.detach()
    check_arguments(boxes.shape[1], boxes, scores.flatten(), threshold, None)
    return _best_survivors(boxes, scores, groups.expand_as(scores), valid, float(threshold), int(most))


def _empty_rows(_boxes: Tensor, scores: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    size = scores.shape[0], torch.sym_min(scores.shape[1], others[-1])
    return scores.new_empty(size, dtype=torch.int64), scores.new_empty(size, dtype=torch.bool)


@operator(fake=_empty_rows, reads_values=True)
def _best_survivors(
    boxes: Tensor, scores: Tensor, groups: Tensor, valid: Tensor, threshold: float, most: int
) -> tuple[Tensor, Tensor]:
    found = _empty_rows(boxes, scores, most)
    if boxes.shape[0]:
        inputs = boxes.contiguous(), scores.contiguous(), groups, valid.contiguous()
        kernel = kernels(__package__, boxes).best_survivors
        run_on_boxes(kernel, OPS[boxes.shape[1]], ("boxes", "scores"), *inputs, threshold, *found)
    return found
