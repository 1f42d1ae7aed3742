"""The host memory that `surefoot predict` takes for a four-band GeoTIFF, and where its results lie.

    python -m benchmarks.large_rasters FOLDER --sides 6325 20000

The raster is 16-bit noise with rotated rectangles in it and one corner of nodata. Tiny models are trained on
pieces of the same kind. FOLDER needs 3 GB, and keeps the rasters and runs for another call.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import rasterio
from rasterio.warp import transform
from scipy.spatial import KDTree

from benchmarks.measure import Table

CELL, TARGET_BYTES, SURE = 250, 4e9, 0.5
CRS, PLACE = "EPSG:32633", rasterio.Affine(0.3, 0, 412_000, 0, -0.3, 5_651_000) * rasterio.Affine.rotation(10)
RUNS = {
    "fast_scnn": "steps=400 batch_size=4 crop=128 window=512 lr=0.008",
    "oriented_rcnn": "steps=500 batch_size=4 crop=128 lr=0.003 backbone=test_resnet width=32 head_width=128 "
    "proposals=200 samples=64",
}


def outline(row: int, column: int) -> np.ndarray:
    """The `(4, 2)` corners of a cell's rectangle, within the cell."""
    rng = np.random.default_rng([row, column])
    centre, sides = rng.uniform(45, CELL - 45, 2).tolist(), (rng.uniform(50, 75), rng.uniform(22, 36))
    return cv2.boxPoints((centre, sides, rng.uniform(0, 180))).astype(float)


def cell_mask(row: int, column: int) -> np.ndarray:
    corners = ((outline(row, column) - 0.5) * 16).round().astype(np.int32)
    return cv2.fillConvexPoly(np.zeros((CELL, CELL), np.uint8), corners, [1], shift=4)


def pixels_of(mask: np.ndarray, seed: int) -> np.ndarray:
    """The fourth band shows the most."""
    noise = np.random.default_rng(seed).integers(1000, 1256, (4, *mask.shape), np.uint16)
    return noise + np.array([60, 60, 60, 900], np.uint16)[:, None, None] * mask


