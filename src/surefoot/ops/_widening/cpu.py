"""The passes of a widening convolution and its norm, in plain torch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot.ops._batch_norm import cpu as norm
from surefoot.ops._batch_norm.layer import Layer
from surefoot.ops._pointwise.cpu import rows


def patches(images: Tensor, size: int, stride: int, padding: tuple[int, int], result: Tensor) -> None:
    windows = F.pad(images, padding * 2).unfold(2, size, stride).unfold(3, size, stride)
    flat = windows.permute(0, 4, 5, 1, 2, 3).flatten(1, 3)
    result.zero_()[:, : flat.shape[1]] = flat


def statistics(
    layer: Layer, matrix: Tensor, running: Any, momentum: float | None, eps: float,
    rounded: Tensor, scatter: Tensor, sums: Tensor,
) -> None:  # fmt: skip
    x, matrix = rows(layer.values).to(sums.dtype), rounded.copy_(matrix).to(sums.dtype)
    mean = sums.copy_(x.sum(0)) / max(len(x), 1)
    squares = (scatter.copy_(matrix @ ((x - mean).T @ (x - mean))) * matrix).sum(1).clamp(min=0)
    if running[2] is not None:
        running[2].add_(len(x) > 0)
    table = torch.stack([matrix @ mean, squares, torch.full_like(squares, len(x))])
    norm.settle(layer.statistics, table[None], running, momentum, eps)


def _wide(layer: Layer, matrix: Tensor) -> Layer:
    x = layer.values.movedim(1, -1).to(layer.statistics.dtype)
    return layer._replace(values=F.linear(x, matrix.to(x.dtype)).movedim(-1, 1))


def widen(layer: Layer, matrix: Tensor, residual: Tensor | None, output: Tensor) -> None:
    norm.normalize(_wide(layer, matrix), residual, None, 0.0, output)


def gradients(
    layer: Layer, gradient: Tensor, inner: Tensor | None, matrix: Tensor, scatter: Tensor, sums: Tensor,
    to_matrix: Tensor, to_vectors: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Leaves the gradient from before any activation in `inner`, and returns the parts of the features'.

    The first is the matrix times the norm's scale, room for a square one, and the matrix times the variance's
    part. The second is minus the means of `inner` and of the features.
    """
    if layer.activation is not None:
        inner = torch.empty_like(gradient) if inner is None else inner
        norm.gradient_sums(_wide(layer, matrix), gradient, None, inner)
        gradient = inner
    x, inner, matrix = (each.to(sums.dtype) for each in (rows(layer.values), rows(gradient), matrix))
    inverse_std, total = layer.statistics[1, :, None], max(len(x), 1)
    products = inner.T @ (x - sums / total)
    scale, to_weight = inverse_std * layer.weight[:, None], (products * matrix).sum(1, True) * inverse_std  # type: ignore[index]
    slope = scale * inverse_std * to_weight / total
    to_vectors.copy_(torch.stack([inner.sum(0), to_weight[:, 0]]))
    to_matrix.copy_(scale * products - slope * scatter)
    factors = torch.cat([scale * matrix, x.new_zeros(len(sums), len(sums)), -slope * matrix])
    return factors.to(gradient.dtype), (torch.cat([to_vectors[0], sums]) / -total).to(gradient.dtype)
