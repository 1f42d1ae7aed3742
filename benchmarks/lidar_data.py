"""How long a KITTI dataset takes to cut objects from and to augment, in CPU time on one thread.

The frames of DATA are linked over and over to make each size, so the files come from the page cache.
"""

import argparse
import os
import tempfile
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch

from benchmarks.aerial_data import seconds
from surefoot.data import open_dataset
from surefoot.data._lidar.dataset import Frame
from surefoot.data.transforms._points import Augmentation, ObjectDatabase, training_scene

AUGMENTATION = Augmentation((0, -39.68, -3, 69.12, 39.68, 1), paste=(15, 15, 15))
SCENES = 200


def link_frames(frames: tuple[Frame, ...], root: Path, count: int) -> None:
    for number, frame in enumerate(islice(cycle(frames), count)):
        texts = [frame.source.parents[1] / folder / f"{frame.name}.txt" for folder in ("calib", "label_2")]
        for source in filter(None, [frame.source, frame.image_file, *texts]):
            link = root / "training" / source.parent.name / f"{number:06d}{source.suffix}"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(source)


def time_opening(root: Path) -> str:
    frames = open_dataset(root).split("train")
    builds = [seconds(ObjectDatabase.build, frames, root / "objects") for _ in range(2)]
    return "database {:.1f} s, then {:.1f} s".format(*builds)


def time_scenes(frames: list[Frame], database: ObjectDatabase) -> str:
    def make(count: int) -> None:
        for seed, frame in enumerate(islice(cycle(frames), count)):
            training_scene(frame, np.random.default_rng(seed), AUGMENTATION, database)

    make(1)
    return f"{1000 * seconds(make, SCENES) / SCENES:.1f} ms a training scene"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--frames", type=int, nargs="+", default=[750, 7500])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SUREFOOT_CACHE"] = folder
        dataset = open_dataset(arguments.data, "kitti")
        frames = dataset._with_classes(dataset.choose_classes()).split("trainval")
        database = ObjectDatabase.build(frames, None)
        for scans in ("velodyne_reduced", "velodyne"):
            moved = [replace(one, source=one.source.parents[1] / scans / one.source.name) for one in frames]
            if present := [frame for frame in moved if frame.source.exists()]:
                print(f"{scans}: {time_scenes(present, database)}", flush=True)
        for count in arguments.frames:
            link_frames(frames, Path(folder, str(count)), count)
            print(f"{count} frames: {time_opening(Path(folder, str(count)))}", flush=True)


if __name__ == "__main__":
    main()
