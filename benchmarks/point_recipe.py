"""What `sparse_unet`'s published recipe costs: the loader on one core, and the step inside `surefoot.train`.

    python -m benchmarks.point_recipe KITTI [--no-steps]

The data is KITTI's one full scan, rotated to make twelve. Its labels are made up: patches of 2 m, a twentieth
of them of the classes that PolarMix pastes. The steps' batches are made beforehand.
"""

import argparse
import math
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import surefoot
from benchmarks.measure import Table, alone
from benchmarks.sparse_step import costs
from surefoot._engine.stepper import Stepper
from surefoot._tasks.voxel_batches import PointData
from surefoot.data._formats.semantickitti import TABLE

SCANS, BATCHES, PASTED = 12, 4, 8
CASES: dict[str, dict[str, Any]] = {
    "Default": {},
    "With the recipe's loss": {"loss": "ce+lovasz", "class_weights": "balanced"},
    "`recipe=paper batch_size=4`": {"recipe": "paper", "batch_size": 4},
    "`recipe=paper`": {"recipe": "paper"},
}


def write_scans(kitti: Path, root: Path) -> None:
    scan = np.fromfile(min(kitti.glob("*/velodyne/*.bin")), np.float32).reshape(-1, 4)
    rng, ids = np.random.default_rng(0), np.array([own[0] for own in TABLE.values], np.uint32)
    chances = np.where(np.arange(len(ids)) < PASTED, 0.05 / PASTED, 0.95 / (len(ids) - PASTED))
    for folder in ("velodyne", "labels"):
        (root / "sequences/00" / folder).mkdir(parents=True)
    for frame in range(SCANS):
        turned = (scan[:, 0] + 1j * scan[:, 1]) * np.exp(2j * math.pi * frame / SCANS)
        points = np.column_stack([turned.real, turned.imag, scan[:, 2:]]).astype(np.float32)
        patches = np.unique(points[:, :2] // 2 @ [1000, 1], return_inverse=True)[1]
        points.tofile(root / f"sequences/00/velodyne/{frame:06d}.bin")
        rng.choice(ids, len(points), p=chances)[patches].tofile(
            root / f"sequences/00/labels/{frame:06d}.label"
        )


def time_case(root: Path, settings: dict[str, Any], steps: bool) -> list[str]:
    """Takes over at the trainer's first step."""
    call, batch, seen, cells = Stepper.__call__, PointData.batch, list[Any](), list[str]()

    def take_over(stepper: Stepper, *_: Any, **__: Any) -> None:
        (data, size), batches, seconds = seen[0], [], []
        with alone():
            for seed in range(BATCHES):
                draws = [(index, np.random.default_rng([seed, index])) for index in range(size)]
                started = time.perf_counter()
                batches.append(batch(data, draws))
                seconds.append(time.perf_counter() - started)
        voxels = np.mean([len(one["coords"]) for one in batches])
        cells.extend([str(size), f"{voxels:,.0f}", f"{1000 * np.median(seconds) / size:.1f}"])
        if steps:
            pinned = [{name: one.pin_memory() for name, one in own.items()} for own in batches]
            cost = costs(lambda own: call(stepper, own, 0.0).numbers, pinned)
            cells.extend(f"{cost[key]:.1f}" for key in ("ms", "kernels", "gigabytes"))
        raise SystemExit

    def noted(data: PointData, draws: Any) -> Any:
        seen.append((data, len(draws)))
        return batch(data, draws)

    with (
        patch.object(Stepper, "__call__", take_over),
        patch.object(PointData, "batch", noted),
        tempfile.TemporaryDirectory() as run,
        suppress(SystemExit),
    ):
        surefoot.train(
            "sparse_unet", root, run, steps=1, workers=0, decoded_cache=str(root / "cache"), **settings
        )
    return cells


def main(kitti: Path, steps: bool) -> None:
    torch.set_num_threads(1)
    columns = ["Step, ms", "Kernels, ms", "Memory, GB"] * steps
    table = Table(
        "Settings", "Scans", "Voxels", "Loading a scan, ms", *columns, hardware=None if steps else "CPU"
    )
    with tempfile.TemporaryDirectory() as root:
        write_scans(kitti, Path(root))
        for name, settings in CASES.items():
            table.add(name, *time_case(Path(root), settings, steps))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kitti", type=Path)
    parser.add_argument(
        "--steps", action=argparse.BooleanOptionalAction, default=True, help="They need a GPU."
    )
    main(**vars(parser.parse_args()))
