"""What an operator tells the tester, and how its results are compared."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# Largest error allowed, as a share of the largest reference value.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


class Call:
    """The arguments of one call. Tensors that require a gradient have theirs checked too."""

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs

    def map(self, change):
        def changed(tensor):
            return change(tensor.detach()).requires_grad_(tensor.requires_grad)

        args, kwargs = tree_map_only(torch.Tensor, changed, (self.args, self.kwargs))
        return Call(*args, **kwargs)

    def to(self, device):
        return self.map(lambda tensor: tensor.to(device))

    def cast(self, dtype):
        return self.map(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def strided(self):
        return self.map(with_gaps)

    @property
    def tensors(self):
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, torch.Tensor)]

    @property
    def differentiable(self):
        return [tensor for tensor in self.tensors if tensor.requires_grad]


@dataclass(frozen=True)
class OpSpec:
    """Samples are made in float32 on the CPU, after seeding. The first is small and typical."""

    function: Callable
    reference: Callable
    samples: dict[str, Callable[[], Call]]
    errors: dict[str, tuple[Callable[[], Call], str]]
    aliases: tuple[str, ...] = ()  # Public functions that only call this one.
    other_variants: tuple[str, ...] = ()  # Samples that reach kernel code which the first does not.
    has_kernel: bool = True
    tolerances: dict[torch.dtype, float] = field(default_factory=dict)

    @property
    def name(self):
        return self.function.__name__

    def sample(self, name=None):
        torch.manual_seed(0)
        return self.samples[name or next(iter(self.samples))]()


def with_gaps(tensor):
    """The same values, at an odd address and with a gap after each."""
    return torch.stack([torch.zeros_like(tensor), tensor], dim=-1)[..., 1]


def results(function, call):
    """The outputs, then the gradients for a fixed incoming gradient that is not contiguous."""
    outputs = tree_leaves(function(*call.args, **call.kwargs))
    tracked = [output for output in outputs if output.requires_grad]
    if not call.differentiable or not tracked:
        return outputs
    generator = torch.Generator().manual_seed(1)
    incoming = [
        with_gaps((torch.randint(1, 9, out.shape, generator=generator) * 8).to(out)) for out in tracked
    ]
    return [*outputs, *torch.autograd.grad(tracked, call.differentiable, incoming)]


def assert_matches_reference(spec, call):
    actual = results(spec.function, call)
    expected = results(spec.reference, call.to("cpu").cast(torch.float64))
    given = next((tensor.dtype for tensor in call.tensors if tensor.is_floating_point()), torch.float32)
    assert len(actual) == len(expected)
    for index, (ours, right) in enumerate(zip(actual, expected, strict=True)):
        assert ours.device == call.tensors[0].device
        ours, right = ours.detach().cpu(), right.detach()
        tolerance = 0.0
        if ours.is_floating_point():
            assert ours.dtype in (given, torch.float32)
            share = (TOLERANCES | spec.tolerances)[ours.dtype]
            tolerance = share * right.abs().max().item() + share / 100 if right.numel() else 0.0
            ours = ours.double()
        torch.testing.assert_close(
            ours, right, rtol=0, atol=tolerance, msg=lambda text, index=index: f"result {index}: {text}"
        )
