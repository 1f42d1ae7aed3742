"""What users call to predict, beside the first release and Ultralytics, each in a process of its own.

    git archive 6bba46b src | tar -x -C RELEASE
    python -m benchmarks.prediction SAMPLES --release RELEASE/src [--rows fast_scnn folder]

SAMPLES holds camvid, dota/example, kitti (with one unreduced scan) and semantickitti. The release trains
each model for `--steps`, so that both open the same run. The peer has random weights, runs in float16, and
leaves an array's labels on the GPU. The processes warm up side by side, and are timed one at a time.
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
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

from benchmarks.measure import Table, alone

OURS, RELEASE, YOLO = "ours", "6bba46b", "YOLO26n-sem"
_IMAGES_TO_WARM_UP = 16


class Work(NamedTuple):
    title: str
    model: str
    dataset: str
    sample: str
    peers: tuple[str, ...]  # The target is against the first.
    target: float


WORKS = {
    "fast_scnn": Work("1024 x 2048 array", "fast_scnn", "camvid", "street.npy", (YOLO, RELEASE), 2),
    "oriented_rcnn": Work(
        "1024 x 1024 array", "oriented_rcnn", "dota/example", "aerial.npy", (RELEASE,), 2.5
    ),
    "pointpillars": Work("A full scan", "pointpillars", "kitti", "scan.npy", (RELEASE,), 3),
    "sparse_unet": Work("A full scan", "sparse_unet", "semantickitti", "scan.npy", (RELEASE,), 8),
    "folder": Work("Each of a folder's JPEGs, to a mask", "fast_scnn", "camvid", "streets", (YOLO,), 2),
}


def make_inputs(samples: Path, folder: Path, count: int) -> None:
    def images(root: Path) -> list[Path]:
        return sorted(path for path in root.rglob("*.*g") if "annot" not in path.parent.name)

    def resized(path: Path, *size: int) -> np.ndarray:
        return cv2.resize(cv2.imread(str(path)), size)  # type: ignore[arg-type]

    def write(name: str, number: int) -> None:
        cv2.imwrite(
            str(folder / f"{name}/{number:04}.jpg"), resized(streets[number % len(streets)], 2048, 1024)
        )

    streets = images(samples / "camvid")
    for name, own in {"streets": count, "streets-few": min(count, _IMAGES_TO_WARM_UP)}.items():
        (folder / name).mkdir()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write, [name] * own, range(own)))
    np.save(folder / "street.npy", resized(streets[0], 2048, 1024)[..., ::-1].copy())
    np.save(folder / "aerial.npy", resized(images(samples / "dota")[0], 1024, 1024)[..., ::-1].copy())
    scan = min(samples.glob("kitti/*/velodyne/*.bin"))
    np.save(folder / "scan.npy", np.fromfile(scan, np.float32).reshape(-1, 4))


# In a worker. Each call takes an array or a folder.


def our_call(run: Path, device: str, scratch: Path, writes: bool) -> Callable[[Any], Any]:
    import surefoot

    if not writes:
        return surefoot.load(run, device=device).predict
    quietly = (
        {"pictures": False} if hasattr(surefoot.TrainedModel, "export") else {}
    )  # The release must draw.
    trained = surefoot.load(run, device=device, **quietly)
    return lambda folder: trained.predict_files(folder, out=tempfile.mkdtemp(dir=scratch))


def peers_call(run: Path, device: str, scratch: Path, writes: bool) -> Callable[[Any], Any]:
    import ultralytics

    model = ultralytics.YOLO("yolo26n-sem.yaml")
    options = {"imgsz": (1024, 2048), "device": device, "verbose": False}
    options |= {"quantize": 16} if device == "cuda" else {}

    def write_masks(folder: Path) -> None:
        out = Path(tempfile.mkdtemp(dir=scratch))
        with ThreadPoolExecutor(4) as pool:
            for result in model.predict(folder, stream=True, **options):
                mask = result.semantic_mask.data.byte().cpu().numpy()
                pool.submit(cv2.imwrite, str(out / f"{Path(result.path).stem}.png"), mask)

    return write_masks if writes else lambda array: model.predict(array, **options)


class Timer:
    """Each public method is a step that the main process asks for. Times are milliseconds a sample."""

    def __init__(self, side: str, run: Path, sample: Path, device: str) -> None:
        self._on_gpu, self._is_folder = device == "cuda", sample.is_dir()
        self._call = (peers_call if side == YOLO else our_call)(run, device, sample.parent, self._is_folder)
        self._sample = sample if self._is_folder else np.load(sample)
        self._few = Path(f"{sample}-few") if self._is_folder else self._sample

    def first(self) -> float:
        return self._time(self._few) * self._count(self._few)

    def warm_up(self) -> None:
        for _ in range(2 if self._is_folder else 5):
            self._time(self._few)

    def each(self) -> float:
        times = [self._time(self._sample)]
        while not self._is_folder and (len(times) < 7 or sum(times) < 400):
            times.append(self._time(self._sample))
        return statistics.median(times)

    def kernels(self) -> float:
        """Without the copies to and from the host."""
        if not self._on_gpu:
            return np.nan
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._time(self._few)
        own = (
            one for one in profile.key_averages() if not one.key.startswith(("Memcpy HtoD", "Memcpy DtoH"))
        )
        return sum(one.self_device_time_total for one in own) / 1000 / self._count(self._few)

    def _count(self, sample: Any) -> int:
        return len([*sample.iterdir()]) if self._is_folder else 1

    def _time(self, sample: Any) -> float:
        started = time.perf_counter()
        self._call(sample)
        if self._on_gpu:
            torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - started) / self._count(sample)


def serve(side: str, device: str, folder: Path, runs: Path) -> None:
    timers, answers = dict[str, Timer](), sys.stdout
    with redirect_stdout(sys.stderr):
        for row, step in map(str.split, sys.stdin):
            if step == "load":
                timers[row] = Timer(side, runs / WORKS[row].model, folder / WORKS[row].sample, device)
            print(json.dumps(step == "load" or getattr(timers[row], step)()), file=answers, flush=True)


# In the main process.


def started(source: Path | None, *words: object) -> subprocess.Popen[str]:
    """Runs a module, with Surefoot imported from `source` if that is given."""
    paths = os.pathsep.join(filter(None, [str(source or ""), os.environ.get("PYTHONPATH", "")]))
    environment = os.environ | {"PYTHONPATH": paths, "YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false"}
    command = [sys.executable, "-m", *map(str, words)]
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def ask(worker: Any, row: str, step: str) -> Any:
    print(row, step, file=worker.stdin, flush=True)
    if not (answer := worker.stdout.readline()):
        raise SystemExit(f"{row} failed at the step {step}")
    return json.loads(answer)


def train(arguments: argparse.Namespace, work: Work, run: Path) -> None:
    if not run.exists():
        data, plan = (
            arguments.samples / work.dataset,
            (f"steps={arguments.steps}", "batch_size=2", "workers=2"),
        )
        process = started(
            arguments.release, "surefoot", "train", work.model, "--data", data, "--out", run, *plan
        )
        printed = process.communicate()[0]
        if process.returncode:
            raise SystemExit(printed)


def main(arguments: argparse.Namespace, folder: Path, processes: ExitStack) -> None:
    if not find_spec("ultralytics"):
        WORKS.update(
            {
                row: work._replace(peers=(RELEASE,), target=0)
                for row, work in WORKS.items()
                if YOLO in work.peers
            }
        )
    device, runs, works = (
        arguments.device,
        arguments.runs or folder,
        {row: WORKS[row] for row in arguments.rows},
    )

    def worker(side: str) -> subprocess.Popen[str]:
        source = arguments.release if side == RELEASE else None
        return processes.enter_context(started(source, __spec__.name, "--serve", side, device, folder, runs))

    def prepare(side: str) -> None:
        for row in (row for row, work in works.items() if side in (OURS, *work.peers)):
            for step in ("load", "warm_up", *["kernels"] * (side == OURS)):
                ask(sides[side], row, step)

    sides = {side: worker(side) for side in {OURS, *(side for work in works.values() for side in work.peers)}}
    with ThreadPoolExecutor(8) as pool:
        models = {work.model: work for work in works.values()}
        trainings = pool.map(lambda work: train(arguments, work, runs / work.model), models.values())
        make_inputs(arguments.samples, folder, arguments.images * ("folder" in works))
        list(trainings)
        fresh = {row: worker(OURS) for row in works if arguments.first_calls and row != "folder"}
        list(pool.map(prepare, sides))
        list(pool.map(lambda row: ask(fresh[row], row, "load"), fresh))

    table = Table(
        *(
            "Model",
            "Input",
            "Ours, ms",
            "Kernels, ms",
            f"{RELEASE}, ms",
            f"{YOLO}, ms",
            "Times faster",
            "Target",
        ),
        hardware=None if device == "cuda" else f"CPU, {torch.get_num_threads()} threads",
    )
    for row, work in works.items():
        with alone():
            each, kernels = ask(sides[OURS], row, "each"), ask(sides[OURS], row, "kernels")
            theirs = {side: ask(sides[side], row, "each") for side in work.peers}
        ratio = theirs[work.peers[0]] / each
        table.add(
            *(f"`{work.model}`", work.title, f"{each:,.2f}", f"{kernels:.2f}" * (device == "cuda")),
            *(f"{theirs[side]:,.1f}" if side in theirs else "" for side in (RELEASE, YOLO)),
            f"{ratio:.1f} ({work.peers[0]})",
            f"{work.target:g}" * (device == "cuda"),
            met=device != "cuda" or ratio >= work.target,
        )
    if fresh:  # By now the kernels are in the cache on disk. `first_call` times compiling them.
        with alone():
            for row, process in fresh.items():
                print(
                    f"The first call of {row} in a process: {ask(process, row, 'first'):,.0f} ms", flush=True
                )
    table.finish()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(sys.argv[2], sys.argv[3], Path(sys.argv[4]), Path(sys.argv[5]))
        raise SystemExit
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("samples", type=Path)
    parser.add_argument("--release", type=Path, required=True, help="The src folder of commit 6bba46b.")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--rows", nargs="+", default=list(WORKS), choices=WORKS)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--runs", type=Path, help="A folder that keeps the runs for the next call.")
    parser.add_argument("--first-calls", action="store_true", help="Time those too, one at a time.")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as workers:
        main(parser.parse_args(), Path(scratch), workers)
