"""Train on data of your own. Whatever form it has, write it as images/, masks/ and classes.txt."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import surefoot


def sample(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """RGB bytes, and each pixel's class. Yours would come from a database or a simulator."""
    rng = np.random.default_rng(seed)
    mask = cv2.circle(np.zeros((64, 64), np.uint8), rng.integers(16, 48, 2).tolist(), 20, 1, thickness=-1)
    colours = np.array([[30, 90, 30], [200, 60, 40]])
    return (colours[mask] + rng.integers(40, size=(64, 64, 3))).astype(np.uint8), mask


def write_dataset(folder: Path) -> None:
    for split, seeds in {"train": range(32), "val": range(32, 36)}.items():
        for seed in seeds:
            for kind, pixels in zip(("images", "masks"), sample(seed), strict=True):
                (folder / kind / split).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(folder / kind / split / f"{seed}.png")
    (folder / "classes.txt").write_text("grass\nball\n")


if __name__ == "__main__":
    out = Path("runs/examples")
    write_dataset(out / "balls")
    surefoot.train("fast_scnn", out / "balls", out / "fast_scnn", steps=40, batch_size=4, overwrite=True)

    image, truth = sample(seed=99)
    labels = surefoot.load(out / "fast_scnn").predict(image)
    print(f"{(labels == truth).mean():.0%} of a new image's pixels are right")
