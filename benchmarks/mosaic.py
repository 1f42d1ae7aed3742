"""How many training samples a second one core makes from a dataset of boxes, with and without mosaic."""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch

from surefoot._engine.user_code import Source
from surefoot._tasks.box_batches import BoxData
from surefoot._tasks.jobs import TASKS
from surefoot.data import open_dataset

MIXES = ({}, {"mosaic": 1, "decoded_cache": None}, {"mosaic": 1}, {"mosaic": 1, "mixup": 0.5})
BATCHES, BATCH_SIZE = 25, 8


def samples_a_second(data: BoxData) -> float:
    rng = np.random.default_rng(0)
    batches = [[(index, rng) for index in rng.integers(len(data), size=BATCH_SIZE)] for _ in range(BATCHES)]
    data.batch(batches[0])
    started = time.process_time()
    for draws in batches:
        data.batch(draws)
    return BATCHES * BATCH_SIZE / (time.process_time() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--crop", type=int, nargs=2, default=(640, 640))
    arguments = parser.parse_args()
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    dataset = open_dataset(arguments.data)
    for sample in dataset.split("train"):
        sample.boxes  # noqa: B018 (fitted once, as when a run starts)
    plain = TASKS[dataset.task].settings_type(crop=tuple(arguments.crop), scale=(0.5, 1.5))
    for mix in MIXES:
        data = BoxData(Source(dataset, "train"), replace(plain, **mix))
        print(f"{mix or 'plain'}: {samples_a_second(data):.0f} samples a second", flush=True)


if __name__ == "__main__":
    main()
