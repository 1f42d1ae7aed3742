"""Each box operator's first call, with its backward pass, in a fresh process with empty compile caches.

    python -m benchmarks.first_call [OPERATOR ...] [--device cpu|cuda]

The clock starts once torch and Surefoot are imported and CUDA is up. It includes importing Triton or Numba.
The processes start side by side, and are timed one at a time.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.measure import alone
from surefoot import ops

MOST_SECONDS = 5


class Inputs:
    def __init__(self, device: str) -> None:
        def draw(*shape: int) -> Tensor:
            return 64 * torch.rand(shape, device=device)

        self.boxes, self.cuboids, self.points, self.scores = (
            draw(500, 5),
            draw(500, 7),
            draw(999, 4),
            draw(500),
        )
        self.features = draw(2, 64, 32, 32)
        self.rois = torch.cat([torch.zeros(500, 1, device=device), self.boxes], dim=1)


def with_backward(op: Callable[..., Tensor], tracked: Tensor, *others: object, **options: object) -> None:
    op(tracked.clone().requires_grad_(), *others, **options).sum().backward()


CALLS: dict[str, Callable[[Inputs], object]] = {
    "box_iou_rotated": lambda x: ops.box_iou_rotated(x.boxes, x.boxes),
    "box_iou_rotated_aligned": lambda x: with_backward(ops.box_iou_rotated, x.boxes, x.boxes, aligned=True),
    "box_iou_3d": lambda x: ops.box_iou_3d(x.cuboids, x.cuboids),
    "box_iou_3d_aligned": lambda x: with_backward(ops.box_iou_3d, x.cuboids, x.cuboids, aligned=True),
    "match_rotated": lambda x: ops.match_rotated(x.boxes[:50], x.boxes),
    "nms_rotated": lambda x: ops.nms_rotated(x.boxes, x.scores, 0.5),
    "roi_align_rotated": lambda x: with_backward(ops.roi_align_rotated, x.features, x.rois, (7, 7), 0.5, 2),
    "points_in_boxes": lambda x: ops.points_in_boxes(x.points, x.cuboids),
    "first_box_of_points": lambda x: ops.first_box_of_points(x.points, x.cuboids),
}


def print_seconds_here(name: str, device: str) -> None:
    inputs = Inputs(device)
    with_backward(torch.neg, inputs.scores)  # Starts torch's own autograd threads.
    wait = torch.get_device_module(device).synchronize
    wait()
    with alone():
        started = time.perf_counter()
        CALLS[name](inputs)
        wait()
        print(time.perf_counter() - started)


def seconds_in_fresh_process(name: str, device: str) -> float | None:
    script = f"from benchmarks.first_call import print_seconds_here; print_seconds_here({name!r}, {device!r})"
    with tempfile.TemporaryDirectory() as empty:
        finished = subprocess.run(
            [sys.executable, "-c", script],
            env=os.environ | {"TRITON_CACHE_DIR": empty, "NUMBA_CACHE_DIR": empty, "OMP_NUM_THREADS": "1"},
            cwd=Path(__file__).parents[1],
            capture_output=True,
            text=True,
        )
    if finished.returncode:
        print(f"{name} failed on {device}:\n{finished.stderr[-2000:]}", file=sys.stderr)
        return None
    return float(finished.stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("operators", nargs="*", help=" ".join(CALLS))
    parser.add_argument("--device", choices=["cpu", "cuda"], help="both by default, if there is a GPU")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes at a time")
    arguments = parser.parse_args()
    names = arguments.operators or list(CALLS)
    if unknown := set(names) - set(CALLS):
        parser.error(f"unknown operators: {', '.join(sorted(unknown))}")
    present = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    devices = [arguments.device] if arguments.device else present

    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = {name: [pool.submit(seconds_in_fresh_process, name, one) for one in devices] for name in names}
    print(f"| Operator | {' | '.join(f'{device}, s' for device in devices)} | At most, s |")
    print("| --- " * (len(devices) + 2) + "|")
    all_met = True
    for name, futures in runs.items():
        times = [future.result() for future in futures]
        met = all(seconds is not None and seconds <= MOST_SECONDS for seconds in times)
        cells = ["FAILED" if seconds is None else f"{seconds:.1f}" for seconds in times]
        print(f"| {name} | {' | '.join(cells)} | {MOST_SECONDS}{'' if met else ' MISSED'} |")
        all_met &= met
    raise SystemExit(int(not all_met))


if __name__ == "__main__":
    main()
