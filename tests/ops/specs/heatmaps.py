import torch

from surefoot.ops._heatmaps import draw_heatmaps, reference
from tests.ops.tester.spec import Call, OpSpec


def peaks(*samples):
    return torch.tensor(samples, dtype=torch.int32)


SPECS = [
    OpSpec(
        draw_heatmaps,
        reference.draw_heatmaps,
        samples={
            "typical": lambda: Call(
                peaks([[3, 4, 1, 2], [4, 6, 1, 3]], [[0, 8, 0, 2], [2, 2, -1, 2]]), (7, 9, 2)
            ),
            "wide or outside": lambda: Call(
                peaks([[5, 5, 0, 2**30], [12, 0, 0, 2], [0, -1, 0, 2], [1, 1, 1, 2], [1, 1, 0, -1]]),
                (12, 13, 1),
            ),
            "none": lambda: Call(torch.zeros(2, 0, 4, dtype=torch.int32), (3, 3, 1)),
        },
        errors={"columns": (lambda: Call(peaks([[1, 2, 3]]), (4, 4, 1)), "must have shape")},
    )
]
