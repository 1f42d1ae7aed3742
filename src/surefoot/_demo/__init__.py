"""Generated datasets, on which `surefoot demo` trains."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image


def numbered(train: int, val: int, seed: int) -> Iterator[tuple[str, int, np.random.Generator]]:
    """Each sample's split and number, and a generator that depends only on those and the seed."""
    for part, (split, count) in enumerate([("train", train), ("val", val)]):
        for number in range(count):
            yield split, number, np.random.default_rng([seed, part, number])


def save(path: Path, content: np.ndarray | str) -> None:
    """Write an image or a text, and make its folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content, encoding="utf-8")
    else:
        Image.fromarray(content).save(path, compress_level=1)
