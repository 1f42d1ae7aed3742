"""A convolution and the norm after it, in the way that moves and keeps the least memory."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot._runtime.internals import has_forward_hooks
from surefoot.nn._batch_norm_act import BatchNormAct, norm_act


def conv_norm_act(
    conv: Any,
    norm: Any,
    x: Tensor,
    activation: str | None = None,
    residual: Tensor | None = None,
    *,
    lean: bool = False,
    **ending: Any,
) -> Tensor:
    """`norm_act` of `conv(x)`. `lean` is for a plain 1x1 convolution, whose wide result is not to be kept."""
    wide = conv(x)
    if not (lean and norm.training):
        return norm_act(norm, wide, activation, residual, **ending)
    dtype = wide.dtype
    with not_keeping(wide, lambda: F.conv2d(x.to(dtype), conv.weight.to(dtype))):
        return norm_act(norm, wide, activation, residual, **ending)


def fixed_norm(conv: Any, norm: Any) -> list[Tensor] | None:
    """The norm's weight, bias, mean and variance, if a kernel with no gradient may stand for both layers."""
    if torch.is_grad_enabled() or type(norm) is not BatchNormAct or norm.training or norm.activation:
        return None
    tensors: list[Any] = [norm.weight, norm.bias, norm.running_mean, norm.running_var]
    is_plain = conv.bias is None and all(one is not None for one in tensors)
    return tensors if is_plain and not (has_forward_hooks(conv) or has_forward_hooks(norm)) else None


@contextmanager
def not_keeping(x: Tensor, recompute: Callable[[], Tensor]) -> Iterator[None]:
    """The gradients of what runs in this block call `recompute` for `x`, a wide map that is cheap to make.

    Checkpointing would repeat whole blocks, and with them batch norm's collectives and running statistics.
    """
    # A compiler cannot trace the hooks, and makes its own choice of what to keep.
    if torch.compiler.is_compiling() or not x.requires_grad:
        yield
        return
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
        yield
