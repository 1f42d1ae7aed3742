"""What the segmentation operators require of logits and labels."""

import sys
import warnings
from functools import partial

import torch
from torch import Tensor

from surefoot._runtime.arguments import FLOATS, INTEGERS, bad_argument, check_devices, check_tensor
from surefoot._runtime.checks import run_checked
from surefoot._runtime.declare import kernels
from surefoot._runtime.faults import Fault
from surefoot.errors import InputError
from surefoot.ops._resize import check_maps

# Logits are raised to this, so that a class masked with -inf interpolates to no NaN.
LOWEST_LOGIT = -1e30


class _Unsaid(int):
    """A default that can be told from the same number passed on purpose."""


USUAL_IGNORE_INDEX: int = _Unsaid(255)


def check_logits_and_target(
    op: str, logits: Tensor, target: Tensor, ignore_index: int, *, or_rows: bool = False
) -> None:
    if or_rows and isinstance(logits, Tensor) and logits.ndim == 2 and logits.shape[1]:
        check_tensor(op, "logits", logits, ("N", "C"), FLOATS)
        check_tensor(op, "target", target, (logits.shape[0],), INTEGERS)
    else:
        check_maps(op, "logits", logits)
        check_tensor(op, "target", target, (logits.shape[0], "H", "W"), INTEGERS)
    check_devices(op, logits=logits, target=target)
    if not hasattr(ignore_index, "__index__"):
        raise bad_argument(op, "ignore_index", ignore_index, "an integer", "To ignore nothing, pass -100.")
    # A warning would break a compiled graph.
    if not torch.compiler.is_compiling() and ignore_index is USUAL_IGNORE_INDEX and logits.shape[1] > 255:
        _warn_of_lost_class(op, logits.shape[1])


def _warn_of_lost_class(op: str, classes: int) -> None:
    level = 1
    while sys._getframe(level - 1).f_globals.get("__package__") == __package__:
        level += 1
    warnings.warn(
        f"{op}: class 255 of these {classes} is ignored, since ignore_index is 255 by default. Pass the "
        "label of unlabelled pixels as ignore_index, or -100 if there is none. If it is 255, pass that.",
        stacklevel=level,
    )


def check_labels(op: str, target: Tensor, classes: int, ignore_index: int) -> None:
    """Report labels outside the classes. The other kernels ignore them.

    A pass of its own, before the others, so that an immediate check does not wait for those.
    """
    explain = partial(_label_error, op, classes, target.shape, ignore_index)
    run_checked(
        kernels(__package__, target).find_bad_labels, target.device, explain, target, classes, ignore_index
    )


def _label_error(
    op: str, classes: int, shape: tuple[int, ...], ignore_index: int, fault: Fault
) -> InputError:
    position = fault.index_in(shape)
    allowed = f"0..{classes - 1} and ignore_index {ignore_index}"
    if fault.value == classes:
        cause = "It equals the class count: do the labels start at 1, with 0 as unlabelled?"
    elif fault.value in (255, -1, -100):
        cause = f"If it marks unlabelled pixels, pass ignore_index={fault.value}."
    else:
        cause = "Are these raw ids that still need mapping to classes, or has the model too few classes?"
    count = "1 label is" if fault.total == 1 else f"{fault.total:,} labels are"
    return InputError(
        f"target{list(position)} is {fault.value}, but {classes} classes allow {allowed}",
        source=op,
        argument="target",
        value=fault.value,
        position=position,
        allowed=allowed,
        hint=f"{count} out of range. {cause}",
    )
