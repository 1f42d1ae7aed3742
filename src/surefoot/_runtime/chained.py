"""Kernels that start while the one before them ends. A training step is hundreds of short ones in a row."""

import os
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from surefoot._runtime.compiling import held, rehearsing_streams
from surefoot._runtime.launch import Kernel, on_rocm


class ChainedKernel(Kernel):
    """Its last parameter is `EARLY`, which the launcher sets, and its first line is `take_turn(EARLY)`.

    No address may depend on what it writes, since a rehearsal leaves that unwritten.
    """

    def launch(self, programs: int, *arguments: Any, **constants: Any) -> None:
        if not (rehearsing_streams and torch.cuda.current_stream(arguments[0].device) in rehearsing_streams):
            super().launch(programs, *arguments, EARLY=_starts_early(), **constants)
            return
        # Behind a launch that never comes, it only compiles. That holds on to its tensors, so they are tiny.
        stand_ins = (each.new_empty(1) if isinstance(each, torch.Tensor) else each for each in arguments)
        outer, held.launches = held.launches, [lambda: None]
        try:
            super().launch(programs, *stand_ins, EARLY=_starts_early(), **constants)
        finally:
            held.launches = outer

    def options(self, warps: int, registers: int | None) -> dict[str, Any]:
        return super().options(warps, registers) | ({"launch_pdl": True} if _starts_early() else {})


@triton.jit
def take_turn(EARLY: tl.constexpr) -> None:
    """Wait until the kernel before has finished, and let the next one get this far."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


def _starts_early() -> bool:
    return not on_rocm() and _has_dependent_launch()


@cache
def _has_dependent_launch() -> bool:
    majors = [torch.cuda.get_device_capability(index)[0] for index in range(torch.cuda.device_count())]
    return min(majors, default=0) >= 9 and os.environ.get("TRITON_INTERPRET") != "1"
