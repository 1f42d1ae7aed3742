"""Batch normalization, a residual and an activation, in two passes over channels-last memory each way.

The first pass leaves a table with a row for each part of the batch, and those rows are added in a fixed
order. Across ranks, each rank is one such part.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from surefoot._runtime.arguments import FLOATS, bad_argument, check_devices, check_tensor
from surefoot._runtime.compiling import compiled_together
from surefoot._runtime.declare import kernels, operator
from surefoot._runtime.layout import arithmetic_dtype
from surefoot.ops._batch_norm.layer import ACTIVATIONS, Layer, as_rows, empty_rows

_OP = "batch_norm_act"


class _Settings(NamedTuple):
    training: bool
    momentum: float | None
    eps: float
    activation: str | None
    group: Any
    table: Tensor | None


def batch_norm_act(
    values: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: tuple[Tensor, Tensor, Tensor | None] | None = None,
    *,
    training: bool = True,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    activation: str | None = None,
    residual: Tensor | None = None,
    count: Tensor | None = None,
    gate: Tensor | None = None,
    group: "dist.ProcessGroup | None" = None,
    table: Tensor | None = None,
) -> Tensor:
    """`activation(norm(values) + residual) * gate` for `(N, C, ...)` values, with channels last in memory.

    Args:
        running: The mean, the variance and the number of batches, which training updates in place.
        count: One integer on the device. Samples from that one on are never read, and give zeros.
        gate: `(N, C)` factors, such as channel dropout's. They get no gradient.
        group: The ranks whose batches are normalized as one.
        table: The first pass's result, if the kernel that made `values` left it and counted the batch.
    """
    mean, variance, batches = running or (None, None, None)
    check_activation(_OP, activation)
    check_tensor(_OP, "values", values, ("N", "C", *"DHW"[: max(getattr(values, "ndim", 0) - 2, 0)]), FLOATS)
    vectors = {"weight": weight, "bias": bias, "running_mean": mean, "running_var": variance}
    for name, vector in vectors.items():
        if vector is not None:
            check_tensor(_OP, name, vector, values.shape[1:2], FLOATS)
    check_extras(_OP, values, residual, count, gate)
    check_devices(_OP, values=values, **vectors, batches=batches)
    if any(each is not None and not each.is_contiguous() for each in (mean, variance)):
        raise bad_argument(_OP, "running", "strided", "contiguous")

    settings = _Settings(training or running is None, momentum, eps, activation, group, table)
    values, residual = as_rows(values), None if residual is None else as_rows(residual)
    weight, bias, gate = (None if each is None else each.contiguous() for each in (weight, bias, gate))
    if not torch.is_grad_enabled():
        tensors = (values, weight, bias, residual, gate, count, mean, variance, batches)
        return _forward(*tensors, settings)[0]
    if group is not None and not any(each is not None and each.requires_grad for each in (values, weight)):
        values = values.detach().requires_grad_()  # Or another rank would wait forever in its backward pass.
    return _BatchNormAct.apply(values, weight, bias, residual, gate, count, mean, variance, batches, settings)


def check_activation(source: str, activation: str | None) -> None:
    if activation is not None and activation not in ACTIVATIONS:
        raise bad_argument(source, "activation", repr(activation), f"None or one of {', '.join(ACTIVATIONS)}")


def check_extras(
    source: str, values: Tensor, residual: Tensor | None, count: Tensor | None, gate: Tensor | None
) -> None:
    if residual is not None:
        check_tensor(source, "residual", residual, values.shape, FLOATS)
    if count is not None:
        check_tensor(source, "count", count, [1] * getattr(count, "ndim", 0), (torch.int32, torch.int64))
    if gate is not None:
        check_tensor(source, "gate", gate, values.shape[:2], FLOATS)
    check_devices(source, input=values, residual=residual, count=count, gate=gate)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    *tensors, settings = arguments
    if settings.group is None and settings.table is None:
        return _batch_norm_act(*tensors, *settings[:-2])
    return _normalize(*tensors, *settings)  # An operator cannot take a group.


def _empty_results(values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty_rows(values), values.new_empty((3, values.shape[1]), dtype=arithmetic_dtype(values))


@operator(fake=_empty_results, mutates=("mean", "variance", "batches"))
@compiled_together
def _batch_norm_act(
    values: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, gate: Tensor | None,
    count: Tensor | None, mean: Tensor | None, variance: Tensor | None, batches: Tensor | None,
    training: bool, momentum: float | None, eps: float, activation: str | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    tensors = (values, weight, bias, residual, gate, count, mean, variance, batches)
    return _normalize(*tensors, training, momentum, eps, activation, None, None)


def _normalize(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The output, and each channel's mean, inverse deviation and number of values."""
    values, weight, bias, residual, gate, count, mean, variance, batches, *settings = arguments
    training, momentum, eps, activation, group, table = settings
    passes, (output, statistics) = kernels(__name__, values), _empty_results(values)
    if training and table is None:
        table = passes.moments(values, count, batches if group is None else None)
    if training and group is not None:
        # Each rank fills its own row, so the sum is an exact gather that every backend offers.
        own, table = passes.merge_moments(table), statistics.new_zeros(group.size(), *statistics.shape)
        table[dist.get_rank(group)] = own[0]
        dist.all_reduce(table, group=group)
        if batches is not None:
            batches.add_(table[:, 2, 0].any())
    if training:
        passes.settle(statistics, table, (mean, variance, batches), momentum, eps)
    layer = Layer(values, weight, bias, statistics, gate, count, activation)
    passes.normalize(layer, residual, None if training else (mean, variance), eps, output)
    return output, statistics


