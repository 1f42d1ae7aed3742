"""How many augmented samples a second reach the GPU, when every file is decoded anew and when it is not."""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch

from benchmarks.measure import Table
from surefoot._engine.loader import Batches, Loader
from surefoot._engine.world import World
from surefoot._tasks.segmentation.crops import TrainingCrops
from surefoot._tasks.segmentation.settings import RECIPES
from surefoot.data import open_dataset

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
    dataset, world = open_dataset(parser.parse_args().data), World(torch.device("cuda", 0))
    settings = RECIPES["fast_scnn"].for_dataset(dataset.defaults, dataset.report.median_size)

    table = Table("Source", "Cores", "Samples a second")
    with tempfile.TemporaryDirectory() as folder:
        for source, cache in (("The dataset's files", None), ("decoded_cache", Path(folder))):
            speed = samples_a_second(Batches(TrainingCrops(dataset, settings, cache), settings, world), world)
            table.add(source, str(world.cores), f"{speed:,.0f}")


if __name__ == "__main__":
    main()
