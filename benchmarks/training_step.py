"""A segmenter's training step (loss with accuracy, backward, SGD), on a batch that is already on the GPU.

    git archive 6bba46b src | tar -x -C RELEASE
    python -m benchmarks.training_step [MODEL ...] --release RELEASE/src

Each side runs in a process of its own. The peers are in `benchmarks/peers/segmenter_steps.py`.
"""

import argparse
import gc
import json
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.measure import Table, alone, measure

MODELS = ("fast_scnn", "bisenetv2", "icnet", "lraspp", "pspnet")
BATCHES = {"19": (8, 512, 1024), "150": (16, 512, 512)}  # By the number of classes.
OURS, RELEASE, MMSEG, COMPILED, WITH_OUR_LOSS = "ours", "6bba46b", "mmsegmentation", "compiled", "our loss"
TARGETS = {
    RELEASE: dict.fromkeys(MODELS, 1.3),
    WITH_OUR_LOSS: {"fast_scnn": 1.1, "pspnet": 1.1},
    MMSEG: {"fast_scnn": 12, "bisenetv2": 8, "icnet": 6, "lraspp": 2.5, "pspnet": 2.5},
}
RATE, DECAY = 0.01, 5e-4
DEVICE = torch.device("cuda", 0)


def random_batch(classes: int) -> dict[str, Tensor]:
    shape = BATCHES[str(classes)]
    images = torch.randint(256, (*shape, 3), dtype=torch.uint8, device=DEVICE)
    labels = torch.randint(classes, shape, dtype=torch.uint8, device=DEVICE)
    return {"images": images, "labels": labels.masked_fill_(torch.rand(shape, device=DEVICE) < 0.1, 255)}


@contextmanager
def surefoot_step(side: str, name: str, classes: int) -> Iterator[Callable[[], Tensor]]:
    """The step that `surefoot train` takes."""
    from surefoot import create_model, deferred_checks
    from surefoot._engine import optimizer, stepper, world

    with stepper.training_stream(DEVICE):
        model: Any = create_model(name, classes).to(DEVICE, memory_format=torch.channels_last)
        batch = random_batch(classes)
        if side == OURS:
            from benchmarks.trainer import training

            plain = {"class_weights": None, "ohem_threshold": None}
            with training("segmentation", model, batch, optimizer="sgd", weight_decay=DECAY, **plain) as step:
                yield lambda: step(RATE)
            return
        from surefoot._tasks.segmentation.objective import SegmentationObjective
        from surefoot._tasks.segmentation.settings import SegmentationSettings

        settings, ranks = SegmentationSettings(optimizer="sgd", weight_decay=DECAY), world.World(DEVICE)
        objective = SegmentationObjective(model, settings, ranks, 255, None)
        update = optimizer.Optimizer(model, settings, lambda _: 1.0)
        with deferred_checks(), closing(stepper.Stepper(model, objective, update, settings, ranks)) as take:
            yield lambda: take(batch, RATE)


def kernels_of(step: Callable[[], object]) -> tuple[float, int]:
    """The milliseconds of one step in which any kernel runs, and the number of kernels."""
    with alone(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    events = [one.time_range for one in profile.events() if one.device_type == torch.autograd.DeviceType.CUDA]
    busy, reached = 0.0, 0.0
    for start, end in sorted((one.start, one.end) for one in events):
        busy, reached = busy + max(end - max(start, reached), 0), max(reached, end)
    return busy / 1000, len(events)


def report(side: str, name: str, classes: int, step: Callable[[], Tensor]) -> None:
    losses: list[Tensor] = []
    plan = {"warm_up": 1, "least": 2} if side == MMSEG else {"warm_up": 4, "least": 5}
    milliseconds, peak = measure(lambda: losses.append(step()), seconds=0.15, **plan)
    assert losses[-1].isfinite().all()
    print(json.dumps([side, name, classes, milliseconds, peak, kernels_of(step) if side == OURS else ()]))
    sys.stdout.flush()


def time_here(side: str, names: str, all_classes: str) -> None:
    for classes in map(int, all_classes.split(",")):
        for name in names.split(","):
            torch.cuda.init()
            gc.collect()
            torch._C._cuda_clearCublasWorkspaces()  # Each model's stream has left some.
            if side in (OURS, RELEASE):
                with surefoot_step(side, name, classes) as step:
                    report(side, name, classes, step)
                del step
            else:
                from benchmarks.peers import segmenter_steps

                steps = segmenter_steps.as_shipped if side == MMSEG else segmenter_steps.compiled
                for form, step in steps(name, classes, **random_batch(classes), rate=RATE, decay=DECAY):
                    report(WITH_OUR_LOSS if form == "ours" else side, name, classes, step)
                    del step


def main(arguments: argparse.Namespace) -> None:
    from benchmarks.prediction import started

    def run(side: str, names: str, classes: str) -> list[Any]:
        source = arguments.release if side == RELEASE else None
        process = started(source, __spec__.name, "--time", side, names, classes)
        lines = [print(line, end="", file=sys.stderr) or line for line in process.stdout or ()]
        if process.wait():
            raise SystemExit(f"{side} failed")
        return [json.loads(line) for line in lines if line.startswith('["')]

    models, peers = arguments.models, arguments.peers
    jobs = [(COMPILED, name, each) for name in models for each in arguments.classes if COMPILED in peers]
    everything = (",".join(models), ",".join(arguments.classes))
    jobs += [(side, *everything) for side in [OURS, *[RELEASE] * bool(arguments.release)]]
    jobs += [(MMSEG, everything[0], "150")] * (MMSEG in peers and "150" in arguments.classes)
    best: dict[tuple[str, str, int], Any] = {}  # A peer gets the best time and the best memory of its forms.
    with ThreadPoolExecutor(arguments.processes) as pool:
        for rows in pool.map(lambda job: run(*job), jobs):
            for side, name, classes, *cost in rows:
                best[side, name, classes] = [*map(min, cost, best.get((side, name, classes), cost))]

    table = Table("Model", "Classes", "Side", "Step, ms", "Kernels, ms", "GiB", "Times faster", "Target")
    for (_, name, classes), (ours, memory, kernels) in [each for each in best.items() if each[0][0] == OURS]:
        own = "{:.2f} in {}".format(*kernels)
        table.add(f"`{name}`", str(classes), OURS, f"{ours:.2f}", own, f"{memory / 2**30:.2f}", "", "")
        for side in (RELEASE, WITH_OUR_LOSS, COMPILED, MMSEG):
            if (side, name, classes) in best:
                theirs, peak, _ = best[side, name, classes]
                target = TARGETS.get(side, {}).get(name, 0)
                table.add(
                    *("", "", side, f"{theirs:.2f}", "", f"{peak / 2**30:.2f}", f"{theirs / ours:.2f}"),
                    f"{target or ''}",
                    met=theirs / ours >= target
                    and memory <= {RELEASE: peak, MMSEG: peak / 2}.get(side, memory),
                )
    table.finish()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--time"]:
        time_here(*sys.argv[2:])
        raise SystemExit
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--release", type=Path, help="The src folder of commit 6bba46b.")
    parser.add_argument("--classes", nargs="+", default=list(BATCHES), choices=BATCHES)
    parser.add_argument("--peers", nargs="*", default=[COMPILED, MMSEG], choices=[COMPILED, MMSEG])
    parser.add_argument("--processes", type=int, default=1, help="More fill the compiler's cache sooner.")
    main(parser.parse_args())