def _empty_gradients(gradient: Tensor, values: Tensor, kept: Tensor | None, *_: Any) -> list[Tensor]:
    """For the values; for the bias and the weight; and for the residual, unless that is `gradient` itself."""
    to_vectors = values.new_empty((2, values.shape[1]), dtype=arithmetic_dtype(values))
    return [empty_rows(gradient), to_vectors, *([] if kept is None else [empty_rows(gradient)])]


@operator(fake=_empty_gradients)
@compiled_together
def _batch_norm_act_backward(
    gradient: Tensor, values: Tensor, kept: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    statistics: Tensor, gate: Tensor | None, count: Tensor | None, activation: str | None, training: bool,
) -> list[Tensor]:  # fmt: skip
    layer = Layer(values, weight, bias, statistics, gate, count, activation)
    return _differentiate(gradient, layer, kept, training, None)


def _differentiate(
    gradient: Tensor, layer: Layer, kept: Tensor | None, training: bool, group: Any
) -> list[Tensor]:
    passes, to_values = kernels(__name__, gradient), empty_rows(gradient)
    to_residual = None if kept is None else empty_rows(gradient)
    own = sums = passes.gradient_sums(layer, gradient, kept, to_residual)
    if to_residual is not None:  # The first pass has left the gradient from before the activation.
        gradient, layer = to_residual, layer._replace(gate=None, activation=None)
    if group is not None:
        dist.all_reduce(sums := own.clone(), group=group)
    passes.input_gradient(layer, gradient, sums if training else None, to_values)
    return [to_values, own, *([] if to_residual is None else [to_residual])]


class _BatchNormAct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        values, weight, bias, residual, gate, count, *_, settings = arguments
        output, statistics = _forward(*arguments)
        kept = None
        if residual is not None and not (settings.activation is None and gate is None and count is None):
            # The next layer keeps the output anyway, and that tells where a ReLU was open.
            kept = output if settings.activation == "relu" and gate is None else residual
        ctx.save_for_backward(values, kept, weight, bias, statistics, gate, count)
        ctx.settings = settings._replace(table=None)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, kept, *others = ctx.saved_tensors
        training, _, _, activation, group, _ = ctx.settings
        gradient, values = as_rows(gradient), as_rows(values)
        if group is None:
            results = _batch_norm_act_backward(gradient, values, kept, *others, activation, training)
        else:
            results = _differentiate(
                gradient, Layer._make([values, *others, activation]), kept, training, group
            )
        to_bias, to_weight = results[1].unbind()
        gradients = (results[0], to_weight, to_bias, gradient if kept is None else results[2])
        return *(one if ctx.needs_input_grad[i] else None for i, one in enumerate(gradients)), *[None] * 6
