import torch

from surefoot.ops._widening import reference, widen_and_normalize
from tests.ops.specs.batch_norm import values
from tests.ops.tester.spec import Call, OpSpec


def layer(shape, outputs, size=1, residual=False, **options):
    features, kernel = values(*shape).requires_grad_(size == 1), values(outputs, shape[1], size, size)
    shortcut = values(shape[0], outputs, *shape[2:]) if residual else None
    return Call(
        features, kernel, values(outputs, 1)[:, 0], values(outputs, 1)[:, 0], residual=shortcut, **options
    )


SPECS = [
    OpSpec(
        widen_and_normalize,
        reference.widen_and_normalize,
        samples={
            "typical": lambda: layer((2, 8, 2, 2), 8, activation="relu", residual=True),
            "several tiles": lambda: layer((2, 35, 9, 8), 70, activation="hardswish"),
            "images": lambda: layer((2, 3, 6, 8), 16, 3, stride=2, padding=(0, 1), activation="relu"),
            "no images": lambda: layer((0, 8, 2, 2), 8),
        },
        errors={
            "residual": (lambda: layer((2, 4, 2, 2), 8, activation="silu", residual=True), "relu or None"),
            "gradient": (lambda: layer((2, 4, 2, 2), 8, stride=2), "must be images"),
        },
        tolerances={torch.float16: 4e-3, torch.bfloat16: 3e-2},  # Small matrices are rounded, as weights are.
    )
]
