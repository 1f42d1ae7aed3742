"""Checking the 3D boxes that a model trains on, without waiting for the GPU."""

from functools import partial

import torch
from torch import Tensor

from surefoot._runtime.checks import run_checked
from surefoot._runtime.declare import kernels, operator
from surefoot._runtime.faults import Fault
from surefoot.errors import InputError
from surefoot.ops._boxes.errors import CUBOID, bad_box_error


def checked_cuboids(boxes: Tensor, source: str) -> Tensor:
    """`(B, G, 7)` float32 boxes. One not finite or with a negative side is an error, and becomes zeros."""
    return _checked_cuboids(boxes, source)


@operator(fake=lambda boxes, _source: torch.empty_like(boxes), reads_values=True)
def _checked_cuboids(boxes: Tensor, source: str) -> Tensor:
    # Looking for no points in the boxes runs that kernel's check of them, and nothing else.
    nothing = boxes.new_empty(0, 3), boxes.flatten(0, 1), boxes.new_empty(0, dtype=torch.int64), torch.float32
    find = kernels(__package__, boxes).find_first
    run_checked(find, boxes.device, partial(_explain, source, boxes.shape), *nothing)
    bad = ~boxes.isfinite().all(-1, keepdim=True) | (boxes[..., 3:6] < 0).any(-1, keepdim=True)
    return boxes.clone().masked_fill_(bad, 0)


def _explain(source: str, shape: torch.Size, fault: Fault) -> InputError:
    sample, row, column = fault.index_in(shape)
    return bad_box_error(source, "boxes", row, column, CUBOID, fault.as_float(), sample)
