from surefoot.ops._pointwise import pointwise_conv, reference
from tests.ops.specs.batch_norm import values
from tests.ops.tester.spec import Call, OpSpec

SPECS = [
    OpSpec(
        pointwise_conv,
        reference.pointwise_conv,
        samples={
            "typical": lambda: Call(values(2, 8, 2, 2), values(3, 8), values(3, 1)[:, 0], values(2, 3, 2, 2)),
            "several tiles": lambda: Call(values(2, 35, 9, 8), values(70, 35)),
            "deep": lambda: Call(values(2, 70, 3, 11), values(6, 70), values(6, 1)[:, 0]),
            "no images": lambda: Call(values(0, 8, 2, 2), values(3, 8)),
        },
        errors={"channels": (lambda: Call(values(1, 4, 3, 3), values(3, 5)), r"shape \(out, 4\)")},
    )
]
