"""Rotated detection on the samples, with the default recipe. Times are of whole commands."""

import argparse
import json
from pathlib import Path

from benchmarks.camvid import timed
from benchmarks.measure import Table

# The model, the dataset, the split that is scored and the least mAP at IoU 0.5.
RUNS = (
    ("oriented_rcnn", "aircraft_obb", "val", 75),
    ("rotated_faster_rcnn", "aircraft_obb", "val", 75),
    ("oriented_rcnn", "dota/example", "train", 85),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path, help="The folder that holds aircraft_obb and dota/example.")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="Changes to the recipe.")
    parser.add_argument("--pretrained", default="resnet18.a1_in1k", help="A timm hub name, or a file.")
    parser.add_argument("--out", type=Path, default=Path("runs/rotated"))
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    settings = [f"pretrained={arguments.pretrained}", "eval_every=0", *arguments.settings]
    device = ("--device", arguments.device)

    columns = ("Model", "Data", "Training seconds", "mAP", "mAP all-point", "AP50:95", "Target")
    table = Table(*columns, hardware="CPU" if arguments.device == "cpu" else None)
    for model, name, split, least in RUNS:
        data = arguments.samples / name
        run = arguments.out / f"{data.name}-{model}"
        _, seconds = timed(
            "surefoot", "train", model, "--data", data, "--out", run, "--overwrite", *device, *settings
        )
        if split == "val":
            scores = json.loads((run / "scores.json").read_text())["val"]
        else:
            output, _ = timed("surefoot", "eval", run, "--data", data, "--split", split, "--json", *device)
            scores = json.loads(output)
        figures = [f"{scores[metric]:.1f}" for metric in ("map", "map_all_point", "ap50_95")]
        table.add(
            model, f"{name}, {split}", f"{seconds:.0f}", *figures, str(least), met=scores["map"] >= least
        )
    print(f"\nEach run's report.html, under {arguments.out}, has its pictures.")
    table.finish()


if __name__ == "__main__":
    main()
