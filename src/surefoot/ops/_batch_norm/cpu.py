"""The passes of batch normalization on the CPU, in plain torch. A table has one row."""

import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot._runtime.layout import arithmetic_dtype
from surefoot.ops._batch_norm.layer import Layer


def moments(values: Tensor, count: Tensor | None, batches: Tensor | None) -> Tensor:
    """Each channel's mean, sum of squared deviations and number of values."""
    rows = _rows(values, count)
    mean = rows.sum(0) / max(len(rows), 1)
    if batches is not None:
        batches.add_(len(rows) > 0)
    return torch.stack([mean, (rows - mean).square().sum(0), torch.full_like(mean, len(rows))])[None]


def merge_moments(table: Tensor) -> Tensor:
    means, squares, counts = table.unbind(1)
    mean = (means * counts).sum(0) / counts.sum(0).clamp(min=1)
    return torch.stack([mean, (squares + counts * (means - mean).square()).sum(0), counts.sum(0)])[None]


def settle(statistics: Tensor, table: Tensor, running: tuple, momentum: float | None, eps: float) -> None:
    """Fill a layer's `statistics`, and update its `running` mean and variance."""
    (mean, squares, total), batches = merge_moments(table)[0], running[2]
    statistics.copy_(torch.stack([mean, (squares / total.clamp(min=1) + eps).rsqrt(), total]))
    if running[0] is not None:
        rate = momentum if momentum is not None else 0 if batches is None else 1 / max(int(batches), 1)
        for least, (old, new) in enumerate(zip(running, (mean, squares / (total - 1)), strict=False)):
            if total[0] > least:
                old.data.lerp_(new.to(old.dtype), rate)


def normalize(
    layer: Layer, residual: Tensor | None, fixed: tuple[Tensor, Tensor] | None, eps: float, output: Tensor
) -> None:
    """Given a `fixed` mean and variance, it first fills the layer's statistics from those."""
    if fixed is not None:
        mean, variance = (each.to(layer.statistics) for each in fixed)
        layer.statistics.copy_(torch.stack([mean, (variance + eps).rsqrt(), torch.ones_like(mean)]))
    _fill(output, _activated(layer, _affine(layer, residual)))


def gradient_sums(layer: Layer, gradient: Tensor, kept: Tensor | None, to_residual: Tensor | None) -> Tensor:
    """The gradients of the bias and the weight."""
    inner = _inner_gradient(layer, gradient, kept)
    if to_residual is not None:
        _fill(to_residual, inner)
    return torch.stack([inner.sum(0), (inner * _standardized(layer)).sum(0)])


def input_gradient(layer: Layer, gradient: Tensor, sums: Tensor | None, to_values: Tensor) -> None:
    """Without the `gradient_sums` of the whole batch, the statistics count as fixed."""
    inner, (_, scale, total) = _inner_gradient(layer, gradient, None), layer.statistics
    if sums is not None:
        inner = inner - (sums[0] + _standardized(layer) * sums[1]) / total
    _fill(to_values, inner * (scale if layer.weight is None else scale * layer.weight))


def _rows(values: Tensor, count: Tensor | None) -> Tensor:
    real = values if count is None else values[: max(int(count), 0)]
    return real.movedim(1, -1).flatten(0, -2).to(arithmetic_dtype(values))


def _fill(result: Tensor, rows: Tensor) -> None:
    flat = result.movedim(1, -1).view(-1, result.shape[1])
    flat[: len(rows)], flat[len(rows) :] = rows, 0


def _standardized(layer: Layer) -> Tensor:
    return (_rows(layer.values, layer.samples) - layer.statistics[0]) * layer.statistics[1]


def _affine(layer: Layer, residual: Tensor | None) -> Tensor:
    x = _standardized(layer) if layer.weight is None else _standardized(layer) * layer.weight
    x = x if layer.bias is None else x + layer.bias
    return x if residual is None else x + _rows(residual, layer.samples)


def _gated(layer: Layer, x: Tensor) -> Tensor:
    if layer.gate is None:
        return x
    return x * layer.gate.repeat_interleave(layer.values.shape[2:].numel(), dim=0)[: len(x)]


def _activated(layer: Layer, x: Tensor) -> Tensor:
    return _gated(layer, x if layer.activation is None else getattr(F, layer.activation)(x))


def _inner_gradient(layer: Layer, gradient: Tensor, kept: Tensor | None) -> Tensor:
    """From before the activation. `kept` is the output of a bare ReLU, or else the residual."""
    inner, aten = _gated(layer, _rows(gradient, layer.samples)), torch.ops.aten
    if layer.activation is None:
        return inner
    is_output = kept is not None and layer.activation == "relu" and layer.gate is None
    x = _rows(kept, layer.samples) if kept is not None and is_output else _affine(layer, kept)
    if layer.activation in ("relu", "relu6"):
        return aten.hardtanh_backward(inner, x, 0, 6 if layer.activation == "relu6" else torch.inf)
    return getattr(aten, f"{layer.activation}_backward")(inner, x)