def strips(side: int) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
    """Each row of cells: its window, its ground truth, and where it has no data."""
    for row, top in enumerate(range(0, side, CELL)):
        mask = np.hstack([cell_mask(row, column) for column in range(-(-side // CELL))])[: side - top, :side]
        missing = np.arange(side) < side // 4 - np.arange(top, top + len(mask))[:, None]
        yield ((top, top + len(mask)), (0, side)), mask, missing


def created(path: Path, side: int, count: int = 4, dtype: str = "uint16", **options: Any) -> Any:
    path.parent.mkdir(parents=True, exist_ok=True)
    return rasterio.open(path, "w", "GTiff", side, side, count, CRS, PLACE, dtype, **options)


def make_scene(path: Path, side: int) -> None:
    options = {"tiled": True, "compress": "deflate", "zlevel": 1, "bigtiff": "if_safer", "nodata": 0}
    with created(scratch := path.with_suffix(".part"), side, **options) as file:
        for window, mask, missing in strips(side):
            file.write(pixels_of(mask, window[0][0]) * ~missing, window=window)
    scratch.rename(path)


def make_dataset(folder: Path, has_masks: bool) -> None:
    for number in range(64):
        split, mask = folder / ("val" if number < 4 else "train"), cell_mask(1000, number)
        with created(split / f"images/{number}.tif", CELL) as file:
            file.write(pixels_of(mask, number + 1))
        (labels := split / ("masks" if has_masks else "labelTxt")).mkdir(exist_ok=True)
        if has_masks:
            cv2.imwrite(str(labels / f"{number}.png"), mask)
        else:
            corners = " ".join(f"{value:.2f}" for value in outline(1000, number).flat)
            (labels / f"{number}.txt").write_text(f"{corners} roof 0\n")
    (folder / "classes.txt").write_text("ground\n" * has_masks + "roof\n")


def surefoot(*words: object) -> Any:
    """Run the command, and return what it used."""
    command = [sys.executable, "-m", "surefoot", *map(str, words), "--device", "cpu"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    return usage


def check_mask(scene: Path, out: Path) -> tuple[str, bool]:
    """The ground truth is also moved a few pixels each way, and must then fit worse."""
    shifts = [(0, 0), (0, 4), (0, -4), (4, 0), (-4, 0)]
    counts = np.zeros((len(shifts), 2))
    with rasterio.open(scene) as given, rasterio.open(out / f"masks/{scene.stem}.tif") as found:
        is_same = (found.crs, found.transform, found.shape) == (given.crs, given.transform, given.shape)
        for window, truth, missing in strips(given.height):
            labels = found.read(1, window=window)
            is_same &= bool(((labels == found.nodata) == missing).all())
            for own, shift in zip(counts, shifts, strict=True):
                moved, roofs = np.roll(truth == 1, shift, (0, 1)) & ~missing, labels == 1
                own += np.count_nonzero(moved & roofs), np.count_nonzero(moved | roofs)
    best, *others = counts[:, 0] / counts[:, 1]
    grid = f"{'the same' if is_same else 'ANOTHER'} CRS, transform and nodata"
    return f"{grid}; IoU {best:.3f}, or {max(others):.3f} moved by 4 pixels", is_same and best > max(others)


def check_boxes(scene: Path, out: Path) -> tuple[str, bool]:
    """Centres go from longitude and latitude back to pixels. Objects that an edge cuts are not counted."""
    features = json.loads((out / f"detections/{scene.stem}.geojson").read_text())["features"]
    rings = [one["geometry"]["coordinates"][0][:4] for one in features if one["properties"]["score"] > SURE]
    with rasterio.open(scene) as given:
        on_map = transform("EPSG:4326", given.crs, *np.mean(rings, axis=1).T)
        found, side = np.stack(~given.transform * tuple(np.array(on_map)), 1), given.height
    cells = np.ndindex(side // CELL, side // CELL)
    truth = np.array([outline(*cell).mean(0) + CELL * np.flip(cell) for cell in cells])
    truth = truth[truth.sum(1) > side // 4 + 60]
    near = KDTree(found).query_ball_point(truth, 20)
    offsets = np.array([found[own[0]] - centre for own, centre in zip(near, truth, strict=True) if own])
    twice, bias = sum(len(own) > 1 for own in near), float(np.hypot(*offsets.mean(0)))
    text = f"{len(offsets):,} of {len(truth):,} objects, {twice} twice; mean offset {bias:.2f} pixels"
    return text, len(offsets) > 0.95 * len(truth) and bias < 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sides", type=int, nargs="+", default=[6325, 20_000])
    parser.add_argument("--models", nargs="+", choices=RUNS, default=list(RUNS))
    arguments = parser.parse_args()
    folder = arguments.folder
    table = Table("Model", "Side", "CPU seconds", "Peak GB", "Read back", hardware="CPU")
    for model in arguments.models:
        run, data, has_masks = folder / model, folder / f"{model}-data", model == "fast_scnn"
        if not (run / "model.safetensors").exists():
            make_dataset(data, has_masks)
            surefoot("train", model, "--data", data, "--out", run, "--overwrite", *RUNS[model].split())
        for side in arguments.sides:
            if not (scene := folder / f"{side}.tif").exists():
                make_scene(scene, side)
            usage = surefoot("predict", run, scene, "--out", out := folder / f"{model}-{side}")
            peak, (text, is_aligned) = (
                usage.ru_maxrss * 1024,
                (check_mask if has_masks else check_boxes)(scene, out),
            )
            cells = f"{side:,}", f"{usage.ru_utime + usage.ru_stime:.0f}", f"{peak / 1e9:.2f}"
            table.add(model, *cells, text, met=is_aligned and peak < TARGET_BYTES)
    table.finish()


if __name__ == "__main__":
    with rasterio.Env(GDAL_CACHEMAX=2**27):  # A child's peak is never below its parent's.
        main()
