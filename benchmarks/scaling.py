"""How `check`, `eval` and `score` grow with the samples, for each task, in CPU seconds.

A few generated samples are linked over and over, and the models are tiny, so that the work around the network
shows. It exits with 1 if a command takes more than 1.5 times as long a sample at the larger size.
"""

import argparse
import io
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch

from benchmarks.aerial_data import write_dataset
from benchmarks.measure import Table
from surefoot._cli import main as surefoot
from surefoot._demo import lidar
from surefoot._demo.points import generate_yards
from surefoot._demo.segmentation import generate_streets
from surefoot.data._lidar.kitti_files import KittiObjects, read_objects, write_objects

DISTINCT, GROWTH, SLACK = 5, 10, 1.5
DETECTIONS_AN_OBJECT = 4
LIDAR_RANGE = str(list(lidar.POINT_RANGE)).replace(" ", "")
COMMANDS = ("check", "eval", "score")


def multiply(folders: list[Path], count: int) -> None:
    """Link the files of each folder under new names, until it has `count`."""
    for folder in folders:
        files = sorted(folder.iterdir())
        for number in range(len(files), count):
            source = files[number % len(files)]
            (folder / f"{number:06d}{source.suffix}").symlink_to(source)


def write_masks(root: Path, count: int) -> None:
    generate_streets(root, train=2, val=DISTINCT)
    multiply([root / "images/val", root / "masks/val"], count)


def write_rotated(root: Path, count: int) -> None:
    write_dataset(root / "train", 2, 128)
    write_dataset(root / "val", count, 128)


def write_lidar(root: Path, count: int) -> None:
    lidar.generate_streets(root, train=2, val=DISTINCT)
    rng, results = np.random.default_rng(0), root / "results"
    results.mkdir()
    for path in sorted((root / "training/label_2").iterdir()):
        true = read_objects(path)
        found = KittiObjects(
            true.names * DETECTIONS_AN_OBJECT, np.tile(true.values, (DETECTIONS_AN_OBJECT, 1)), True
        )
        found.locations[:] += rng.normal(0, 0.2, found.locations.shape)
        found.scores[:] = rng.random(len(found))
        write_objects(results / path.name, found)
    multiply([*(root / "training").iterdir(), results], count + 2)
    (root / "ImageSets/val.txt").write_text("".join(f"{number:06d}\n" for number in range(2, count + 2)))


def write_points(root: Path, count: int) -> None:
    generate_yards(root, train=2, val=DISTINCT)
    multiply([root / "clouds/val", root / "cameras/val"], count)


class Task(NamedTuple):
    """`training` is a model and its settings, and `scoring` a benchmark, its labels and its results."""

    write: Callable[[Path, int], None]
    samples: int
    training: str
    scoring: tuple[str, str, str] | None = None


TASKS = {
    "segmentation": Task(write_masks, 500, "fast_scnn crop=48"),
    "rotated": Task(
        write_rotated,
        500,
        "oriented_rcnn backbone=test_resnet width=16 head_width=32 proposals=32 samples=32 crop=64",
        ("dota", "val", "val/results"),
    ),
    "lidar": Task(
        write_lidar,
        375,
        f"pointpillars point_range={LIDAR_RANGE} pillar_size=0.4 width=8 depths=[1,0,0]",
        ("kitti", "training/label_2", "results"),
    ),
    "points": Task(
        write_points, 60, "sparse_unet stem_width=8 widths=8 depths=1 decoder_widths=8,8 voxel_size=0.4"
    ),
}


def cpu_seconds(*words: object) -> float:
    started, printed = time.process_time(), io.StringIO()
    try:
        with redirect_stdout(printed), redirect_stderr(printed):
            surefoot(list(map(str, words)))
    except SystemExit as stop:
        if stop.code:
            raise SystemExit(printed.getvalue()) from None
    return time.process_time() - started


def time_commands(task: Task, root: Path, count: int, run: Path, commands: list[str]) -> dict[str, float]:
    """The first call trains `run`. `check` finds nothing in its cache."""
    task.write(root, count)
    if "eval" in commands and not run.exists():
        model, *settings = task.training.split()
        cpu_seconds(
            "train",
            model,
            "--data",
            root,
            "--out",
            run,
            "--device",
            "cpu",
            "steps=2",
            "batch_size=2",
            *settings,
        )
    words: dict[str, list[object]] = {"check": [root], "eval": [run, "--data", root, "--device", "cpu"]}
    if task.scoring:
        benchmark, labels, results = task.scoring
        words["score"] = [benchmark, "--labels", root / labels, "--results", root / results]
    return {command: cpu_seconds(command, *words[command]) for command in words if command in commands}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--samples", type=int, help="The smaller size, in place of each task's own.")
    arguments = parser.parse_args()
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    table = Table(
        "Task", "Command", "Samples", "Seconds", f"With {GROWTH} times as many", "Ratio", hardware="CPU"
    )
    for name in arguments.tasks:
        task = TASKS[name]
        usual = arguments.samples or task.samples
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SUREFOOT_CACHE"] = folder
            _warm_up, small, large = (
                time_commands(task, Path(folder, str(place)), count, Path(folder, "run"), arguments.commands)
                for place, count in enumerate([DISTINCT, usual, GROWTH * usual])
            )
        for command, seconds in small.items():
            ratio = large[command] / seconds
            figures = f"{usual:,}", f"{seconds:.1f}", f"{large[command]:.1f}", f"{ratio:.1f}"
            table.add(name, command, *figures, met=ratio <= SLACK * GROWTH)
    table.finish()


if __name__ == "__main__":
    main()
