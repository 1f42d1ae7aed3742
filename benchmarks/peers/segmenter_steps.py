"""Training steps of mmsegmentation's networks: as it runs them, and as a careful user of PyTorch would."""

import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.peers import mmsegmentation
from surefoot import deferred_checks, ops
from surefoot._engine.stepper import training_stream
from surefoot._tasks.inputs import Normalizer

Steps = Iterator[tuple[str, Callable[[], Tensor]]]


def as_shipped(name: str, classes: int, images: Tensor, labels: Tensor, rate: float, decay: float) -> Steps:
    model: Any = mmsegmentation.build(name, classes).to(images.device).train()
    inputs = Normalizer(images.device)(images).contiguous()
    samples = mmsegmentation.batch(inputs, labels)
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=decay)

    def loss(bf16: bool) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=bf16):
            return model.parse_losses(model.loss(inputs, samples))[0]

    yield "float32", lambda: _step(loss(False), optimizer)
    yield "bf16", lambda: _step(loss(True), optimizer)


def compiled(name: str, classes: int, images: Tensor, labels: Tensor, rate: float, decay: float) -> Steps:
    """Under `torch.compile`, in bf16 and channels-last, with a fused optimizer, all in one CUDA graph.

    The loss is Surefoot's, or else torch's on float32 NCHW logits, which is tried both compiled and not.
    """
    with training_stream(images.device), deferred_checks():
        model: Any = mmsegmentation.build(name, classes).to(images.device, memory_format=torch.channels_last)
        others = model.train().auxiliary_head if model.with_auxiliary_head else []
        heads = [model.decode_head, *(others if isinstance(others, list | nn.ModuleList) else [others])]
        optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=decay, fused=True)
        inputs, target = Normalizer(images.device)(images), labels.long()

        @torch.compile(dynamic=False)
        def network(inputs: Tensor) -> list[Tensor]:
            features = model.extract_feat(inputs)
            return [head(features) for head in heads]

        def stock(logits: Tensor) -> Tensor:
            resized = F.interpolate(logits.float().contiguous(), target.shape[1:], mode="bilinear")
            return F.cross_entropy(resized, target, ignore_index=255)

        losses = {
            "ours": lambda logits: ops.resize_cross_entropy(logits, labels, ignore_index=255),
            "torch's": stock,
            "torch's, compiled": torch.compile(stock, dynamic=False),
        }
        for form, loss in losses.items():

            def step(loss: Any = loss) -> Tensor:
                with torch.autocast(images.device.type, torch.bfloat16):
                    outputs = network(inputs)
                weighted = (head.loss_decode.loss_weight * loss(outputs[i]) for i, head in enumerate(heads))
                return _step(sum(weighted), optimizer)

            yield form, _graphed(step)


def _step(loss: Any, optimizer: torch.optim.Optimizer) -> Tensor:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def _graphed(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """The first call compiles, the second captures, and the rest replay."""
    graph, results = torch.cuda.CUDAGraph(), []

    def call() -> Tensor:
        if not results:
            results.append(step())
        elif len(results) == 1:
            gc.collect()
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                results.append(step())
        else:
            graph.replay()
        return results[-1]

    return call
