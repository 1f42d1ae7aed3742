"""`sparse_unet`'s step inside `surefoot.train`, beside the first release's, each in a process of its own.

    git archive 6bba46b src | tar -x -C RELEASE
    python -m benchmarks.sparse_step SAMPLES --release RELEASE/src [--model deepviewagg]

SAMPLES holds semantickitti, which sets the run up, and kitti. A batch is one full scan four times at 5 cm,
each time rotated and scaled anew, so no two batches have the same number of voxels. They are made beforehand.
That scan has no images, so `deepviewagg` repeats the run's own first batch, and has no target.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.autograd import DeviceType

from benchmarks.measure import Table, alone, measure
from benchmarks.prediction import started

VOXEL, SCANS, BATCHES, CLASSES = 0.05, 4, 8, 19
TARGETS = {"sparse_unet": 1.6, "deepviewagg": 0}


def make_batch(scan: np.ndarray, rng: np.random.Generator) -> dict[str, torch.Tensor]:
    coords, features = [], []
    for number in range(SCANS):
        turned = (scan[:, 0] + 1j * scan[:, 1]) * np.exp(1j * rng.uniform(-np.pi, np.pi))
        points = np.column_stack([turned.real, turned.imag, scan[:, 2]]) * rng.uniform(0.8, 1.2, 3)
        cells = ((points - points.min(0)) / VOXEL).astype(np.int32)
        kept = np.unique(cells @ [2**40, 2**20, 1], return_index=True)[1]
        coords.append(np.insert(cells[kept], 0, number, axis=1))
        features.append(np.column_stack([np.ones(len(kept)), points[kept, 2], scan[kept, 3]]))
    batch = {"coords": np.concatenate(coords), "features": np.concatenate(features, dtype=np.float32)}
    batch["labels"] = rng.integers(-1, CLASSES, len(batch["coords"]))
    return {name: torch.from_numpy(array).pin_memory() for name, array in batch.items()}


def costs(step: Callable[[Any], torch.Tensor], batches: list[Any]) -> dict[str, float]:
    """Of one step. As in the trainer, the host does not wait after each."""

    def steps() -> None:
        for batch in batches:
            step(batch)

    cost, losses = measure(steps, least=3), step(batches[0])
    with alone(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        steps()
        torch.cuda.synchronize()
    kernels = (one for one in profile.events() if one.device_type == DeviceType.CUDA)
    starts, ends = np.array(sorted((one.time_range.start, one.time_range.end) for one in kernels)).T
    # Some run side by side, and that time counts once.
    busy = (ends - np.maximum(starts, np.maximum.accumulate(np.append(0, ends[:-1])))).clip(min=0).sum()
    return {
        "voxels": float(np.mean([len(batch["coords"]) for batch in batches])),
        "ms": cost.milliseconds / len(batches),
        "kernels": busy / 1000 / len(batches),
        "gigabytes": cost.peak_bytes / 1e9,
        "loss": losses[0].item(),
    }


def time_here(samples: Path, model: str) -> None:
    """Takes over at the trainer's first step. The rate is 0, which keeps both sides' weights equal."""
    import surefoot
    from surefoot._engine.stepper import Stepper

    call = Stepper.__call__

    def take_over(stepper: Stepper, first: Any, *_: Any, **__: Any) -> Any:
        def step(batch: Any) -> Any:
            values = call(stepper, batch, 0.0)
            return getattr(values, "numbers", values)

        scan = np.fromfile(min(samples.glob("kitti/*/velodyne/*.bin")), np.float32).reshape(-1, 4)
        made = (make_batch(scan, np.random.default_rng(seed)) for seed in range(BATCHES))
        print(json.dumps(costs(step, [first] if "images" in first else list(made))), flush=True)
        raise SystemExit

    Stepper.__call__ = take_over  # type: ignore[method-assign, assignment]
    with tempfile.TemporaryDirectory() as run:
        surefoot.train(model, samples / "semantickitti", run, device="cuda", steps=1, workers=0)


def main(samples: Path, release: Path, model: str) -> None:
    processes = [started(source, __spec__.name, "--time", samples, model) for source in (release, None)]
    theirs, ours = (json.loads(one.communicate()[0].splitlines()[-1]) for one in processes)
    print(f"{model}: {ours['voxels']:,.0f} voxels a batch, and {theirs['voxels']:,.0f} in the release")
    target = TARGETS[model]
    table = Table("Code", "Step, ms", "Kernels, ms", "Memory, GB", "Loss", "Times faster", "Target")
    for name, one in {"6bba46b": theirs, "Ours": ours}.items():
        cells, ratio = (f"{one[key]:.1f}" for key in ("ms", "kernels", "gigabytes")), theirs["ms"] / one["ms"]
        verdict = (f"{ratio:.2f}", f"{target or ''}") if one is ours else ("", "")
        table.add(name, *cells, f"{one['loss']:.4f}", *verdict, met=one is theirs or ratio >= target)
    table.finish()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--time"]:
        time_here(Path(sys.argv[2]), sys.argv[3])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("samples", type=Path)
    parser.add_argument("--release", type=Path, required=True, help="The src folder of commit 6bba46b.")
    parser.add_argument("--model", default="sparse_unet", choices=TARGETS)
    main(**vars(parser.parse_args()))
