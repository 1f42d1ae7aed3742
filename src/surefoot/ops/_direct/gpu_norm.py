"""The steps of batch normalisation, between which ranks are joined, in Triton. A program owns a channel."""

import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel

_BLOCK, _WARPS = 4096, 16


def channel_sums(
    values: Tensor, mean: Tensor | None, other: Tensor | None, first: Tensor, second: Tensor | None
) -> None:
    images, channels, size = values.shape
    given = values.contiguous(), mean, other, first, second, images, channels, size
    _channel_sums.launch(channels, *given, BLOCK=_BLOCK, warps=_WARPS)


def normalize(
    values: Tensor, mean: Tensor, var: Tensor, weight: Tensor | None, bias: Tensor | None,
    running_mean: Tensor | None, running_var: Tensor | None, momentum: Tensor, norm: Tensor, std: Tensor,
    result: Tensor, eps: float, unbiasing: float,
) -> None:  # fmt: skip
    images, channels, size = values.shape
    given = (
        values.contiguous(),
        mean,
        var,
        weight,
        bias,
        running_mean,
        running_var,
        momentum,
        norm,
        std,
        result,
    )
    _normalize.launch(channels, *given, images, channels, size, eps, unbiasing, BLOCK=_BLOCK, warps=_WARPS)


def normalize_backward(
    incoming: Tensor, weight: Tensor, of_weight: Tensor, of_bias: Tensor, norm: Tensor, std: Tensor,
    result: Tensor,
) -> None:  # fmt: skip
    given = incoming.contiguous(), weight, of_weight, of_bias, norm, std, result, *norm.shape
    _normalize_backward.launch(norm.shape[1], *given, BLOCK=_BLOCK, warps=_WARPS)


@triton.jit
def _cells(
    start: tl.tensor, images: tl.tensor, channels: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """The offsets of this program's next values, and which of them there are."""
    place = start + tl.arange(0, BLOCK)
    return place + (place // size * (channels - 1) + tl.program_id(0)) * size, place < images * size


@Kernel
def _channel_sums(
    values: tl.tensor, mean: tl.tensor, other: tl.tensor, first: tl.tensor, second: tl.tensor,
    images: tl.int64, channels: tl.int64, size: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    channel, start = tl.program_id(0), tl.zeros([], tl.int64)
    totals = tl.zeros([BLOCK], tl.float32)
    products = tl.zeros([BLOCK], tl.float32)
    while start < images * size:
        cells, inside = _cells(start, images, channels, size, BLOCK)
        value = tl.load(values + cells, inside, 0.0).to(tl.float32)
        if mean is not None:
            value = tl.where(inside, value - tl.load(mean + channel), 0.0)
            value *= value
        if other is not None:
            products += value * tl.load(other + cells, inside, 0.0)
        totals += value
        start += BLOCK
    if other is None:
        tl.store(first + channel, tl.sum(totals) / (images * size))
    else:
        tl.store(first + channel, tl.sum(totals))
        tl.store(second + channel, tl.sum(products))


@Kernel
def _normalize(
    values: tl.tensor, mean: tl.tensor, var: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    running_mean: tl.tensor, running_var: tl.tensor, momentum: tl.tensor, norm: tl.tensor, std: tl.tensor,
    result: tl.tensor, images: tl.int64, channels: tl.int64, size: tl.int64, eps: tl.float32,
    unbiasing: tl.float32, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    channel, start = tl.program_id(0), tl.zeros([], tl.int64)
    centre, variance = tl.load(mean + channel), tl.load(var + channel)
    spread = tl.sqrt(variance + eps)
    tl.store(std + channel, spread)
    while start < images * size:
        cells, inside = _cells(start, images, channels, size, BLOCK)
        value = (tl.load(values + cells, inside).to(tl.float32) - centre) / spread
        tl.store(norm + cells, value, inside)
        if weight is not None:
            value = value * tl.load(weight + channel) + tl.load(bias + channel)
        tl.store(result + cells, value, inside)
        start += BLOCK
    if running_mean is not None:
        rate, old_mean, old_var = (
            tl.load(momentum),
            tl.load(running_mean + channel),
            tl.load(running_var + channel),
        )
        tl.debug_barrier()
        tl.store(running_mean + channel, old_mean + rate * (centre - old_mean))
        tl.store(running_var + channel, old_var + rate * (variance * unbiasing - old_var))


@Kernel
def _normalize_backward(
    incoming: tl.tensor, weight: tl.tensor, of_weight: tl.tensor, of_bias: tl.tensor, norm: tl.tensor,
    std: tl.tensor, result: tl.tensor, images: tl.int64, channels: tl.int64, size: tl.int64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    channel, start, count = tl.program_id(0), tl.zeros([], tl.int64), (images * size).to(tl.float32)
    scale = tl.load(weight + channel) / tl.load(std + channel)
    slope, shift = tl.load(of_weight + channel) / count, tl.load(of_bias + channel) / count
    while start < images * size:
        cells, inside = _cells(start, images, channels, size, BLOCK)
        value = (
            tl.load(incoming + cells, inside).to(tl.float32) - tl.load(norm + cells, inside) * slope - shift
        )
        tl.store(result + cells, value * scale, inside)
        start += BLOCK
