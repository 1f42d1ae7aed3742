"""Detection on the samples, with the default recipe. Times are of whole commands.

Those with a limit start with empty caches, so the dataset is checked and the kernels are compiled.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path

from benchmarks.camvid import timed
from benchmarks.measure import Table

# The model, the dataset, the split that is scored, the least scores and the most seconds.
RUNS = (
    ("oriented_rcnn", "aircraft_obb", "val", {"map": 75}, math.inf),
    ("rotated_faster_rcnn", "aircraft_obb", "val", {"map": 75}, math.inf),
    ("oriented_rcnn", "dota/example", "train", {"map": 85}, math.inf),
    ("rtmdet_rotated", "ssdd", "val", {"map_all_point": 93, "ap50_95": 50}, 150),
    ("oriented_rcnn", "ssdd", "val", {}, math.inf),
    ("rtmdet", "bccd", "val", {"ap50_95": 58}, 90),
)
MODELS, DATASETS = (sorted({run[place] for run in RUNS}) for place in range(2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path, help="The folder that holds the datasets.")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="Changes to the recipe.")
    parser.add_argument("--data", nargs="+", default=DATASETS, choices=DATASETS)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--pretrained", default="resnet18.a1_in1k", help="A timm hub name, or a file.")
    parser.add_argument("--out", type=Path, default=Path("runs/rotated"))
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    settings = [f"pretrained={arguments.pretrained}", *arguments.settings]
    device = ("--device", arguments.device)

    columns = ("Model", "Data", "Training seconds", "AP50, 11-point", "AP50", "AP50:95", "Target")
    table = Table(*columns, hardware="CPU" if arguments.device == "cpu" else None)
    for model, name, split, least, most in RUNS:
        if model not in arguments.models or name not in arguments.data:
            continue
        data = arguments.samples / name
        run = arguments.out / f"{data.name}-{model}"
        command = ("surefoot", "train", model, "--data", data, "--out", run, "--overwrite", *device)
        with tempfile.TemporaryDirectory() as cache:
            empty = {"SUREFOOT_CACHE": cache, "TRITON_CACHE_DIR": cache} if most < math.inf else {}
            _, seconds = timed(*command, *settings, **empty)
        if split == "val":
            scores = json.loads((run / "scores.json").read_text())["val"]
        else:
            output, _ = timed("surefoot", "eval", run, "--data", data, "--split", split, "--json", *device)
            scores = json.loads(output)
        keys = ("map", "map_all_point") if "map_all_point" in scores else (None, "ap50")
        figures = [f"{scores[key]:.1f}" if key else "" for key in (*keys, "ap50_95")]
        targets = [f"{key} {value}" for key, value in least.items()] + [f"{most} s"] * (most < math.inf)
        met = seconds <= most and all(scores[key] >= value for key, value in least.items())
        table.add(model, f"{name}, {split}", f"{seconds:.0f}", *figures, ", ".join(targets), met=met)
    print(f"\nEach run's report.html, under {arguments.out}, has its pictures.")
    table.finish()


if __name__ == "__main__":
    main()
