"""One small sample at a time, in the plain folder of any task."""

import numpy as np

from tests.data.lidar.trees import PLAIN_CAR, cloud, npy
from tests.data.rotated.trees import SHIP, SIZE, write
from tests.data.trees import save

TASKS = ("segmentation", "rotated", "lidar", "points")
# Of the samples, and of their labels.
FOLDERS = {
    "segmentation": ("images", "masks"),
    "rotated": ("images", "labelTxt"),
    "lidar": ("points", "labels"),
    "points": ("clouds", "labels"),
}


def arrays(task, content, shifted=False):
    """The fields of a sample. `content` decides its image or cloud, and `shifted` moves its labels."""
    image = np.random.default_rng(content).integers(0, 256, (*SIZE, 3), np.uint8)
    return {
        "segmentation": {"image": image, "mask": np.eye(*SIZE, int(shifted), np.uint8)},
        "rotated": {"image": image, "boxes": [[25 + shifted, 15, 30, 10, 0]], "labels": [0]},
        "lidar": {"points": cloud(seed=content), "boxes": [[10, 2, -1, 4, 2, 2, shifted]], "labels": [0]},
        "points": {"points": cloud(seed=content), "labels": np.arange(shifted, 40 + shifted) % 2},
    }[task]


def add_sample(task, root, name, split="", content=None, shifted=False, split_first=False):
    """In `images/SPLIT`, or in `SPLIT/images`. Returns the file of its image or cloud."""
    made = arrays(task, int(name) if content is None else content, shifted)
    own, labels = (root / split / one if split_first else root / one / split for one in FOLDERS[task])
    if task == "segmentation":
        save(labels / f"{name}.png", made["mask"])
    elif task == "points":
        write(labels / f"{name}.npy", npy(made["labels"]))
    else:
        write(
            labels / f"{name}.txt",
            (SHIP if task == "rotated" else PLAIN_CAR).replace("10", f"1{shifted:d}", 1),
        )
    if task in ("segmentation", "points"):
        write(root / "classes.txt", "ground\nwall")
    if "image" in made:
        return save(own / f"{name}.png", made["image"], compress_level=0)
    return write(own / f"{name}.npy", npy(made["points"]))
