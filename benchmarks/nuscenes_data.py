"""How long nuScenes takes to open, and a frame to read and augment, in CPU time.

The tables are made up, with as many records as v1.0-trainval has. They take 2.5 GB under FOLDER, and are
kept for the next time. Their scans are nearly empty, so the first check does not show the time for reading.
"""

import argparse
import os
import resource
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.aerial_data import seconds
from benchmarks.nuscenes_tree import generate
from surefoot.data import open_dataset
from surefoot.data._formats.nuscenes import read, val_scenes
from surefoot.data.transforms._points import Augmentation, ObjectDatabase, training_scene

VERSION, SCENES, REPEATS = "v1.0-trainval", 850, 20


def report(what: str, taken: float) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{what}: {taken:.3g} s; {peak:.1f} GB at most so far", flush=True)


def time_frame(root: Path) -> None:
    dataset = open_dataset(generate(root, "v1.0-mini", ["scene-0061"], rate=10, objects=34, ground=34_300))
    frames, usual = dataset._with_features(dataset.defaults["features"]).split("train"), dataset.defaults
    how = Augmentation(usual["point_range"], usual["ground_truth_sampling"], vertical_flip=True)
    database, rng = ObjectDatabase.build(frames, None), np.random.default_rng(0)
    training_scene(frames[-1], rng, how, database)
    taken = seconds(lambda: [len(training_scene(frames[-1], rng, how, database)) for _ in range(REPEATS)])
    report(f"A training scene of {len(frames[-1].points):,} points", taken / REPEATS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder.resolve()
    torch.set_num_threads(1)
    if not (root / VERSION).exists():
        val = val_scenes(VERSION)
        train = [name for number in range(1, 1100) if (name := f"scene-{number:04}") not in val]
        names = sorted([*val, *train[: SCENES - len(val)]])
        generate(root, VERSION, names, samples=40, rate=10, objects=34, cameras=7, ground=0)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SUREFOOT_CACHE"] = scratch
        time_frame(Path(scratch, "mini"))
        report("Parsing the tables and listing the frames", seconds(read, root))
        report("The first check", seconds(open_dataset, root))
        report("Opening it again, with the check", seconds(open_dataset, root))


if __name__ == "__main__":
    main()
