"""Kernels that a rehearsal of the training step compiles, and does not run."""

from typing import Any

import torch

from surefoot._runtime.compiling import held, rehearsing_streams
from surefoot._runtime.launch import Kernel


def is_rehearsing(tensor: torch.Tensor) -> bool:
    return bool(rehearsing_streams) and torch.cuda.current_stream(tensor.device) in rehearsing_streams


class RehearsedKernel(Kernel):
    """No address may depend on what it writes, since a rehearsal leaves that unwritten."""

    def launch(self, programs: int, *arguments: Any, **constants: Any) -> None:
        if not is_rehearsing(arguments[0]):
            super().launch(programs, *arguments, **constants)
            return
        # Behind a launch that never comes, it only compiles. That holds on to its tensors, so they are tiny.
        stand_ins = (each.new_empty(1) if isinstance(each, torch.Tensor) else each for each in arguments)
        outer, held.launches = held.launches, [lambda: None]
        try:
            super().launch(programs, *stand_ins, **constants)
        finally:
            held.launches = outer
