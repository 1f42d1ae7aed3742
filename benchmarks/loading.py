"""How many augmented samples a second reach the GPU, when every file is decoded anew and when it is not."""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch

from benchmarks.measure import Table
from surefoot._engine.loader import Batches, Loader
from surefoot._engine.setup import Request, set_up
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World
from surefoot._tasks.segmentation import Segmentation
from surefoot.models._spec import model_spec

WARM_UP, TIMED = 100, 400


def samples_a_second(batches: Batches, world: World) -> float:
    with closing(Loader(batches, range(WARM_UP + TIMED), None, world)) as loader:
        for step in range(WARM_UP + TIMED):
            if step == WARM_UP:
                started = time.perf_counter()
            images, _labels = (
                tensor.to(world.device, non_blocking=True) for tensor in loader.next().values()
            )
        torch.cuda.synchronize()
        return TIMED * len(images) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data, world = parser.parse_args().data, World(torch.device("cuda", 0))

    table = Table("Source", "Cores", "Samples a second")
    with tempfile.TemporaryDirectory() as folder:
        for source, cache in (("The dataset's files", None), ("decoded_cache", folder)):
            request = Request(Segmentation, model_spec("fast_scnn"), data, None, {"decoded_cache": cache})
            training = set_up(request, None, world, Terminal(quiet=True))
            speed = samples_a_second(Batches(training.data, training.task.settings, world), world)
            table.add(source, str(world.cores), f"{speed:,.0f}")


if __name__ == "__main__":
    main()
