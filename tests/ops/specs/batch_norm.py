import torch

from surefoot.ops._batch_norm import batch_norm_act, reference
from tests.ops.tester.spec import Call, OpSpec


def values(*shape):
    return (torch.randn(shape) + 0.5).movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()


def norm(*shape, residual=False, **options):
    vectors = (torch.randn(shape[1]).mul(2).requires_grad_() for _ in range(2))
    return Call(values(*shape), *vectors, residual=values(*shape) if residual else None, **options)


def padded(real, **options):
    call = norm(70, 40, residual=True, count=torch.tensor([real]), **options)
    for tensor in (call.args[0], call.kwargs["residual"]):
        tensor.detach()[max(real, 0) :] = torch.nan
    return call


def fixed():
    running = (torch.randn(6), torch.rand(6) + 0.1, None)
    return norm(2, 6, 5, running=running, training=False, activation="relu6")


SPECS = [
    OpSpec(
        batch_norm_act,
        reference.batch_norm_act,
        samples={
            "typical": lambda: norm(2, 8, 2, 2, activation="relu", residual=True),
            "several parts and blocks": lambda: norm(2, 72, 9, 5, activation="hardswish"),
            "a long table": lambda: norm(300, 15),
            "gated": lambda: norm(3, 4, 2, 3, activation="silu", residual=True, gate=torch.rand(3, 4)),
            "running statistics": fixed,
            "padded": lambda: padded(37, activation="relu"),
            "all padding": lambda: padded(-1),
            "no weights": lambda: Call(values(5, 3), None, None),
            "no rows": lambda: norm(0, 4),
        },
        errors={
            "channels": (lambda: Call(values(3, 4), torch.ones(5), None), r"must have shape \(4\)"),
            "activation": (lambda: norm(3, 4, activation="gelu"), "one of relu, relu6"),
            "residual": (lambda: Call(values(3, 4), None, None, residual=values(2, 4)), r"shape \(3, 4\)"),
            "count": (lambda: norm(3, 4, count=torch.tensor([1, 2])), "count has shape"),
        },
    )
]
