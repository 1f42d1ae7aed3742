"""The host memory that `surefoot predict` takes for a large LAZ file, and whether its copy lines up.

    python -m benchmarks.large_clouds FOLDER --points 5_000_000 50_000_000

It trains a small model on generated aerial tiles, then predicts a survey of each size whose points are in
random order, which is the worst for sorting them into blocks. KEY=VALUE words replace the model's.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import laspy
import numpy as np
from rasterio import CRS

GROUND, TREE, BUILDING = 2, 5, 6
CORNER = np.array([724_000.0, 5_649_000.0, 270.0])
POINTS_A_SQUARE_METRE, PLOT = 20, 25
CHUNK = 500_000
TARGET_BYTES = 4e9
SMALL_MODEL = ["stem_width=8", "widths=8,16", "depths=1,1", "decoder_widths=16,8,8", "voxel_size=0.5"]


def write_survey(path: Path, count: int, seed: int) -> None:
    """Rolling ground, with a house and a tree on each plot. The true class is in `user_data` too."""
    header, rng = laspy.LasHeader(point_format=6), np.random.default_rng(seed)
    header.scales, header.offsets, header.global_encoding.wkt = np.full(3, 0.001), CORNER, True
    header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(CRS.from_epsg(25832).to_wkt()))
    path.parent.mkdir(parents=True, exist_ok=True)
    with laspy.open(path, "w", header=header) as writer:
        for first in range(0, count, CHUNK):
            size = min(CHUNK, count - first)
            xy = rng.uniform(0, np.sqrt(count / POINTS_A_SQUARE_METRE), (size, 2))
            is_roof = (np.abs(xy % PLOT - 7) < [5, 4]).all(1)
            is_tree = (np.linalg.norm(xy % PLOT - 18, axis=1) < 4) & (rng.random(size) < 0.7)
            z = np.sin(xy / 90).sum(1) + 6 * is_roof + rng.uniform(2, 9, size) * is_tree
            points = laspy.ScaleAwarePointRecord.zeros(size, header=header)
            points.x, points.y, points.z = (CORNER + np.column_stack([xy, rng.normal(z, 0.02)])).T
            points.user_data = np.select([is_roof, is_tree], [BUILDING, TREE], GROUND)
            points.classification = points.user_data if path.parent.name in ("train", "val") else [1] * size
            points.intensity, points.gps_time = rng.integers(0, 4096, size), first + np.arange(size)
            writer.write_points(points)


def surefoot(*words: object) -> tuple[int, float]:
    """The command's peak resident bytes, and its seconds."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "surefoot", *map(str, words)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"surefoot {words[0]} failed")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), time.perf_counter() - started


def compare(source: Path, copy: Path) -> tuple[bool, float]:
    """Whether all but the classification is the same, and the fraction of the points that have their own."""
    with laspy.open(source) as given, laspy.open(copy) as made:
        facts = [
            (one.point_count, *one.scales, *one.offsets, [vlr.record_data_bytes() for vlr in one.vlrs])
            for one in (given.header, made.header)
        ]
        is_same, right = facts[0] == facts[1], 0
        for before, after in zip(given.chunk_iterator(CHUNK), made.chunk_iterator(CHUNK), strict=True):
            right += np.count_nonzero(after.classification == before.user_data)
            before.classification = after.classification
            is_same &= before.array.tobytes() == after.array.tobytes()
        return is_same, right / given.header.point_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("settings", nargs="*", default=SMALL_MODEL)
    parser.add_argument("--points", type=int, nargs="+", default=[5_000_000, 50_000_000])
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_intermixed_args()
    data, run, out = (arguments.folder / name for name in ("data", "run", "out"))
    for seed, name in enumerate(["train/a", "train/b", "train/c", "train/d", "val/e"]):
        write_survey(data / f"clouds/{name}.laz", 50_000, seed)
    (data / "classes.txt").write_text(f"{GROUND} ground\n{TREE} tree\n{BUILDING} building\n")
    flags = "--data", data, "--out", run, "--steps", arguments.steps, "--overwrite"
    surefoot("train", "sparse_unet", *flags, *arguments.settings)
    print("| Points | Peak memory | Seconds | Other fields and CRS | Labelled right |\n|---|---|---|---|---|")
    is_met = True
    for count in arguments.points:
        write_survey(source := arguments.folder / f"{count}.laz", count, seed=count)
        peak, seconds = surefoot("predict", run, source, "--out", out)
        is_same, right = compare(source, out / "classified" / source.name)
        fields = "identical" if is_same else "CHANGED"
        print(f"| {count:,} | {peak / 1e9:.2f} GB | {seconds:.0f} | {fields} | {right:.1%} |", flush=True)
        is_met &= is_same and peak < TARGET_BYTES
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
