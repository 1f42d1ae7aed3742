"""Checking one call now, without running it."""

import torch

from surefoot._guard import hints
from surefoot._guard.constraints import Constraint, Evidence, Limit, first_broken
from surefoot._guard.finding import Call, Finding
from surefoot._guard.rules import Guarded, guarded


def check(call: Call, called: str | None = None) -> Finding | None:
    """The fault in a call of a guarded operator. `called` is the function of `torch.nn` that led to it."""
    if broken := broken_by(call):
        constraint, evidence = broken
        entry = guarded()[str(call.operator)]
        return finding_for(entry, constraint.limit, evidence, called, on_gpu=constraint.values.is_cuda)
    return None


def broken_by(call: Call) -> tuple[Constraint, Evidence] | None:
    entry = guarded()[str(call.operator)]
    return first_broken(list(entry.rule.constraints(entry.bind(call.args, call.kwargs))))


def finding_for(
    entry: Guarded, limit: Limit, evidence: Evidence, called: str | None, *, on_gpu: bool
) -> Finding:
    rule = entry.rule
    return Finding(
        op=called if called is not None and called in rule.callers else rule.op,
        kernel=str(entry.operator),
        caught_as=(*rule.raises, torch.AcceleratorError if on_gpu else RuntimeError),
        **hints.describe(limit, evidence)._asdict(),
    )
