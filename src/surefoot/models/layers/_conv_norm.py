"""A convolution and the norm after it, in the way that moves and keeps the least memory."""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot._runtime.declare import is_watched
from surefoot._runtime.internals import convolve_with, has_forward_hooks, has_hooks
from surefoot._runtime.own_step import weights_aside
from surefoot.nn._batch_norm_act import BatchNormAct, norm_act
from surefoot.ops._batch_norm.layer import as_rows
from surefoot.ops._depthwise import depthwise_before_norm
from surefoot.ops._pointwise import pointwise_before_norm, pointwise_conv, weight_gradients
from surefoot.ops._pointwise.cpu import is_heavy
from surefoot.ops._widening import widen_and_normalize

_LEAST_TO_WIDEN = 2**23  # values. For fewer, the small launches cost more than the passes that they save.
_LEAST_WIDENING = 3
_MOST_IN_A_PATCH = 40
_MOST_BYTES_ASIDE = 40e6


def conv_norm_act(
    conv: Any,
    norm: Any,
    x: Tensor,
    activation: str | None = None,
    residual: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`norm_act` of `conv(x)`. `lean` is for a plain 1x1 convolution, whose wide result is not to be kept."""
    return with_shortcut(conv, norm, x, activation, residual, **options)[0]


def with_shortcut(
    conv: Any,
    norm: Any,
    x: Tensor,
    activation: str | None = None,
    residual: Tensor | None = None,
    *,
    lean: bool = False,
    **ending: Any,
) -> tuple[Tensor, Tensor]:
    """`conv_norm_act`, and `x` for a shortcut to take, whose gradient may then be added for free."""
    dtype = kernel_dtype(conv, x) if _can_fuse(norm) and ending.get("count") is None else None
    activation = activation or (norm.activation if dtype else None)
    if dtype and ending.get("gate") is None and _widens(conv, x, dtype, activation, residual):
        options = {"activation": activation, "residual": residual, "momentum": norm.momentum, "eps": norm.eps}
        options |= {"stride": conv.stride[0], "padding": _padding(conv, x), "dtype": dtype}
        return widen_and_normalize(x, conv.weight, norm.weight, norm.bias, norm._running(), **options), x

    wide, shortcut, table = _before_norm(conv, norm, x) if x.dtype == dtype else (conv(x), x, None)
    finish = partial(norm_act, norm) if table is None else partial(norm._fused, table=table)
    # Only then may `wide` be looked at, or prediction could not leave the convolution to the norm.
    is_lean = lean and norm.training
    with not_keeping(wide, partial(_convolve_again, x, conv, wide.dtype)) if is_lean else nullcontext():
        return finish(wide, residual=residual, activation=activation, **ending), shortcut


def _convolve_again(x: Tensor, conv: nn.Conv2d, dtype: torch.dtype) -> Tensor:
    return F.conv2d(x.to(dtype), conv.weight.to(dtype))


def _before_norm(conv: Any, norm: Any, x: Tensor) -> Sequence[Any]:
    """`conv(x)`, `x`, and the result of the norm's first pass if that came with them."""
    batches = norm.num_batches_tracked
    if hasattr(conv, "repeated") and (padding := _padding(conv, x)):
        geometry = (conv.stride[0], padding, conv.dilation[0])
        wide, table = depthwise_before_norm(conv.repeated(x), conv.weight, *geometry, batches)
        return wide, x, table
    if type(conv) is not nn.Conv2d or conv.bias is not None or _padding(conv, x) is None:
        return conv(x), x, None

    def layer(x: Tensor, weight: Tensor) -> Sequence[Any]:
        if _is_pointwise(conv):
            return pointwise_before_norm(x, weight.flatten(1), batches)
        return convolve_with(conv, x, weight, None), x, None

    return _run(conv, layer, x, conv.weight)


def convolve(conv: Any, x: Tensor) -> Tensor:
    """`conv(x)`. While training, a plain 1x1 convolution runs on our kernel."""
    if not (kernel_dtype(conv, x) == x.dtype and _is_pointwise(conv)):
        return conv(x)
    weights = [conv.weight] if conv.bias is None else [conv.weight, conv.bias]
    return _run(conv, lambda x, weight, *bias: [pointwise_conv(x, weight.flatten(1), *bias)], x, *weights)[0]


def mix_channels(layer: nn.Module, x: Tensor, matrix: Tensor, addend: Tensor | None = None) -> Tensor:
    """A 1x1 convolution of `x` by an `(out, in)` matrix, plus `addend`, as a part of `layer`."""
    if is_for_kernels(layer, x) and torch.is_autocast_enabled("cuda") and x.element_size() == 2:
        return pointwise_conv(x, matrix, None, addend)
    result = F.conv2d(x, matrix[:, :, None, None])
    return result if addend is None else result.add_(addend)


def _run(conv: nn.Conv2d, layer: Callable[..., Sequence[Any]], x: Tensor, *weights: Tensor) -> Sequence[Any]:
    """A large layer fills the GPU by itself, and its maps are too large to keep any longer."""
    size = x.nbytes * (1 + conv.out_channels / conv.in_channels / conv.stride[0] ** 2)
    if size > _MOST_BYTES_ASIDE or (_is_pointwise(conv) and is_heavy(x, conv.out_channels)):
        return layer(x, *weights)
    return weights_aside(layer, partial(_weight_gradients, conv), x, *weights)


def _weight_gradients(conv: Any, gradient: Tensor, x: Tensor) -> Sequence[Tensor]:
    if _is_pointwise(conv):
        matrix, *bias = weight_gradients(gradient, as_rows(x), conv.bias is not None)
        return matrix.view(conv.weight.shape), *bias
    geometry = (conv.stride, conv.padding, conv.dilation, False, (0, 0), conv.groups)
    like = torch.empty_like(conv.weight, dtype=x.dtype)
    return torch.ops.aten.convolution_backward(gradient, x, like, None, *geometry, (False, True, False))[1:2]


def is_for_kernels(layer: nn.Module, x: Tensor) -> bool:
    """Whether `layer` is training on channels-last maps on a GPU, and nothing traces it."""
    if torch.compiler.is_compiling() or not (layer.training and x.is_cuda):
        return False
    return x.ndim == 4 and x.stride(1) == 1 and x.numel() > 0 and not is_watched(x) and _is_recent(x.device)


@cache
def _is_recent(device: torch.device) -> bool:
    """Triton uses no tensor cores before Ampere."""
    return torch.cuda.get_device_capability(device)[0] >= 8


def kernel_dtype(conv: nn.Module, x: Tensor) -> torch.dtype | None:
    """Autocast's, if a kernel of ours may stand in for `conv`."""
    if not (is_for_kernels(conv, x) and torch.is_autocast_enabled("cuda")) or has_hooks(conv):
        return None
    fits = x.dtype != torch.float64 and x.shape[1] == getattr(conv, "in_channels", None)
    return torch.get_autocast_dtype("cuda") if fits else None


def _can_fuse(norm: Any) -> bool:
    if not (type(norm) is BatchNormAct and norm.training and norm.track_running_stats) or has_hooks(norm):
        return False
    return norm.bias is not None and norm._group_to_join() is None


def _padding(conv: Any, x: Tensor) -> Any:
    """Before and after each axis, or None unless it is all zeros and the same for both."""
    if not isinstance(conv, nn.Conv2d) or conv.padding_mode != "zeros" or isinstance(conv.padding, str):
        return None
    if any(len(set(pair)) > 1 for pair in (conv.kernel_size, conv.stride, conv.padding, conv.dilation)):
        return None
    if not _pads_same(conv):
        return conv.padding
    reach, stride = conv.dilation[0] * (conv.kernel_size[0] - 1), conv.stride[0]
    down, across = (max(reach - (side - 1) % stride, 0) for side in x.shape[2:])
    return (down // 2, down - down // 2) if down == across else None


def _pads_same(conv: Any) -> bool:
    return getattr(conv, "pads_same", False) or _is_timms_same(conv)


def _is_timms_same(conv: Any) -> bool:
    return type(conv) is getattr(sys.modules.get("timm.layers"), "Conv2dSame", None)


def _is_pointwise(conv: Any) -> bool:
    plain = ((1, 1), (1, 1), (0, 0), 1)
    return type(conv) is nn.Conv2d and (conv.kernel_size, conv.stride, conv.padding, conv.groups) == plain


def _widens(
    conv: Any, x: Tensor, dtype: torch.dtype, activation: str | None, residual: Tensor | None
) -> bool:
    """Whether `widen_and_normalize` is the faster. It also takes a first layer, as a 1x1 of small patches."""
    if dtype == torch.float16:  # The small matrices of its gradient would underflow.
        return False
    is_plain = type(conv) is nn.Conv2d or _is_timms_same(conv)
    if not (is_plain and conv.bias is None and _padding(conv, x)):
        return False
    is_small = x.numel() // x.shape[1] * conv.out_channels < _LEAST_TO_WIDEN * conv.stride[0] ** 2
    if is_small or (residual is not None and activation not in (None, "relu")):
        return False
    if _is_pointwise(conv):
        return conv.out_channels >= _LEAST_WIDENING * conv.in_channels and conv.in_channels % 8 == 0
    is_dense = conv.groups == conv.dilation[0] == 1
    return is_dense and not x.requires_grad and conv.weight.shape[1:].numel() <= _MOST_IN_A_PATCH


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
