"""Comparing SyncBatchNorm on one rank with float64 BatchNorm over all ranks' batches."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from surefoot.nn import SyncBatchNorm

TOLERANCES = {torch.float64: 1e-10, torch.float32: 3e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def contiguous(tensor):
    return tensor.contiguous()


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def strided(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def channel_slice(tensor):
    return channels_last(torch.cat([tensor, tensor], dim=1))[:, tensor.shape[1] :]


@dataclass(frozen=True)
class Case:
    shapes: list  # for each rank, without the channels; ranks beyond the list are empty
    channels: int = 5
    options: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    layer_dtype: torch.dtype = torch.float32
    autocast: bool = False
    layouts: tuple[Callable, ...] = (contiguous,)  # taken in turn by the ranks
    grad_layout: Callable = contiguous
    mean: float = 0.5
    std: float = 2.0
    ranks_without_input_grad: tuple[int, ...] = ()
    tolerance: float | None = None


def assert_near(name, actual, expected, tolerance):
    """Relative to the largest expected value, since sums that cancel have no precision of their own."""
    scale = expected.abs().max().item() if expected.numel() else 0
    actual = actual.detach().cpu().double()
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=tolerance * scale, msg=lambda problem: f"{name}: {problem}"
    )


def check_case(case, device, group=None):
    """Train for two steps. All collectives come before any assertion, so a failure strands no rank."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    generator = torch.Generator().manual_seed(0)
    reference = torch.nn.BatchNorm1d(case.channels, **case.options)
    for parameter in reference.parameters():
        parameter.data.uniform_(0.5, 1.5, generator=generator)
    layer = SyncBatchNorm(case.channels, process_group=group, **case.options)
    layer.load_state_dict(reference.state_dict())
    layer.to(device, case.layer_dtype)
    reference.to(case.layer_dtype).double()

    sizes = [*case.shapes, *[(0, *case.shapes[0][1:])] * ranks][:ranks]
    shapes = [(size[0], case.channels, *size[1:]) for size in sizes]
    comparisons = []
    for _ in range(2):
        noise = [torch.randn(shape, generator=generator) for shape in shapes]
        inputs = [(case.mean + case.std * (part + index)).to(case.dtype) for index, part in enumerate(noise)]
        grads = [(0.5 + torch.randn(shape, generator=generator)).to(case.dtype) for shape in shapes]
        expected_output, expected_grad = _reference_step(reference, inputs, grads, rank)

        values = case.layouts[rank % len(case.layouts)](inputs[rank].to(device, copy=True))
        values.requires_grad_(rank not in case.ranks_without_input_grad)
        with torch.autocast(device.type, torch.bfloat16, enabled=case.autocast):
            output = layer(values)
        output.backward(case.grad_layout(grads[rank].to(device)))
        comparisons.append(("output", _rows(output), expected_output))
        if values.requires_grad:
            comparisons.append(("input gradient", _rows(values.grad), expected_grad))

    for name, parameter in layer.named_parameters():
        summed = parameter.grad.double()
        dist.all_reduce(summed, group=group)
        comparisons.append((f"{name} gradient", summed, getattr(reference, name).grad))
    for name, buffer in layer.named_buffers():
        comparisons.append((name, buffer, getattr(reference, name).double()))

    assert (output.shape, output.dtype) == (values.shape, values.dtype)
    if values.numel() and values.dim() > 3 and values.movedim(1, -1).is_contiguous():
        assert output.movedim(1, -1).is_contiguous(), "channels-last was lost"
    for name, actual, expected in comparisons:
        assert_near(name, actual, expected, case.tolerance or TOLERANCES[case.dtype])


def _rows(tensor):
    return tensor.movedim(1, -1).flatten(end_dim=-2)


def _reference_step(reference, inputs, grads, rank):
    """This rank's rows of the output and of the input gradient."""
    joined = torch.cat([_rows(part) for part in inputs]).double().requires_grad_()
    output = reference(joined) if len(joined) > 1 else _without_variance(reference, joined)
    output.backward(torch.cat([_rows(part) for part in grads]).double())
    counts = [len(_rows(part)) for part in inputs]
    return output.detach().split(counts)[rank], joined.grad.split(counts)[rank]


def _without_variance(reference, joined):
    """What is documented for at most one value, where BatchNorm has no answer."""
    if len(joined):
        reference.num_batches_tracked += 1
        reference.running_mean.lerp_(joined.detach()[0], reference.momentum)
    return 0 * joined * reference.weight + reference.bias
