"""Time and peak memory of inputs that could cost their square, at one and ten times the size.

Time is CPU seconds, and on a GPU also wall-clock. Memory is the rise in a new process's peak. It exits with 1
if either grows more than twice as fast as the size. It also runs on Surefoot 0.1, put first on PYTHONPATH.
"""

import argparse
import math
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch

import surefoot
from benchmarks.measure import Table, alone
from surefoot import ops

try:
    from surefoot.data import read_points
except ImportError:
    from surefoot._data.clouds.files import read_points

GROWTH, SLACK = 10, 2
LEAST_SECONDS, LEAST_MEGABYTES = 0.02, 20  # Below these a ratio is noise.
IMAGES, MAX_KEPT = 6, 100
Work = Callable[[], object]


def padding(count: int, device: str, _folder: Path) -> Work:
    boxes, scores = torch.zeros(count, 5, device=device), torch.rand(count, device=device)
    return partial(ops.nms_rotated, boxes, scores, 0.5)


def pile(count: int, device: str, _folder: Path) -> Work:
    """All the boxes overlap, and almost none by enough to remove another."""
    boxes = torch.rand(count, 5) * torch.tensor([50, 50, 0, 0, 3]) + torch.tensor([0, 0, 200, 20, 0])
    return partial(
        ops.nms_rotated, boxes.to(device), torch.rand(count, device=device), 0.95, max_kept=MAX_KEPT
    )


def repeats(count: int, device: str, _folder: Path) -> Work:
    """Nine points in ten are at the origin, where some scanners put a beam that did not return."""
    points = torch.randn(count, 3) * (torch.arange(count) % 10 == 0)[:, None]
    return partial(ops.neighbourhood_features, points.to(device))


def oversized_ply(megabytes: int, _device: str, folder: Path) -> Work:
    path, properties = folder / "scan.ply", "".join(f"property float {axis}\n" for axis in "xyz")
    path.write_text(
        f"ply\nformat binary_little_endian 1.0\nelement vertex 333000000\n{properties}end_header\n"
    )
    os.truncate(path, megabytes * 10**6)

    def read() -> None:
        with suppress(surefoot.InputError):
            read_points(path)
            raise SystemExit("it was not refused")

    return read


def write_masks(root: Path, split: str, side: int, classes: int) -> None:
    mask = np.zeros((side, side), np.uint8 if classes < 256 else np.uint16)
    mask[:32, :32] = np.random.default_rng(0).integers(classes, size=(32, 32))
    for part, picture in (("images", np.zeros((side, side, 3), np.uint8)), ("masks", mask)):
        (root / part / split).mkdir(parents=True)
        for number in range(IMAGES):
            picture[0, 0] = (number + (split == "val")) % 2
            picture[0, 1 + number] = 1
            cv2.imwrite(str(root / part / split / f"{number}.png"), picture)
    (root / "classes.txt").write_text("".join(f"class {index}\n" for index in range(classes)))


def write_run(folder: Path, classes: int, side: int) -> None:
    for root in (folder / "training", folder / "data"):
        write_masks(root, "train", 64, classes)
    write_masks(folder / "training", "val", 64, classes)
    write_masks(folder / "data", "val", side, classes)
    settings = {"steps": 1, "batch_size": 2, "crop": 64, "short_side": 64, "workers": 0}
    with open(os.devnull, "w") as nowhere, redirect_stderr(nowhere):  # noqa: PTH123
        surefoot.train("fast_scnn", folder / "training", folder / "run", device="cpu", **settings)


def evaluation(_size: int, device: str, folder: Path) -> Work:
    return partial(surefoot.load(folder / "run", device=device).evaluate, folder / "data")


def write_many_classes(classes: int, folder: Path) -> None:
    write_run(folder, classes, 64)


def write_huge_images(kilopixels: int, folder: Path) -> None:
    write_run(folder, 2, math.isqrt(1000 * kilopixels))


class Case(NamedTuple):
    title: str
    size: int
    prepare: Callable[[int, str, Path], Work]
    write: Callable[[int, Path], None] | None = None


CASES = {
    "padding": Case("NMS of all-zero boxes", 4000, padding),
    "pile": Case(f"NMS of a pile of boxes, with `max_kept={MAX_KEPT}`", 2000, pile),
    "repeats": Case("Neighbourhoods of points, 90% of them on one spot", 10_000, repeats),
    "classes": Case("Evaluation, by classes", 3000, evaluation, write_many_classes),
    "ply": Case("Refusing a PLY past the point limit, by MB", 400, oversized_ply),
    "images": Case(f"Evaluation of {IMAGES} images, by kilopixels", 6400, evaluation, write_huge_images),
}
WARM_UP_SIZE = 20


class Cost(NamedTuple):
    cpu_seconds: float
    megabytes: float
    seconds: float
    gpu_megabytes: float


def measure(case: Case, size: int, device: str, root: Path) -> Cost:
    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6

    on_gpu = device != "cpu"
    torch.manual_seed(0)
    case.prepare(WARM_UP_SIZE, device, root / str(WARM_UP_SIZE))()
    work = case.prepare(size, device, root / str(size))
    if on_gpu:
        work()  # Larger inputs compile other kernels.
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
    with alone():
        before, cpu_started, started = 0.0 if on_gpu else peak(), time.process_time(), time.perf_counter()
        work()
        if on_gpu:
            torch.cuda.synchronize(device)
        cpu_seconds, seconds = time.process_time() - cpu_started, time.perf_counter() - started
    return Cost(
        cpu_seconds, peak() - before, seconds, torch.cuda.max_memory_allocated(device) / 1e6 if on_gpu else 0
    )


def in_new_process(function: Callable, *arguments: object) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as child:
        return child.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cpu")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--size", type=int, help="The smaller size, in place of each case's own.")
    arguments = parser.parse_args()
    multiprocessing.set_forkserver_preload(["surefoot._tasks.api", "surefoot.ops"])
    on_gpu = arguments.device != "cpu"
    columns = ["CPU seconds", "Peak MB", *(["Seconds", "GPU MB"] if on_gpu else [])]
    table = Table("Input", "Sizes", *columns, hardware=None if on_gpu else "CPU")
    for case in map(CASES.get, arguments.cases):
        sizes = [(arguments.size or case.size) * times for times in (1, GROWTH)]
        with tempfile.TemporaryDirectory() as folder:
            for size in (WARM_UP_SIZE, *sizes):
                Path(folder, str(size)).mkdir()
                if case.write:
                    in_new_process(case.write, size, Path(folder, str(size)))
            small, large = (
                in_new_process(measure, case, size, arguments.device, Path(folder)) for size in sizes
            )
        figures = list(zip(small, large, (LEAST_SECONDS, LEAST_MEGABYTES) * 2, (3, 0) * 2, strict=True))[
            : len(columns)
        ]
        met = all(after <= SLACK * GROWTH * max(before, least) for before, after, least, _ in figures)
        cells = (f"{before:,.{digits}f}; {after:,.{digits}f}" for before, after, _, digits in figures)
        table.add(case.title, "; ".join(f"{size:,}" for size in sizes), *cells, met=met)
    table.finish()


if __name__ == "__main__":
    main()
