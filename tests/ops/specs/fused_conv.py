import torch

from surefoot.ops._fused_conv import fused_conv, reference
from tests.ops.tester.spec import Call, OpSpec


def convolution(shape, weight, geometry, activation=None, residual=False):
    tensors = [torch.randn(shape), torch.randn(weight), torch.randn(weight[0])]
    added = torch.randn_like(reference.fused_conv(*tensors, None, geometry)) if residual else None
    return Call(*tensors, added, geometry, activation)


SPECS = [
    OpSpec(
        fused_conv,
        reference.fused_conv,
        samples={
            "typical": lambda: convolution((2, 8, 5, 4), (16, 8, 3, 3), (1, 1, 1), "relu", residual=True),
            "stem": lambda: convolution((1, 3, 21, 26), (11, 3, 7, 7), (2, 3, 1), "hardswish"),
            "pointwise": lambda: convolution((2, 72, 9, 15), (72, 72, 1, 1), (2, 0, 1), "silu"),
            "dilated": lambda: convolution((1, 8, 6, 9), (5, 8, 3, 3), (1, 2, 2)),
            "depthwise": lambda: convolution((2, 40, 9, 13), (40, 1, 3, 3), (2, 1, 1), "relu6", True),
            "depthwise, dilated": lambda: convolution((2, 3, 11, 5), (3, 1, 5, 5), (1, 4, 2), None, True),
            "no images": lambda: convolution((0, 4, 3, 3), (4, 4, 1, 1), (1, 0, 1)),
        },
        errors={
            "channels": (lambda: Call(torch.ones(1, 4, 3, 3), torch.ones(4, 5, 1, 1), torch.ones(4)), "deep"),
            "small": (lambda: Call(torch.ones(1, 4, 2, 9), torch.ones(4, 4, 3, 3), torch.ones(4)), "kernel"),
        },
        other_variants=("depthwise",),
    )
]
