"""CamVid with only 24 training images, evenly spaced by name, and the default recipes. Scored on `val`."""

import argparse
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.measure import Table

IMAGES, LEAST_LEAD, NEW = 24, 8, "vit_segmenter"
# Each older model, with ImageNet weights where it has a backbone.
RUNS = {
    "fast_scnn": ["fast_scnn"],
    "bisenetv2": ["bisenetv2"],
    "icnet_resnet18": ["icnet", "pretrained=resnet18.a1_in1k"],
    "icnet_resnet50": ["icnet", "pretrained=resnet50.a1_in1k"],
    "lraspp": ["lraspp", "pretrained=mobilenetv3_large_100.ra_in1k"],
    "pspnet_resnet18": ["pspnet", "pretrained=resnet18.a1_in1k"],
    "pspnet_resnet50": ["pspnet", "pretrained=resnet50.a1_in1k"],
    NEW: [NEW],
}


def copy_subset(camvid: Path, root: Path) -> None:
    for folder in ("train", "trainannot", "val", "valannot"):
        files = sorted((camvid / folder).iterdir())
        if folder.startswith("train"):
            files = [files[int(place)] for place in (np.arange(IMAGES) + 0.5) * len(files) / IMAGES]
        (root / folder).mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, root / folder / file.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=f"of {', '.join(RUNS)}")
    parser.add_argument("--out", type=Path, default=Path("runs/few_labels"))
    parser.add_argument("--at-once", type=int, default=1, help="runs that share the GPU")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="for every run")
    arguments = parser.parse_args()
    copy_subset(arguments.data, data := arguments.out / "data")

    def train(name: str) -> dict:
        run = arguments.out / name
        words = ["train", *RUNS[name], *arguments.set, "--data", str(data), "--out", str(run)]
        subprocess.run([sys.executable, "-m", "surefoot", *words], check=True, stdout=subprocess.DEVNULL)
        return json.loads((run / "scores.json").read_text())

    table, older = Table("Model", "Steps", "val mIoU", "Target"), []
    with ThreadPoolExecutor(arguments.at_once) as pool:
        runs = {name: pool.submit(train, name) for name in arguments.runs}
        for name in sorted(runs, key=NEW.__eq__):
            scores = runs[name].result()
            miou, target = scores["val"]["miou"], max(older) + LEAST_LEAD if name == NEW and older else 0
            cells = f"{scores['step']:,}", f"{miou:.1f}", f"{target:.1f}" if target else ""
            table.add(name, *cells, met=miou >= target)
            older.append(miou)
    table.finish()


if __name__ == "__main__":
    main()
