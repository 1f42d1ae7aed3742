import torch

from surefoot.ops._max_pool import max_pool, reference
from tests.ops.specs.batch_norm import values
from tests.ops.tester.spec import Call, OpSpec

SPECS = [
    OpSpec(
        max_pool,
        reference.max_pool,
        samples={
            "typical": lambda: Call(values(2, 8, 3, 4)),
            "rounded up": lambda: Call(values(1, 7, 4, 41), True),
            "ties": lambda: Call(torch.ones(1, 2, 5, 4, requires_grad=True)),
        },
        errors={"rows": (lambda: Call(values(4, 3)), "must have shape")},
    )
]
