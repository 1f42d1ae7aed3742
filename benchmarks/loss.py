"""Resize and loss, forward and backward, beside torch's. Label checks are immediate."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import Cost, Table, measure
from surefoot import ops

Loss = Callable[[Tensor, Tensor], Tensor]


class Workload(NamedTuple):
    loss: str
    logits: tuple[int, int, int, int]
    size: tuple[int, int]
    least_speedup: float = 0
    most_megabytes: float = float("inf")


WORKLOADS = [
    Workload("ce", (16, 150, 64, 64), (512, 512), 15, 150),
    Workload("ce", (8, 19, 64, 128), (512, 1024), 6),
    Workload("ce+dice", (16, 150, 64, 64), (512, 512), 15, 200),
    Workload("ce+dice", (8, 19, 64, 128), (512, 1024)),
    Workload("focal", (16, 150, 64, 64), (512, 512)),
    Workload("lovasz", (8, 19, 64, 128), (512, 1024)),
]
FORMS = {
    "float32": (torch.float32, torch.contiguous_format),
    "bf16, channels-last": (torch.bfloat16, torch.channels_last),
}


def stock_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.interpolate(logits, target.shape[1:], mode="bilinear"), target, ignore_index=255)


def _resized(logits: Tensor, target: Tensor) -> Tensor:
    """In the type and layout in which torch is fastest."""
    exact = logits.to(torch.promote_types(logits.dtype, torch.float32)).contiguous()
    return F.interpolate(exact, target.shape[1:], mode="bilinear")


def stock_with_dice(logits: Tensor, target: Tensor) -> Tensor:
    """With one softmax, and no one-hot labels."""
    logs, classes = _resized(logits, target).log_softmax(1), logits.shape[1]
    losses, labelled = F.nll_loss(logs, target, ignore_index=255, reduction="none"), target != 255
    predicted = (logs.exp().flatten(2) @ labelled.flatten(1)[..., None].to(logs.dtype)).sum((0, 2))
    rows = target.clamp(max=classes).flatten(0, 1)  # Each has sums of its own, so that atomics do not queue.
    overlap, truth = (
        logs.new_zeros(len(rows), classes + 1).scatter_add(1, rows, each.flatten(0, 1)).sum(0)[:-1]
        for each in ((-losses).exp(), torch.ones_like(losses))
    )
    return losses.sum() / labelled.sum() + ((1 - 2 * overlap / (predicted + truth)) * (truth > 0)).mean()


def stock_focal(logits: Tensor, target: Tensor) -> Tensor:
    losses = F.cross_entropy(_resized(logits, target), target, ignore_index=255, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).sum() / (target != 255).sum()


def smp_lovasz(logits: Tensor, target: Tensor) -> Tensor:
    from segmentation_models_pytorch.losses import LovaszLoss

    return LovaszLoss("multiclass", ignore_index=255)(_resized(logits.float(), target), target)


PEERS = {"ce": stock_loss, "ce+dice": stock_with_dice, "focal": stock_focal, "lovasz": smp_lovasz}


def cost(loss: Loss, logits: Tensor, target: Tensor) -> Cost:
    """Memory is what the call adds to its inputs, the gradient included."""
    inputs = torch.cuda.memory_allocated()
    milliseconds, peak = measure(lambda: torch.autograd.grad(loss(logits, target), logits), seconds=0.1)
    return Cost(milliseconds, peak - inputs)


def check(ours: Loss, peer: Loss, logits: Tensor, target: Tensor) -> float:
    """The gradient's relative error. The peer gets float64, so only a few images fit."""
    logits, target = logits[:2].detach().requires_grad_(), target[:2]
    exact = logits.detach().double().requires_grad_()
    found, expected = ours(logits, target), peer(exact, target)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0, check_dtype=False)
    (mine,), (right,) = torch.autograd.grad(found, logits), torch.autograd.grad(expected, exact)
    return ((mine - right).norm() / right.norm()).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("losses", nargs="*", default=list(PEERS), help=f"of {', '.join(PEERS)}")
    chosen = parser.parse_args().losses
    table = Table(
        *("Loss", "Workload", "Logits", "torch, ms", "Ours, ms", "Times faster"),
        *("torch, MB", "Ours, MB", "Gradient's error", "Target"),
    )
    for name, shape, size, least_speedup, most_megabytes in (one for one in WORKLOADS if one.loss in chosen):
        target = torch.randint(shape[1], (shape[0], *size), device="cuda")
        target[torch.rand(target.shape, device="cuda") < 0.1] = 255
        fused: Loss = ops.resize_cross_entropy if name == "ce" else partial(ops.segmentation_loss, loss=name)
        for form, (dtype, layout) in list(FORMS.items())[: 2 if least_speedup else 1]:
            logits = torch.randn(shape, device="cuda").to(dtype, memory_format=layout).requires_grad_()
            error = check(fused, PEERS[name], logits, target)
            theirs, ours = cost(PEERS[name], logits, target), cost(fused, logits, target)
            speedup = theirs.milliseconds / ours.milliseconds
            table.add(
                name,
                f"{' x '.join(map(str, shape))} to {size[0]} x {size[1]}",
                form,
                *(f"{theirs.milliseconds:.1f}", f"{ours.milliseconds:.2f}", f"{speedup:.1f}"),
                *(f"{theirs.peak_bytes / 1e6:,.0f}", f"{ours.peak_bytes / 1e6:,.0f}"),
                *(f"{error:.0e}", f"{least_speedup or ''}"),
                met=speedup >= least_speedup and ours.peak_bytes / 1e6 <= most_megabytes,
            )
    table.finish()


if __name__ == "__main__":
    main()
