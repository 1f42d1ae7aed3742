"""What VoteNet's scripts ask of TensorFlow 1 and trimesh 2."""

import sys
from pathlib import Path

__all__ = ["Logger"]


class Logger:
    """Writes the scalars to a table, in place of TensorBoard's events."""

    def __init__(self, folder: str) -> None:
        self._table = Path(folder, "scalars.csv")
        self._table.parent.mkdir(parents=True, exist_ok=True)

    def scalar_summary(self, tag: str, value: float, step: int) -> None:
        with self._table.open("a", encoding="utf-8") as table:
            table.write(f"{step},{tag},{float(value)}\n")


def restore_trimesh_io() -> None:
    if trimesh := sys.modules.get("trimesh"):
        vars(trimesh).setdefault("io", sys.modules.get("trimesh.exchange"))
