"""Finding and reading point clouds."""

from pathlib import Path

import numpy as np

from surefoot.data._io.clouds.npy import read_npy
from surefoot.data._io.clouds.pcd import read_pcd
from surefoot.data._io.clouds.ply import read_ply
from surefoot.data._io.clouds.raw import read_raw
from surefoot.data._io.clouds.records import Properties
from surefoot.data._io.text import LFS_POINTER, lfs_error
from surefoot.data._report import first_few
from surefoot.errors import InputError

_READERS = {".bin": read_raw, ".npy": read_npy, ".pcd": read_pcd, ".ply": read_ply}
CLOUD_SUFFIXES = tuple(_READERS)
MAX_CLOUD_BYTES = 4 * 2**30

_COLUMNS = ("x", "y", "z", "intensity")
_INTENSITIES = ("intensity", "reflectance", "reflectivity", "remission", "i")


def read_properties(path: Path) -> Properties:
    """Every property of the points, by its lower-case name and in its own type. x, y and z are among them.

    Columns without names are x, y, z, intensity, column4 and so on.
    """
    found = _read(path)
    if isinstance(found, np.ndarray):
        names = [*_COLUMNS, *(f"column{index}" for index in range(len(_COLUMNS), found.shape[1]))]
        return dict(zip(names, found.T, strict=False))
    if missing := [axis for axis in "xyz" if axis not in found or found[axis].ndim != 1]:
        problem = f"its points have no {missing[0]!r}; they have {first_few(list(found)) or 'nothing'}"
        raise InputError(problem, source=path)
    return found


def read_points(path: Path) -> np.ndarray:
    """`(P, 4)` float32: x, y, z and the intensity as stored, or 0 without one. Some may not be finite."""
    properties = read_properties(path)
    points = np.zeros((len(properties["x"]), len(_COLUMNS)), np.float32)
    with np.errstate(all="ignore"):
        for column, values in enumerate([*(properties[axis] for axis in "xyz"), intensity_of(properties)]):
            points[:, column] = 0 if values is None else values
    return points


def intensity_of(properties: Properties) -> np.ndarray | None:
    names = (prefix + name for name in _INTENSITIES for prefix in ("", "scalar_"))  # CloudCompare's prefix
    return next(
        (properties[name] for name in names if name in properties and properties[name].ndim == 1), None
    )


def _read(path: Path) -> np.ndarray | Properties:
    if (reader := _READERS.get(path.suffix.lower())) is None:
        raise InputError(f"is not a point cloud ({', '.join(CLOUD_SUFFIXES)})", source=path)
    return reader(read_bytes(path), path)


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_CLOUD_BYTES:
            problem = f"is larger than the limit of {MAX_CLOUD_BYTES >> 30} GiB for a point cloud"
            raise InputError(problem, source=path, hint="Cut it into parts.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", source=path) from None
    if content.startswith(LFS_POINTER):
        raise lfs_error(path)
    return content
