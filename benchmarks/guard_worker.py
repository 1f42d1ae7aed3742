"""One row of `benchmarks.guard`: an ordinary eager training step in bf16, of a model that is not ours."""

import gc
import json
import os
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import surefoot
from benchmarks.measure import measure
from surefoot._files import write_text

POLL_SECONDS = 0.02
GUARDS = {"default": {}, "deferred": {"deferred": True}, "trace": {"trace": True}}
_ROUNDS = {"default": 3, "deferred": 5, "trace": 3}
# The host may run ahead of the GPU within these, as in real training, so a check that waits pays for it.
_STEPS_BETWEEN_WAITS = 3
_CLASSES = 19

Workload = tuple[nn.Module, Callable[[Tensor], Tensor], Tensor]  # A model, its loss on labels, and labels.


def lraspp(*, tiny: bool) -> Workload:
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    model = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=_CLASSES)
    batch, side = (2, 32) if tiny else (16, 512)
    images, labels = torch.randn(batch, 3, side, side), torch.randint(_CLASSES, (batch, side, side))
    labels[:, : side // 8] = 255
    return (
        model,
        lambda labels: functional.cross_entropy(model(images)["out"], labels, ignore_index=255),
        labels,
    )


def gpt2(*, tiny: bool) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(use_cache=False, **({"n_layer": 1, "n_embd": 24} if tiny else {}))
    model = GPT2LMHeadModel(config)
    tokens = torch.randint(config.vocab_size, (1, 8) if tiny else (8, 512))
    return model, lambda labels: model(tokens, labels=labels).loss, tokens.clone()


MODELS = {"LR-ASPP": lraspp, "GPT-2": gpt2}


class Row:
    """`build`, `warm` and `time` are the stages, in that order."""

    def __init__(self, model: str, mode: str, device: str) -> None:
        self._name, self._mode, self._on_gpu = model, mode, device == "cuda"
        self._device = torch.device(device)

    def build(self) -> None:
        torch.manual_seed(0)
        torch.empty(1, device=self._device)  # A missing GPU, or a sanitizer that refuses it, shows at once.
        with self._device:
            model, self._loss, self._labels = MODELS[self._name](tiny=not self._on_gpu)
        self._optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True)

    def warm(self) -> None:
        self._step(self._labels)
        if self._mode in GUARDS:
            with surefoot.guard(**GUARDS[self._mode]):
                self._steps()
        if self._on_gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        gc.freeze()  # Or each collection that `measure` makes would walk all of transformers.

    def time(self) -> dict[str, float]:
        if self._mode == "compute-sanitizer":
            return {"with": self._once()}
        if self._mode not in GUARDS:
            return {"with": self._milliseconds(guarded=False)}
        rounds = [
            (self._milliseconds(guarded=False), self._milliseconds(guarded=True))
            for _ in range(_ROUNDS[self._mode] if self._on_gpu else 1)
        ]
        self._require_a_watchful_guard()
        return dict(zip(("without", "with"), map(statistics.median, zip(*rounds, strict=True)), strict=True))

    def _step(self, labels: Tensor) -> None:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._on_gpu):
            loss = self._loss(labels)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _steps(self) -> None:
        for _ in range(_STEPS_BETWEEN_WAITS if self._on_gpu else 1):
            self._step(self._labels)

    def _once(self) -> float:
        wait = torch.cuda.synchronize if self._on_gpu else lambda: None
        return 1000 * timeit.timeit(lambda: (self._step(self._labels), wait()), number=1)

    def _milliseconds(self, *, guarded: bool) -> float:
        with surefoot.guard(**GUARDS[self._mode]) if guarded else nullcontext():
            if not self._on_gpu:
                return self._once()
            return measure(self._steps, warm_up=0, seconds=0, least=3).milliseconds / _STEPS_BETWEEN_WAITS

    def _require_a_watchful_guard(self) -> None:
        try:
            with surefoot.guard(**GUARDS[self._mode]):
                self._step(torch.full_like(self._labels, 10**6))
        except surefoot.InputError:
            return
        raise AssertionError("the guard that was timed let a bad label through")


def main(model: str, mode: str, device: str, folder: str) -> None:
    row = Row(model, mode, device)
    for stage in (row.build, row.warm, row.time):
        while not Path(folder, f"begin-{stage.__name__}").exists():
            if not Path(folder).exists():
                return
            time.sleep(POLL_SECONDS)
        write_text(Path(folder, stage.__name__), json.dumps(stage() or {}))
    os._exit(0)  # A slow shutdown would disturb the next row.


if __name__ == "__main__":
    main(*sys.argv[1:])
