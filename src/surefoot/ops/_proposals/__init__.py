"""A two-stage detector's steps between its layers, fused for a GPU.

`models/layers/_two_stage.py` defines them in plain torch, and runs that on the CPU and in exported files.
"""

from typing import Any

import torch
from torch import Tensor

from surefoot._runtime.compiling import compiled_together
from surefoot._runtime.declare import kernels, operator


def _empty_proposals(predicted: Tensor, shapes: Tensor, cells: list[int], count: int, *_: Any) -> Any:
    size = predicted.shape[0], sum(min(each * shapes.shape[0], count) for each in cells)
    boxes, compared = (predicted.new_empty((*size, 5), dtype=torch.float32) for _ in range(2))
    columns = (predicted.new_empty(size, dtype=kind) for kind in (torch.float32, torch.int64, torch.bool))
    return boxes, compared, *columns


@operator(fake=_empty_proposals)
@compiled_together
def _best_anchors(
    predicted: Tensor, shapes: Tensor, cells: list[int], count: int, height: int, width: int, stride: float,
    weights: list[float], least_side: float, axis_aligned: bool, only_finite: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Decode the `count` best anchors of each level, in the order of their indices.

    Args:
        predicted: `(B, anchors, 1 + deltas)`. Six deltas are midpoint offsets, and five have `weights`.
        shapes: `(A, 3)` anchors of a cell of the finest level, which has this `height`, `width` and `stride`.
        cells: How many each level has.

    Returns:
        `(B, K, 5)` boxes, the boxes that NMS compares, and `(B, K)` logits, levels and which are valid.
    """
    found = _empty_proposals(predicted, shapes, cells, count)
    backend, predicted = kernels(__name__, predicted), predicted.contiguous()
    pyramid = (len(cells), height, width, shapes.shape[0])
    rows = backend.select_best(predicted, pyramid, count, found[0].shape[1])
    rules = (least_side, axis_aligned, only_finite)
    backend.decode_anchors(predicted, rows, shapes.contiguous(), pyramid, stride, weights, rules, found)
    return found


def _empty_boxes(_deltas: Tensor, labels: Tensor, *_: Any) -> Tensor:
    return labels.new_empty((*labels.shape, 5), dtype=torch.float32)


@operator(fake=_empty_boxes)
def _corrected_boxes(deltas: Tensor, labels: Tensor, proposals: Tensor, weights: list[float]) -> Tensor:
    """`(B, K, P, 5)` boxes, from the `(B, K, classes, 5)` deltas of each proposal's `(B, K, P)` labels."""
    boxes = _empty_boxes(deltas, labels)
    inputs = (deltas.flatten(0, 1), labels.contiguous(), proposals.contiguous())
    kernels(__name__, deltas).decode_proposals(*inputs, weights, boxes)
    return boxes


best_anchors, corrected_boxes = _best_anchors, _corrected_boxes
