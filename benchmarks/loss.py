"""Resize and cross-entropy, forward and backward, beside torch's. Label checks are immediate."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import Cost, Table, measure
from surefoot import ops


class Workload(NamedTuple):
    logits: tuple[int, int, int, int]
    size: tuple[int, int]
    least_speedup: float
    most_megabytes: float = float("inf")


WORKLOADS = [Workload((16, 150, 64, 64), (512, 512), 15, 150), Workload((8, 19, 64, 128), (512, 1024), 6)]
FORMS = {
    "float32": (torch.float32, torch.contiguous_format),
    "bf16, channels-last": (torch.bfloat16, torch.channels_last),
}


def stock_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.interpolate(logits, target.shape[1:], mode="bilinear"), target, ignore_index=255)


def cost(loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor, target: Tensor) -> Cost:
    """Memory is what the call adds to its inputs, the gradient included."""
    inputs = torch.cuda.memory_allocated()
    milliseconds, peak = measure(lambda: torch.autograd.grad(loss(logits, target), logits))
    return Cost(milliseconds, peak - inputs)


def main() -> None:
    table = Table(
        "Workload", "Logits", "torch, ms", "Ours, ms", "Times faster", "torch, MB", "Ours, MB", "Target"
    )
    for shape, size, least_speedup, most_megabytes in WORKLOADS:
        target = torch.randint(shape[1], (shape[0], *size), device="cuda")
        target[torch.rand(target.shape, device="cuda") < 0.1] = 255
        for form, (dtype, layout) in FORMS.items():
            logits = torch.randn(shape, device="cuda").to(dtype, memory_format=layout).requires_grad_()
            expected = stock_loss(logits.detach().float(), target)
            torch.testing.assert_close(ops.resize_cross_entropy(logits, target), expected, rtol=1e-4, atol=0)
            theirs, ours = cost(stock_loss, logits, target), cost(ops.resize_cross_entropy, logits, target)
            speedup = theirs.milliseconds / ours.milliseconds
            table.add(
                f"{' x '.join(map(str, shape))} to {size[0]} x {size[1]}",
                form,
                *(f"{theirs.milliseconds:.1f}", f"{ours.milliseconds:.2f}", f"{speedup:.1f}"),
                *(f"{theirs.peak_bytes / 1e6:,.0f}", f"{ours.peak_bytes / 1e6:,.0f}", f"{least_speedup}"),
                met=speedup >= least_speedup and ours.peak_bytes / 1e6 <= most_megabytes,
            )
    table.finish()


if __name__ == "__main__":
    main()
