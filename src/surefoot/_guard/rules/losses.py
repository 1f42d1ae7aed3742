"""Losses that use a label as an index, or take the logarithm of a probability."""

import torch

from surefoot._guard.constraints import LARGEST, Constraint, Kind, Limit
from surefoot._guard.rules.rule import (
    FLOATS,
    INDICES,
    Arguments,
    Constraints,
    as_passed,
    holds,
    size_along,
    within,
)

_LONG = (torch.int64,)


def class_labels(call: Arguments) -> Constraints:
    scores, target = call.self, call.target
    if scores.dim() == 0:
        return
    classes = scores.shape[min(1, scores.dim() - 1)]
    # Sequences and volumes reach the kernel as images of one row.
    shapes = as_passed("target", target) if target.dim() == 3 and target.shape[1] == 1 else None
    limit = Limit(Kind.LABEL, "target", 0, classes - 1, call.ignore_index, shapes=shapes)
    yield from within(call, "target", limit, (torch.int64, torch.uint8))


def margin_labels(call: Arguments) -> Constraints:
    if last := size_along(call.self, -1):
        yield from within(call, "target", Limit(Kind.LABEL, "target", 0, last[1] - 1), _LONG)


def label_lists(call: Arguments) -> Constraints:
    """A row ends at its first negative label. The CPU's kernel also refuses bad labels after that."""
    target = call.target
    if holds(target, _LONG) and (last := size_along(call.self, -1)):
        if target.is_cuda:
            target = target.masked_fill((target < 0).cumsum(-1) > 0, -1)
        yield Constraint("target", target, Limit(Kind.LABEL, "target", -1, last[1] - 1))


def one_hot_classes(call: Arguments) -> Constraints:
    high = LARGEST if call.num_classes == -1 else call.num_classes - 1
    yield from within(call, "self", Limit(Kind.CLASS, "tensor", 0, high), _LONG)


def binary_probabilities(call: Arguments) -> Constraints:
    yield from within(call, "self", Limit(Kind.PREDICTION, "input", 0, 1), FLOATS)
    yield from within(call, "target", Limit(Kind.SOFT_LABEL, "target", 0, 1), FLOATS)


def ctc_labels(call: Arguments) -> Constraints:
    """Padding past a target's length is never read."""
    targets = call.targets
    if not holds(targets, INDICES) or call.log_probs.dim() != 3:
        return
    if targets.dim() == 2:
        lengths = torch.as_tensor(call.target_lengths)
        if lengths.numel() != len(targets):
            return
        lengths = lengths.to(targets.device, non_blocking=targets.is_cuda)
        unread = torch.arange(targets.shape[1], device=targets.device) >= lengths.reshape(-1, 1)
        targets = targets.masked_fill(unread, 0)
    shapes = as_passed("targets", targets) if len(targets) == 1 else None
    limit = Limit(Kind.LETTER, "targets", 0, call.log_probs.shape[2] - 1, shapes=shapes)
    yield Constraint("targets", targets, limit)
