"""What users call to predict, beside the first release and Ultralytics, each in a process of its own.

    git archive 6bba46b src | tar -x -C RELEASE
    python -m benchmarks.prediction CAMVID DOTA KITTI SEMANTICKITTI --release RELEASE/src

The release trains each model for `--steps`, so that both open the same run. KITTI needs one scan that is not
reduced. The peer has random weights, and gives float16 labels that it leaves on the GPU.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

from benchmarks.measure import Table


class Work(NamedTuple):
    title: str
    model: str
    dataset: str
    sample: str
    peer: str
    target: float


WORKS = [
    Work("1024 x 2048 array", "fast_scnn", "camvid", "street.npy", "YOLO26n-sem", 2),
    Work("1024 x 1024 array", "oriented_rcnn", "dota", "aerial.npy", "6bba46b", 2.5),
    Work("A full scan", "pointpillars", "kitti", "scan.npy", "6bba46b", 3),
    Work("A full scan", "sparse_unet", "semantickitti", "scan.npy", "6bba46b", 8),
    Work("Each of a folder's JPEGs, to a mask", "fast_scnn", "camvid", "streets", "YOLO26n-sem", 2),
]


def make_inputs(arguments: argparse.Namespace, folder: Path) -> None:
    def images(root: Path) -> list[Path]:
        return sorted(path for path in root.rglob("*.*g") if "annot" not in path.parent.name)

    (folder / "streets").mkdir()
    streets = images(arguments.camvid)
    for number in range(arguments.images):
        street = cv2.resize(cv2.imread(str(streets[number % len(streets)])), (2048, 1024))  # type: ignore[arg-type]
        cv2.imwrite(str(folder / f"streets/{number:04}.jpg"), street)
    np.save(folder / "street.npy", street[..., ::-1])
    aerial = cv2.imread(str(images(arguments.dota)[0]), cv2.IMREAD_COLOR_RGB)
    np.save(folder / "aerial.npy", cv2.resize(aerial, (1024, 1024)))  # type: ignore[arg-type]
    scan = min(arguments.kitti.glob("*/velodyne/*.bin"))
    np.save(folder / "scan.npy", np.fromfile(scan, np.float32).reshape(-1, 4))


def our_call(run: Path, sample: Path, device: str) -> Callable[[], Any]:
    import surefoot

    trained = surefoot.load(run, device=device)
    if not sample.is_dir():
        array = np.load(sample)
        return lambda: trained.predict(array)
    if hasattr(trained, "export"):  # The first release cannot leave its pictures out.
        trained = surefoot.load(run, device=device, pictures=False)
    return lambda: trained.predict_files(sample, out=tempfile.mkdtemp(dir=run.parent))


def peers_call(run: Path, sample: Path, device: str) -> Callable[[], Any]:
    from ultralytics import YOLO

    model = YOLO("yolo26n-sem.yaml")
    options = {"imgsz": (1024, 2048), "half": device == "cuda", "device": device, "verbose": False}
    if not sample.is_dir():
        array = np.load(sample)
        return lambda: model.predict(array, **options)

    def write_masks() -> None:
        out = Path(tempfile.mkdtemp(dir=run.parent))
        for result in model.predict(sample, stream=True, **options):
            mask = result.semantic_mask.data.byte().cpu().numpy()
            cv2.imwrite(str(out / f"{Path(result.path).stem}.png"), mask)

    return write_masks


def time_here(side: str, run: Path, sample: Path, device: str) -> dict[str, float]:
    """In milliseconds: the first call, and for each sample the median and the sum of the GPU's kernels."""
    call = (peers_call if side == "peer" else our_call)(run, sample, device)
    count, times = len(list(sample.iterdir())) if sample.is_dir() else 1, list[float]()
    while len(times) < (2 if count > 1 else 6) or (count == 1 and sum(times[3:]) < 1000):
        started = time.perf_counter()
        call()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - started))
    found = {"first": times[0], "each": statistics.median(times[1 if count > 1 else 3 :]) / count}
    if device == "cuda" and side == "ours" and count == 1:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            call()
        found["kernels"] = sum(event.self_device_time_total for event in profile.key_averages()) / 1000
    return found


def in_a_process(source: Path | None, *words: object) -> str:
    """Runs a module, with Surefoot imported from `source` if that is given."""
    paths = [str(source or ""), os.environ.get("PYTHONPATH", "")]
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "YOLO_OFFLINE": "1",
        "YOLO_AUTOINSTALL": "false",
    }
    command = [sys.executable, "-m", *map(str, words)]
    return subprocess.run(
        command, env=os.environ | environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def main(arguments: argparse.Namespace, folder: Path) -> None:
    device, release = arguments.device, arguments.release
    make_inputs(arguments, folder)
    table = Table(
        *("Model", "Input", "Ours, ms", "Kernels, ms", "First call, ms", "6bba46b, ms", "YOLO26n-sem, ms"),
        *("Times faster", "Target"),
        hardware=None if device == "cuda" else f"CPU, {torch.get_num_threads()} threads",
    )
    for work in (work for work in WORKS if work.model in arguments.models):
        if not (run := (arguments.runs or folder) / work.model).exists():
            data, plan = getattr(arguments, work.dataset), (f"steps={arguments.steps}", "batch_size=2")
            in_a_process(release, "surefoot", "train", work.model, "--data", data, "--out", run, *plan)
        sides = {"ours": None, "6bba46b": release}
        if work.peer not in sides and find_spec("ultralytics"):
            sides["peer"] = None
        costs = {}
        for side, source in sides.items():
            printed = in_a_process(source, __spec__.name, "--time", side, run, folder / work.sample, device)
            costs[work.peer if side == "peer" else side] = json.loads(printed.splitlines()[-1])
        ours = costs["ours"]
        ratio = costs[work.peer]["each"] / ours["each"] if work.peer in costs else np.nan
        table.add(
            *(f"`{work.model}`", work.title, f"{ours['each']:,.1f}"),
            f"{ours['kernels']:.1f}" if "kernels" in ours else "",
            f"{ours['first']:,.0f}" if work.sample.endswith(".npy") else "",
            *(f"{costs[name]['each']:,.1f}" if name in costs else "" for name in ("6bba46b", "YOLO26n-sem")),
            f"{ratio:.1f} ({work.peer})",
            f"{work.target:g}" if device == "cuda" else "",
            met=device != "cuda" or ratio >= work.target,
        )
    table.finish()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--time"]:
        print(json.dumps(time_here(sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]), sys.argv[5])))
        raise SystemExit
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in dict.fromkeys(work.dataset for work in WORKS):
        parser.add_argument(name, type=Path)
    parser.add_argument("--release", type=Path, required=True, help="The src folder of commit 6bba46b.")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--models", nargs="+", default=[work.model for work in WORKS])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--runs", type=Path, help="A folder that keeps the runs for the next call.")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
