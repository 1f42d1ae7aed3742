"""How long a generated aerial image takes to decode, and then to crop.

Times are seconds of CPU on one thread. `--side 25020` makes a 626-megapixel image.
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch

from surefoot import ops
from surefoot.data import open_dataset
from surefoot.data._rotated.label_files import DOTA_CLASSES
from surefoot.data._rotated.results import write_results
from surefoot.data.transforms._rotated import plan_sites, random_crop

OBJECTS, DETECTIONS_AN_OBJECT, CLASSES, CROP, CROPS = 60, 4, DOTA_CLASSES[:15], 1024, 50


def write_dataset(root: Path, images: int, side: int) -> None:
    rng, results = np.random.default_rng(0), {}
    png = cv2.imencode(".png", np.zeros((side, side, 3), np.uint8))[1].tobytes()
    for folder in ("images", "labelTxt"):
        (root / folder).mkdir(parents=True)
    for name in map(str, range(images)):
        boxes = rng.uniform([0, 0, 20, 10, -3], [side, side, 80, 30, 3], (OBJECTS, 5))
        polygons, labels = ops.box_corners(torch.from_numpy(boxes)).numpy(), rng.integers(15, size=OBJECTS)
        corners = (" ".join(f"{value:.1f}" for value in polygon.flat) for polygon in polygons)
        lines = (f"{text} {CLASSES[label]} 0\n" for text, label in zip(corners, labels, strict=True))
        (root / "images" / f"{name}.png").write_bytes(png)
        (root / "labelTxt" / f"{name}.txt").write_text("".join(lines))
        rows = np.arange(OBJECTS).repeat(DETECTIONS_AN_OBJECT)
        results[name] = (
            polygons[rows] + rng.normal(0, 3, (len(rows), 1, 2)),
            rng.random(len(rows)),
            labels[rows],
        )
    write_results(root / "results", CLASSES, results)


def seconds(function, *arguments, **options) -> float:
    started = time.process_time()
    function(*arguments, **options)
    return time.process_time() - started


def time_crops(root: Path, side: int) -> str:
    write_dataset(root, 1, side)
    (sample,) = open_dataset(root)._cached(root / "decoded").split("train")
    decode = seconds(sample.replace)
    sites, rng = plan_sites([sample], (CROP, CROP)), np.random.default_rng(0)
    out = np.empty((CROP, CROP, 3), np.uint8)

    def crop(count: int) -> None:
        for index in rng.integers(len(sites), size=count):
            image = sample.image
            random_crop(
                image,
                sites[index],
                rng,
                scale=(0.8, 1.25),
                flip=True,
                rotate90=True,
                rotate_probability=0.5,
                out=out,
            )

    crop(1)
    each = seconds(crop, CROPS) / CROPS
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"{side}x{side}: decoding {decode:.1f} s, a crop {1000 * each:.0f} ms, peak memory {peak:.1f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, nargs="+", default=[4000])
    arguments = parser.parse_args()
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SUREFOOT_CACHE"] = folder
        for side in arguments.side:
            print(time_crops(Path(folder, f"{side}-pixels"), side), flush=True)


if __name__ == "__main__":
    main()
