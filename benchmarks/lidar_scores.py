"""The LiDAR detectors on Astyx's cars, with their default recipes. Times are of whole commands.

tar -xf astyx.tar.xz
python -m benchmarks.lidar_scores astyx
"""

import argparse
import json
from pathlib import Path

from benchmarks.camvid import timed
from benchmarks.measure import Table

RUNS = {
    "pointpillars": ("pointpillars",),
    "second": ("second",),
    "centerpoint": ("centerpoint",),
    "centerpoint-voxels": ("centerpoint", "encoder=voxels"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="Changes to the recipes.")
    parser.add_argument("--models", nargs="+", default=list(RUNS), choices=RUNS)
    parser.add_argument("--out", type=Path, default=Path("runs/lidar"))
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()

    columns = ("Model", "Steps", "Training seconds", "3D AP at 0.5", "At 0.7", "From above, at 0.5", "Target")
    table, baseline = Table(*columns, hardware="CPU" if arguments.device == "cpu" else None), None
    for name in arguments.models:
        (model, *options), run = RUNS[name], arguments.out / name
        flags = "--data", arguments.data, "--out", run, "--overwrite", "--device", arguments.device
        _, seconds = timed(
            "surefoot", "train", model, *flags, "classes=Car", "eval_every=0", *options, *arguments.settings
        )
        scores = json.loads((run / "scores.json").read_text())
        found = [scores["val"][key] for key in ("map", "ap70", "map_bev")]
        baseline = found[0] if name == "pointpillars" else baseline
        least = baseline if name == "centerpoint" else None
        cells = (name, f"{scores['step']:,}", f"{seconds:.0f}", *(f"{value:.1f}" for value in found))
        table.add(*cells, "" if least is None else f"{least:.1f}", met=found[0] >= (least or 0))
    print(f"\nEach run's report.html, under {arguments.out}, has its pictures.")
    table.finish()


if __name__ == "__main__":
    main()
