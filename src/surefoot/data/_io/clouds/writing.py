"""Writing points as binary PLY."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from surefoot._files import atomic_path

_NAMES = {"u1": "uchar", "i2": "short", "i4": "int", "f4": "float", "f8": "double"}


def write_ply(path: Path, properties: Mapping[str, np.ndarray]) -> None:
    """Each property is one-dimensional, and keeps its type."""
    kinds = {name: values.dtype.str[1:] for name, values in properties.items()}
    records = np.empty(len(properties["x"]), [(name, f"<{kind}") for name, kind in kinds.items()])
    for name, values in properties.items():
        records[name] = values
    lines = ["ply", "format binary_little_endian 1.0", f"element vertex {len(records)}"]
    lines += [*(f"property {_NAMES[kind]} {name}" for name, kind in kinds.items()), "end_header\n"]
    with atomic_path(path, durable=False) as scratch, scratch.open("wb") as file:
        file.write("\n".join(lines).encode())
        file.write(records.data)
