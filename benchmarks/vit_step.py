"""`vit_segmenter` on CamVid's size: a prediction, and the trainer's step with our blocks and timm's."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.measure import Table, measure
from benchmarks.vit_choices import prepared
from surefoot._engine.building import backbone_parameters
from surefoot._engine.loader import Batches
from surefoot._engine.optimizer import Optimizer
from surefoot._engine.stepper import Stepper, training_stream
from surefoot._engine.world import join_world
from surefoot._runtime.checks import deferred_checks
from surefoot.data import Sample


def main() -> None:
    rng, classes = np.random.default_rng(0), list("abcdefghijk")
    pairs = [
        (
            rng.integers(256, size=(360, 480, 3), dtype=np.uint8),
            rng.integers(11, size=(360, 480), dtype=np.uint8),
        )
        for _ in range(9)
    ]
    table = Table("Work", "ms", "Peak GB")

    def add(name: str, work: Any) -> None:
        cost = measure(work, warm_up=5)
        table.add(name, f"{cost.milliseconds:.1f}", f"{cost.peak_bytes / 1e9:.1f}")

    with join_world(None) as world, training_stream(world.device):
        for blocks in ("ours", "timm's", "timm's, compiled"):
            training = prepared({}, pairs[:8], pairs[8:], classes, world)
            task, backbone = training.task, training.task.model.backbone
            if blocks == "ours":
                task.model.eval()
                with task.network.renewed():
                    add("Predict one image", partial(task.predict, Sample(pairs[0][0])))
            backbone.is_fused = blocks == "ours"
            for block in backbone.body.blocks if "compiled" in blocks else ():
                block.compile()
            optimizer = Optimizer(task.in_training_mode(), task.settings, backbone_parameters(task.model))
            batch = Batches(training.data, task.settings, world).load(0)
            stepper, batch = (
                Stepper(task, optimizer),
                {key: one.to(world.device) for key, one in batch.items()},
            )
            with deferred_checks():
                add(f"A step of 8, blocks {blocks}", partial(stepper, batch, 1e-5))
            stepper.close()


if __name__ == "__main__":
    main()
