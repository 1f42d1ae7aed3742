"""One training step (loss with accuracy, backward, SGD) beside mmsegmentation and tuned plain PyTorch.

The batch is 16 x 512 x 512 with 150 classes, and is already on the GPU.
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.loss import stock_loss
from benchmarks.measure import Cost, Table, measure
from benchmarks.peers import mmsegmentation
from benchmarks.trainer import training
from surefoot import create_model
from surefoot._engine.stepper import training_stream
from surefoot._tasks.inputs import Normalizer

LEAST_SPEEDUPS = {"fast_scnn": 12, "bisenetv2": 8, "icnet": 6, "lraspp": 2.5, "pspnet": 2.5}
CLASSES, RATE = 150, 0.01
DEVICE = torch.device("cuda", 0)


def surefoot_step(name: str, images: Tensor, labels: Tensor) -> Cost:
    settings = {"optimizer": "sgd", "weight_decay": 5e-4, "class_weights": None, "ohem_threshold": None}
    batch = {"images": images, "labels": labels}
    with training_stream(DEVICE):
        model = create_model(name, CLASSES).to(DEVICE, memory_format=torch.channels_last)
        with training("segmentation", model, batch, **settings) as step:
            cost = measure(lambda: step(RATE), warm_up=4)
            assert step(RATE).isfinite().all()
    return cost


def eager_step(
    model: nn.Module, loss: Callable[[], Tensor], *, bf16: bool, fused: bool | None = None
) -> Cost:
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9, weight_decay=5e-4, fused=fused)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=bf16):
            total = loss()
        total.backward()
        optimizer.step()
        optimizer.zero_grad()

    return measure(step, warm_up=2, least=3)


def peer_steps(name: str, images: Tensor, labels: Tensor) -> tuple[list[Cost], Cost]:
    """mmsegmentation in float32 and in bf16; then its network in bf16 and channels-last with torch's loss."""
    model = mmsegmentation.build(name, CLASSES).to(DEVICE).train()
    inputs = Normalizer(DEVICE)(images).contiguous()
    samples, target = mmsegmentation.batch(inputs, labels), labels.long()
    as_shipped = [
        eager_step(model, lambda: model.parse_losses(model.loss(inputs, samples))[0], bf16=bf16)
        for bf16 in (False, True)
    ]

    model.to(memory_format=torch.channels_last)
    inputs = inputs.contiguous(memory_format=torch.channels_last)
    auxiliary = model.auxiliary_head if model.with_auxiliary_head else []
    heads = [model.decode_head, *(auxiliary if isinstance(auxiliary, list | nn.ModuleList) else [auxiliary])]

    def plain_loss() -> Tensor:
        features = model.extract_feat(inputs)
        return sum(head.loss_decode.loss_weight * stock_loss(head(features), target) for head in heads)

    return as_shipped, eager_step(model, plain_loss, bf16=True, fused=True)


def random_batch() -> tuple[Tensor, Tensor]:
    images = torch.randint(256, (16, 512, 512, 3), dtype=torch.uint8, device=DEVICE)
    labels = torch.randint(CLASSES, (16, 512, 512), dtype=torch.uint8, device=DEVICE)
    return images, labels.masked_fill_(torch.rand(labels.shape, device=DEVICE) < 0.1, 255)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(LEAST_SPEEDUPS))
    parser.add_argument("--cudnn-benchmark", action="store_true", help="for all three; adds minutes")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = arguments.cudnn_benchmark

    batch = random_batch()
    table = Table(
        *("Model", "mmsegmentation, ms", "Plain PyTorch, ms", "Ours, ms"),
        *("Times faster", "Than plain", "GiB, in that order", "Target"),
    )
    for name in arguments.models:
        ours = surefoot_step(name, *batch)
        as_shipped, plain = peer_steps(name, *batch)
        peer = Cost(*map(min, zip(*as_shipped, strict=True)))  # Its best time, and its best memory.
        speedup, costs = peer.milliseconds / ours.milliseconds, (peer, plain, ours)
        table.add(
            name,
            *(f"{cost.milliseconds:.1f}" for cost in costs),
            *(f"{speedup:.1f}", f"{plain.milliseconds / ours.milliseconds:.1f}"),
            " / ".join(f"{cost.peak_bytes / 2**30:.1f}" for cost in costs),
            f"{LEAST_SPEEDUPS[name]}",
            met=speedup >= LEAST_SPEEDUPS[name] and ours.peak_bytes <= peer.peak_bytes / 2,
        )
    table.finish()


if __name__ == "__main__":
    main()
