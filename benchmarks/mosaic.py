"""How many training samples a second one core makes from a dataset of boxes, with and without a GPU."""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.measure import Table, alone
from surefoot._engine.user_code import Source
from surefoot._tasks.box_batches import BoxData
from surefoot._tasks.jobs import TASKS
from surefoot.data import open_dataset

MIXES = {"Plain": {}, "Mosaic": {"mosaic": 1}, "Mosaic and mixup": {"mosaic": 1, "mixup": 0.5}}
BATCHES, BATCH_SIZE = 4, 16


def samples_a_second(data: BoxData, device: str, is_large: bool) -> tuple[float, float]:
    """On one core, and in the half that `device` does. A large dataset's images are not held in memory."""
    if is_large:
        data._bytes = 2**50
    half, finish = data.split_for(torch.device(device))
    rng = np.random.default_rng(0)
    picks = rng.integers(len(data), size=(BATCHES + 1, BATCH_SIZE)).tolist()
    finish(half.batch([(index, rng) for index in picks.pop()]))
    with alone():
        started = time.process_time()
        batches = [half.among(own).batch([(index, rng) for index in own]) for own in picks]
        on_host = BATCHES * BATCH_SIZE / (time.process_time() - started)
        if device == "cpu":
            return on_host, 0
        batches = [{name: value.pin_memory() for name, value in batch.items()} for batch in batches]
        torch.cuda.synchronize()
        started = time.perf_counter()
        for batch in batches * 10:
            finish(batch)
        torch.cuda.synchronize()
        return on_host, 10 * BATCHES * BATCH_SIZE / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--crop", type=int, nargs=2, default=(640, 640))
    parser.add_argument("--mixes", nargs="+", default=MIXES, choices=MIXES)
    arguments = parser.parse_args()
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    dataset = open_dataset(arguments.data)
    for sample in dataset.split("train"):
        sample.boxes  # noqa: B018 (fitted once, as when a run starts)
    plain = TASKS[dataset.task].settings_type(crop=tuple(arguments.crop), scale=(0.5, 1.5))
    table = Table("Crops", "Images", "A core alone", "A core with the GPU", "The GPU")
    for name in arguments.mixes:
        for is_large in False, True:
            data = BoxData(Source(dataset, "train"), replace(plain, **MIXES[name]))
            rates = samples_a_second(data, "cpu", is_large)[0], *samples_a_second(data, "cuda", is_large)
            table.add(name, "Read for each batch" if is_large else "Held", *(f"{one:,.0f}" for one in rates))
    table.finish()


if __name__ == "__main__":
    main()
