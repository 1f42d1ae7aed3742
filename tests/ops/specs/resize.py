import torch

from surefoot import ops
from surefoot.ops._resize import reference
from tests.ops.tester.spec import Call, OpSpec


def maps(*shape, channels_last=False):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.randn(shape).contiguous(memory_format=layout).requires_grad_()


SPECS = [
    OpSpec(
        ops.resize_bilinear,
        reference.resize_bilinear,
        samples={
            "enlarge": lambda: Call(maps(2, 8, 3, 2, channels_last=True), (7, 8)),
            "aligned": lambda: Call(maps(2, 3, 4, 5), (13, 9), True),
            "odd depth": lambda: Call(maps(1, 65, 2, 3, channels_last=True), (5, 4)),
            "shrink": lambda: Call(maps(1, 2, 17, 23), (5, 4)),
            "shrink aligned to one": lambda: Call(maps(1, 2, 5, 6), (1, 3), True),
            "from one pixel": lambda: Call(maps(2, 4, 1, 1), (9, 6)),
            "from one pixel aligned": lambda: Call(maps(2, 4, 1, 1), (9, 6), True),
            "from one strided pixel": lambda: Call(maps(2, 4, 1, 1), (3, 2)).strided(),
            "one channel": lambda: Call(maps(2, 1, 2, 3, channels_last=True), (5, 4)),
            "one side unchanged": lambda: Call(maps(1, 2, 4, 5), (4, 11)),
            "no images": lambda: Call(maps(0, 2, 4, 5), (8, 10)),
            "no rows": lambda: Call(maps(1, 2, 4, 5), (0, 10)),
        },
        errors={
            "rank": (lambda: Call(maps(2, 3, 4), (8, 8)), r"features has shape \(2, 3, 4\)"),
            "dtype": (
                lambda: Call(torch.ones(1, 1, 2, 2, dtype=torch.uint8), (8, 8)),
                "features is torch.uint8",
            ),
            "no source": (lambda: Call(maps(1, 1, 0, 2), (8, 8)), "at least one"),
            "one side": (lambda: Call(maps(1, 1, 2, 2), 8), "size is 8"),
            "fractional size": (lambda: Call(maps(1, 1, 2, 2), (8, 4.5)), "two integers"),
        },
    )
]
