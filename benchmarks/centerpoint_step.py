"""CenterPoint on voxels beside mmdetection3d on spconv: a step on four full scans, and one through `predict`.

    python -m benchmarks.centerpoint_step KITTI --sparse spconv

The network is that of its nuScenes config with voxels of 0.1 m: ten classes in six groups, and velocities.
The scan gets a fifth column of zeros, and intensities up to 255. Since the time of NMS depends on what is
found, ours first learns the batch for a few seconds. mmdetection3d then saves those weights, and the frame is
timed on what `import-weights` makes of them, from an array to boxes on the host. The peer voxelizes and
suppresses with Surefoot's operators, so mmcv need not be built.
"""

import argparse
import math
import sys
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import surefoot
from benchmarks.measure import Table, measure
from benchmarks.peers import mmdetection3d
from benchmarks.pillars_step import CLIP_NORM, WEIGHT_DECAY, unpadded
from benchmarks.trainer import training
from surefoot._engine.loader import Batch, padded
from surefoot._engine.stepper import training_stream
from surefoot.compat._weights.importing import import_checkpoint
from surefoot.data import Sample, open_dataset
from surefoot.data.transforms import RandomFlipRotateScale

CONFIG = "centerpoint/centerpoint_voxel01_second_secfpn_8xb4-cyclic-20e_nus-3d.py"
FRAME, FRAMES, POINT_ROWS, BOX_ROWS = "000010", 4, 1024, 64
LABELS = {"Car": 0, "Cyclist": 7, "Pedestrian": 8}
LEARNING_STEPS, LEARNING_RATE = 150, 1e-3
LEAST_SPEEDUP = 4


def scan_and_batch(kitti: Path, device: torch.device) -> tuple[np.ndarray, Batch]:
    """The batch has the frame's own few objects. With more, the peer's loop over them takes longer."""
    scan = np.fromfile(kitti / f"training/velodyne/{FRAME}.bin", np.float32).reshape(-1, 4)
    scan, dataset = np.pad(scan * np.float32([1, 1, 1, 255]), ((0, 0), (0, 1))), open_dataset(kitti)
    frame = next(one for split in dataset.splits.values() for one in split if one.name == FRAME)
    labels = np.array([LABELS.get(dataset.classes[label], -1) for label in frame.labels])
    sample, rng = Sample(points=scan, boxes=frame.boxes, labels=labels), np.random.default_rng(0)
    scenes = [RandomFlipRotateScale()(sample, rng) for _ in range(FRAMES)]
    return scan, {
        "points": padded([rng.permutation(one.points) for one in scenes], POINT_ROWS, math.nan).to(device),
        "boxes": padded([np.pad(one.boxes, ((0, 0), (0, 2))) for one in scenes], BOX_ROWS, 0).to(device),
        "labels": padded([labels] * FRAMES, BOX_ROWS, -1).to(device),
    }


def imported(peer: nn.Module, config: Any, folder: Path, device: torch.device) -> Any:
    meta = {"cfg": config.pretty_text, "dataset_meta": {"classes": config.class_names}}
    torch.save({"meta": meta, "state_dict": peer.state_dict()}, folder / "peer.pth")
    import_checkpoint("centerpoint", folder / "peer.pth", folder / "run", None, overwrite=True)
    return surefoot.load(folder / "run", device=device)


def time_step(model: nn.Module, batch: Batch) -> float:
    """It learns first, and is timed at a rate of 0."""
    for layer in model.modules():
        if hasattr(layer, "running_mean"):
            layer.momentum = 0.1
    with training("lidar", model, batch, weight_decay=WEIGHT_DECAY, clip_norm=CLIP_NORM) as step:
        losses = [step(LEARNING_RATE * min(1, (done + 1) / 20))[0].item() for done in range(LEARNING_STEPS)]
        print(f"Loss {losses[0]:.2f} at first and {losses[-1]:.2f} after {LEARNING_STEPS} steps")
        return measure(partial(step, 0.0)).milliseconds


def time_peer(peer: nn.Module, scan: np.ndarray, batch: Batch, amp: bool) -> tuple[float, float]:
    from mmengine.optim import AmpOptimWrapper, OptimWrapper

    frames = mmdetection3d.batch(unpadded(batch), batch["boxes"], batch["labels"])
    frame = mmdetection3d.batch([torch.from_numpy(scan)], batch["boxes"][:1], batch["labels"][:1])
    adamw = torch.optim.AdamW(peer.parameters(), 0.0, weight_decay=WEIGHT_DECAY)
    optimizer = (AmpOptimWrapper if amp else OptimWrapper)(optimizer=adamw, clip_grad={"max_norm": CLIP_NORM})

    @torch.no_grad()
    def detect() -> int:
        with torch.autocast("cuda", enabled=amp):
            return len(peer.test_step(frame)[0].pred_instances_3d.cpu())

    peer.eval()
    print(f"mmdetection3d{' with AMP' * amp} finds {detect()} objects")
    detected = measure(detect).milliseconds
    peer.train()
    return measure(lambda: peer.train_step(frames, optimizer)).milliseconds, detected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kitti", type=Path, help="the folder that holds training/")
    parser.add_argument("--sparse", default="spconv", choices=("spconv", "spconv_triton"))
    arguments, device = parser.parse_args(), torch.device("cuda", 0)
    for part in ("", ".pytorch"):
        sys.modules[f"spconv{part}"] = import_module(arguments.sparse + part)
    mmdetection3d.use_our_operators()
    torch.manual_seed(0)
    config, (scan, batch) = mmdetection3d.shipped(CONFIG), scan_and_batch(arguments.kitti, device)
    peer = mmdetection3d.build(config.model)
    with tempfile.TemporaryDirectory() as folder:
        with training_stream(device):
            options = imported(peer, config, Path(folder), device).module.options
            model = surefoot.create_model("centerpoint", len(config.class_names), **options)
            model.to(device, memory_format=torch.channels_last)
            ours = [time_step(model, batch)]
        mmdetection3d.take_weights(peer, model)
        trained = imported(peer, config, Path(folder), device)
        print(f"Ours finds {len(trained.predict(scan).scores)} objects in {len(scan):,} points")
        ours.append(measure(partial(trained.predict, scan), warm_up=5).milliseconds)
    theirs = [time_peer(peer.to(device), scan, batch, amp) for amp in (False, True)]

    table = Table("Work", f"On {arguments.sparse}, ms", "With AMP, ms", "Ours, ms", "Times faster", "Target")
    for work, *times in zip(("Training step", "One frame"), *theirs, ours, strict=True):
        speedup = min(times[:2]) / times[2]
        cells = (f"{value:.1f}" for value in (*times, speedup))
        table.add(work, *cells, f"{LEAST_SPEEDUP}", met=speedup >= LEAST_SPEEDUP)
    table.finish()


if __name__ == "__main__":
    main()
