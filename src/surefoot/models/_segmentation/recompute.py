"""Saving memory by computing a wide, cheap map again in backward instead of keeping it.

Checkpointing would repeat whole blocks, and with them batch norm's collectives and running statistics.
"""

import weakref
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def apply_without_keeping(layer: nn.Module, x: Tensor, recompute: Callable[[], Tensor]) -> Tensor:
    """``layer(x)``, whose gradient calls ``recompute`` for ``x``."""
    # A compiler cannot trace the hooks, and makes its own choice of what to keep.
    if torch.compiler.is_compiling() or not (layer.training and x.requires_grad):
        return layer(x)
    # Autograd holds on to both hooks, so neither may own the tensor.
    reference, dtype = weakref.ref(x), x.dtype

    def pack(saved: Tensor) -> Tensor | None:
        return None if saved is reference() else saved.detach()

    def unpack(packed: Tensor | None) -> Tensor:
        if packed is not None:
            return packed
        with torch.no_grad():
            return recompute().to(dtype)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return layer(x)


def widen_and_normalize(x: Tensor, conv: nn.Conv2d, norm: nn.Module) -> Tensor:
    """``norm(conv(x))`` for a plain 1x1 convolution, keeping only its narrow input."""
    wide = conv(x)
    dtype = wide.dtype
    return apply_without_keeping(norm, wide, lambda: F.conv2d(x.to(dtype), conv.weight.to(dtype)))
