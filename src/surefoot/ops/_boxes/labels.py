"""The class labels of padded boxes, checked on their device for the models' own use."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from surefoot._runtime.checks import run_checked
from surefoot._runtime.declare import kernels, operator
from surefoot._runtime.faults import Fault
from surefoot.errors import InputError
from surefoot.ops import _segmentation

PADDING = -1


def checked_labels(labels: Tensor, classes: int, source: str) -> Tensor:
    """The labels as int64. One outside the classes is reported as `source`'s, and becomes padding."""
    return _checked_labels(labels, classes, source)


def _empty_labels(labels: Tensor, *_: Any) -> Tensor:
    return labels.new_empty(labels.shape, dtype=torch.int64)


@operator(fake=_empty_labels, reads_values=True)
def _checked_labels(labels: Tensor, classes: int, source: str) -> Tensor:
    labels = labels.long().contiguous()
    find = kernels(_segmentation.__name__, labels).find_bad_labels
    run_checked(
        find, labels.device, partial(_explain, source, classes, labels.shape), labels, classes, PADDING
    )
    return labels.masked_fill((labels < 0) | (labels >= classes), PADDING)


def _explain(source: str, classes: int, shape: torch.Size, fault: Fault) -> InputError:
    position, allowed = fault.index_in(shape), f"0..{classes - 1}, and {PADDING} for padding"
    return InputError(
        f"labels{list(position)} is {fault.value}, but {classes} classes allow {allowed}",
        source=source,
        argument="labels",
        value=fault.value,
        position=position,
        allowed=allowed,
        hint="Count the classes from 0, with none for the background, or raise num_classes.",
    )
