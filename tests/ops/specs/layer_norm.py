import torch

from surefoot.ops._layer_norm import add_layer_norm, reference
from tests.ops.tester.spec import Call, OpSpec


def call(*shape, vector=None):
    vectors = (torch.randn(vector or shape[2]) for _ in range(3))
    return Call(*(each.requires_grad_() for each in (torch.randn(shape) + 1, torch.randn(shape), *vectors)))


SPECS = [
    OpSpec(
        add_layer_norm,
        reference.add_layer_norm,
        samples={
            "small": lambda: call(2, 3, 12),
            "several programs": lambda: call(2, 5, 384),
            "no tokens": lambda: call(0, 3, 12),
        },
        errors={
            "vector": (lambda: call(2, 3, 12, vector=4), r"scale has shape \(4,\)"),
            "too wide": (lambda: call(1, 1, 8193), "1 to 8192"),
        },
    )
]
