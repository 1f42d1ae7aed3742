"""SharedArray, which has no wheel: named NumPy arrays in shared memory. Ours are `.npy` files there."""

from pathlib import Path
from typing import Any

import numpy as np

__all__ = ["attach", "create", "delete"]


def _path(name: str) -> Path:
    if name.startswith("file://"):
        return Path(name.removeprefix("file://"))
    return Path("/dev/shm", name.removeprefix("shm://").lstrip("/"))


def create(name: str, shape: Any, dtype: Any = float) -> np.ndarray:
    _path(name).touch(exist_ok=False)
    sides = tuple(np.atleast_1d(shape).astype(int).tolist())
    return np.asarray(np.lib.format.open_memmap(_path(name), "w+", dtype, sides))


def attach(name: str, ro: bool = False) -> np.ndarray:
    return np.asarray(np.lib.format.open_memmap(_path(name), "r" if ro else "r+"))


def delete(name: str) -> None:
    _path(name).unlink()
