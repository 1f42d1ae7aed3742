"""CamVid with only 24 training images, evenly spaced by name, and the default recipes. Scored on `val`."""

import argparse
import json
import subprocess
import sys
import tempfile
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


def link_subset(camvid: Path, root: Path) -> None:
    for folder in ("train", "trainannot", "val", "valannot"):
        files = sorted((camvid / folder).iterdir())
        if folder.startswith("train"):
            files = [files[int(place)] for place in (np.arange(IMAGES) + 0.5) * len(files) / IMAGES]
        (root / folder).mkdir()
        for file in files:
            (root / folder / file.name).symlink_to(file.resolve())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=f"of {', '.join(RUNS)}")
    parser.add_argument("--out", type=Path, default=Path("runs/few_labels"))
    parser.add_argument("--at-once", type=int, default=1, help="runs that share the GPU")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="for every run")
    arguments = parser.parse_args()

    def train(name: str) -> dict:
        run = arguments.out / name
        words = ["train", *RUNS[name], *arguments.set, "--data", data, "--out", str(run)]
        subprocess.run([sys.executable, "-m", "surefoot", *words], check=True, stdout=subprocess.DEVNULL)
        return json.loads((run / "scores.json").read_text())

    table, older = Table("Model", "Steps", "val mIoU", "Target"), []
    with tempfile.TemporaryDirectory() as data, ThreadPoolExecutor(arguments.at_once) as pool:
        link_subset(arguments.data, Path(data))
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
