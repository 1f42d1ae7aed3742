"""That fused layers, half precision and CUDA graphs cost no accuracy, and that odd sizes cost no speed.

    python -m benchmarks.prediction_engine scores fast_scnn CAMVID steps=800 batch_size=8
    python -m benchmarks.prediction_engine scores oriented_rcnn SSDD steps=500 pretrained=resnet18.a1_in1k
    python -m benchmarks.prediction_engine sizes fast_scnn CAMVID steps=10

The settings are for a short training. In place of them, `--run` names a finished one.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from triton import knobs

import surefoot
from benchmarks.measure import Table, alone

_MOST_LOSS = 0.2
_MOST_SLOWDOWN = 1.05  # Two timings of one thing differ by as much.
_CALLS = 96


def scores(run: Path, data: Path) -> None:
    eager = surefoot.load(run, precision="float32")
    eager.module.eval()  # Once the module has been read, it runs as it is.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = eager.evaluate(data)
    usual = eager.evaluate(data)  # torch's own default, which shows how far rounding alone moves a score.
    ours = surefoot.load(run).evaluate(data)
    first = next(iter(exact))
    print(f"{first} moves by {ours[first] - exact[first]:+.2f}", flush=True)
    rough = surefoot.load(run, precision="bf16").evaluate(data)
    table = Table("Model", "Score", "Eager float32", "With TF32", "precision=bf16", "Default", "Difference")
    for name in (name for name, value in exact.items() if isinstance(value, float)):
        difference = ours[name] - exact[name]
        cells = (*(f"{one[name]:.2f}" for one in (exact, usual, rough, ours)), f"{difference:+.2f}")
        table.add(f"`{eager.name}`", name, *cells, met=abs(difference) <= _MOST_LOSS)
    table.finish()


def sizes(run: Path, data: Path) -> None:
    """Each order is met by a model that is fresh but for its first call, in turn with an eager one."""
    rng, compiled = np.random.default_rng(0), list[object]()
    image = rng.integers(256, size=(800, 800, 3), dtype=np.uint8)
    all_sizes = rng.permutation([(tall, wide) for tall in range(400, 800, 7) for wide in range(400, 800, 9)])
    orders = {
        "Every size new": np.arange(_CALLS),
        "Each size twice": np.arange(_CALLS) // 2,
        "Each size 8 times": np.arange(_CALLS) // 8,
        "24 sizes in turn": np.arange(_CALLS) % 24,
    }
    table = Table("Sizes", "Ours, ms", "Eager, ms", "Compiled", "MB held in two more laps", "In the next two")

    def milliseconds(trained: surefoot.TrainedModel, place: int) -> float:
        part, started = image[: all_sizes[place][0], : all_sizes[place][1]].copy(), time.perf_counter()
        trained.predict(part)
        return 1000 * (time.perf_counter() - started)

    eager = surefoot.load(run, cuda_graph=False)
    eager.predict(image)
    knobs.runtime.jit_post_compile_hook = lambda **kernel: compiled.append(kernel)
    for place in range(_CALLS):  # cuDNN plans for each new size, which would cost only the first of the two.
        milliseconds(eager, place)
    for title, order in orders.items():
        trained = surefoot.load(run)
        trained.predict(image)
        with alone():
            ours, theirs = np.mean(
                [[milliseconds(one, place) for one in (trained, eager)] for place in order], 0
            )
        held = []
        for lap in range(1, 6):
            held.append(torch.cuda.memory_reserved() / 1e6)
            for place in order if lap < 5 else ():
                milliseconds(trained, place + lap * _CALLS)
                held[-1] = max(held[-1], torch.cuda.memory_reserved() / 1e6)
        early, late = max(held[:2]), max(held[2:])
        met = ours <= _MOST_SLOWDOWN * theirs and not compiled and late <= 1.5 * early
        table.add(
            title, f"{ours:.2f}", f"{theirs:.2f}", str(len(compiled)), f"{early:.0f}", f"{late:.0f}", met=met
        )
    table.finish()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=["scores", "sizes"])
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--run", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not (trained_run := arguments.run or Path(scratch) / "run").exists():
            settings = dict(word.split("=", 1) for word in arguments.settings)
            surefoot.train(arguments.model, arguments.data, trained_run, eval_every=0, **settings)
        {"scores": scores, "sizes": sizes}[arguments.check](trained_run, arguments.data)
