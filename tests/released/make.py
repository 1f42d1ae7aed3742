"""Stores a tiny run of each task as this version writes them, for every later version to open.

    python -m tests.released.make tests/released/format-N.tar.xz

Make a new archive when a format's version rises, and never replace an old one. The data is generated. Large
tensors are made to repeat, so that they compress.
"""

import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch

import surefoot
from surefoot._demo.plans import DEMOS
from surefoot._engine.run_folder import load_weights
from surefoot._stored import load_tensors, save_tensors
from surefoot._tasks.inputs import Normalizer
from surefoot.data._io.clouds import read_points
from surefoot.data._io.images import read_image
from surefoot.data._points.dataset import read_cloud

PERIOD = 61
INPUTS = {
    "segmentation": lambda data: read_image(min((data / "images/val").iterdir())),
    "rotated": lambda data: read_image(min((data / "val/images").iterdir())),
    "lidar": lambda data: read_points(min((data / "training/velodyne").iterdir())),
    "points": lambda data: read_cloud(min((data / "clouds/val").iterdir())).points,
}
SMALLER = {"segmentation": {"size": (64, 96)}, "rotated": {"size": (128, 128)}}


def outcome(task, run, sample):
    """Logits, point labels, or a detector's best scores. Its boxes depend on how ties are broken."""
    if task == "segmentation":
        stored, cpu = load_weights(run, print), torch.device("cpu")
        images = Normalizer(cpu, stored.header["mean"], stored.header["std"])(torch.tensor(sample)[None])
        return surefoot.load(run, device=cpu).module(images).logits.detach().numpy()
    is_detector = task in ("rotated", "lidar")
    found = surefoot.load(run, device="cpu", **({"min_score": 0} if is_detector else {})).predict(sample)
    return found.scores[:5].numpy() if is_detector else found


def make_repeat(*paths):
    for path in paths:
        stored = load_tensors(path, "model", "checkpoint", "batch")
        for tensor in stored.tensors.values():
            if tensor.is_floating_point() and tensor.numel() > PERIOD:
                values = tensor.view(-1)
                values.copy_(values[torch.arange(len(values)) % PERIOD])
        header = {key: value for key, value in stored.header.items() if key not in ("format", "version")}
        save_tensors(path, stored.kind, header, stored.tensors)


def make_run(task, folder):
    demo, data, run = DEMOS[task], folder / "data", folder / "run"
    demo.generate(data, train=2, val=1, **SMALLER.get(task, {}))
    train = partial(surefoot.train, demo.model, data, run, device="cpu", resume=True)
    train(**{**demo.settings, "batch_size": 2, "steps": 2, "workers": 0, "eval_every": 0, "ema": 0.5})
    make_repeat(*run.rglob("*.safetensors"))
    train(steps=40, lr=1e-12)  # The norms' statistics catch up with the changed weights.
    make_repeat(*run.rglob("*.safetensors"))
    for path in [run / "report.html", min(run.glob("checkpoint*")), *run.rglob("events.out.*")]:
        path.unlink()
    sample = INPUTS[task](data)
    np.savez(folder / "expected.npz", sample=sample, outcome=outcome(task, run, sample))


def make_replays(folder, lidar):
    """A fault that the guard found, and the batch on which a training stopped."""
    folder.mkdir()
    script = compile("torch.zeros(3)[torch.tensor([1, 7])]", "/project/train.py", "exec")
    with suppress(IndexError), surefoot.guard(report=folder / "fault.json"):
        exec(script)
    (folder / "fault.json").unlink()
    with tempfile.TemporaryDirectory() as run, suppress(surefoot.InputError):
        try:
            settings = {**DEMOS["lidar"].settings, "lr": 1e30, "steps": 5, "workers": 0}
            surefoot.train("pointpillars", lidar, run, device="cpu", **settings)
        finally:
            shutil.move(min(Path(run).glob("*batch*")), folder / "batch.safetensors")
    make_repeat(folder / "batch.safetensors")


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    with (
        tarfile.open(sys.argv[1], "x:xz") as archive,
        tempfile.TemporaryDirectory() as scratch,
        chdir(scratch),
    ):
        for task in DEMOS:
            make_run(task, Path(task))
        make_replays(Path("replays"), Path("lidar/data"))
        archive.add(".", filter=anonymous)
