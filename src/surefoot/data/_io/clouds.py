"""Reading point clouds. PLY and PCD have a module of their own; NumPy's files and bare scans are here."""

import io
import math
import re
import threading
import warnings
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot._files import user_path
from surefoot.data._io.ply_pcd import (
    CUT_SHORT,
    MAX_HEADER_BYTES,
    Properties,
    pcd_header,
    ply_header,
    read_pcd,
    read_ply,
    require_few_points,
)
from surefoot.data._io.text import LFS_POINTER, lfs_error, reading
from surefoot.data._report import first_few
from surefoot.errors import InputError

CLOUD_SUFFIXES = (".bin", ".npy", ".pcd", ".ply")
CLOUD_FOLDERS = (
    *("points", "clouds", "pointclouds", "point_clouds", "point_cloud", "pointcloud"),
    *("lidar", "scans", "velodyne", "pcd", "ply"),
)
MAX_CLOUD_BYTES = 4 * 2**30

_MOST_BYTES_UNCHECKED = 4 * MAX_HEADER_BYTES  # A larger file's header is checked before the rest is read.
_COLUMNS = ("x", "y", "z", "intensity")
_INTENSITIES = ("intensity", "reflectance", "reflectivity", "remission", "i")
_MAX_COLUMNS = 64
_FORM = "Save an array of shape (points, 3) or wider, whose columns start x y z intensity."
_LABEL_FORM = "Save an array with a whole number for each point."
_WIDTH = 4
_OTHER_WIDTHS = (3, 5, 6, 7, 9, 10, 11)
_MULTIPLES = (8, 12)
_VALUES_JUDGED = 8400
_LEAST_POINTS_JUDGED = 8
_LEAST_POINTS_COMPARED = 64
_CLEARLY_TIGHTER = 0.25
_WILD = 1e9
_TEXT = re.compile(rb"[\t-\r -~]+")
_SIGNATURES = {b"ply\n": ".ply", b"ply\r": ".ply", b"# .PCD": ".pcd", b"\x93NUMPY": ".npy"}
_CLASS_BITS = 0xFFFF  # The rest of a .label value is the instance.
# Python 3.11's parser fails now and then if two threads use it, and warning filters are shared by all.
_PARSING_HEADER = threading.Lock()


def read_properties(path: Path) -> Properties:
    """Every property of the points, by its lower-case name and in its own type. x, y and z are among them.

    Columns without names are x, y, z, intensity, column4 and so on.
    """
    require_cloud(path)
    check_head, read = {
        ".bin": (_check_raw_head, _read_raw),
        ".npy": (_npy_cloud_header, _read_npy),
        ".pcd": (pcd_header, read_pcd),
        ".ply": (ply_header, read_ply),
    }[path.suffix.lower()]
    found = read(_read_bytes(path, check_head), path)
    if isinstance(found, np.ndarray):
        names = [*_COLUMNS, *(f"column{index}" for index in range(len(_COLUMNS), found.shape[1]))]
        return dict(zip(names, found.T, strict=False))
    if missing := [axis for axis in "xyz" if axis not in found or found[axis].ndim != 1]:
        problem = f"its points have no {missing[0]!r}; they have {first_few(list(found)) or 'nothing'}"
        raise InputError(problem, source=path)
    return found


def read_points(path: str | PathLike[str]) -> np.ndarray:
    """Read a `.bin`, `.npy`, `.pcd` or `.ply` point cloud.

    Returns:
        `(P, 4)` float32: x, y, z and the intensity as stored, or 0 without one. Some may not be finite.

    Example:
        >>> np.save("scan.npy", [[1.0, 2.0, 3.0]])
        >>> read_points("scan.npy")
        array([[1., 2., 3., 0.]], dtype=float32)
    """
    properties = read_properties(user_path(path))
    points = np.zeros((len(properties["x"]), len(_COLUMNS)), np.float32)
    with np.errstate(all="ignore"):
        for column, values in enumerate([*(properties[axis] for axis in "xyz"), intensity_of(properties)]):
            points[:, column] = 0 if values is None else values
    return points


def intensity_of(properties: Properties) -> np.ndarray | None:
    names = (prefix + name for name in _INTENSITIES for prefix in ("", "scalar_"))  # CloudCompare's prefix
    columns = (properties[name] for name in names if name in properties)
    return next((values for values in columns if values.ndim == 1), None)


def read_point_labels(path: Path) -> np.ndarray:
    """`(P,)`, from a .npy file or one of SemanticKITTI's."""
    if path.suffix.lower() == ".npy":
        content = _read_bytes(path, _npy_labels_header)
        return _load_array(content, _npy_labels_header(content, path), path, _LABEL_FORM).reshape(-1)
    content = _read_bytes(path, lambda *_: require_few_points(path.stat().st_size // 4, path))
    if len(content) % 4:
        raise InputError(f"is cut short: {len(content):,} bytes are not whole uint32 labels", source=path)
    return np.frombuffer(content, "<u4") & _CLASS_BITS


def require_cloud(path: Path) -> None:
    if path.suffix.lower() not in CLOUD_SUFFIXES:
        raise InputError(f"is not a point cloud ({', '.join(CLOUD_SUFFIXES)})", source=path)


def _read_bytes(path: Path, check_head: Callable[[bytes, Path], object]) -> bytes:
    with reading(path):
        if (size := path.stat().st_size) > MAX_CLOUD_BYTES:
            problem = f"is larger than the limit of {MAX_CLOUD_BYTES >> 30} GiB for a point cloud"
            raise InputError(problem, source=path, hint="Cut it into parts.")
        if size > _MOST_BYTES_UNCHECKED:
            with path.open("rb") as file:
                check_head(file.read(MAX_HEADER_BYTES), path)
        content = path.read_bytes()
    if content.startswith(LFS_POINTER):
        raise lfs_error(path)
    return content


def _read_npy(content: bytes, path: Path) -> np.ndarray | Properties:
    """`(P, 3)` or wider, or the named fields. An organised cloud, `(H, W, columns)`, is flattened."""
    array = _load_array(content, _npy_cloud_header(content, path), path, _FORM)
    if array.dtype.names:
        fields = {name.lower(): array.reshape(-1)[name] for name in array.dtype.names}
        return {name: values.copy() for name, values in fields.items() if values.dtype.kind in "fiub"}
    return np.empty((0, 3), np.float32) if array.shape == (0,) else array.reshape(-1, array.shape[-1])


class _NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    by_columns: bool
    dtype: np.dtype
    size: int


def _npy_cloud_header(content: bytes, path: Path) -> _NpyHeader:
    shape, _, dtype, _ = header = _npy_header(content, path, _FORM)
    is_table = dtype.kind in "fiu" and len(shape) in (2, 3) and 3 <= shape[-1] <= _MAX_COLUMNS
    if not (is_table or dtype.names or shape == (0,)):
        problem = f"has the wrong width or type: it holds {dtype} of shape {shape}"
        raise InputError(problem, source=path, hint=_FORM)
    require_few_points(math.prod(shape[:-1] if is_table else shape), path)
    return header


def _npy_labels_header(content: bytes, path: Path) -> _NpyHeader:
    shape, _, dtype, _ = header = _npy_header(content, path, _LABEL_FORM)
    if dtype.kind not in "fiub" or shape[1:] not in ((), (1,)) or not shape:
        raise InputError(f"holds {dtype} of shape {shape}, not a label a point", source=path)
    require_few_points(shape[0], path)
    return header


def _npy_header(content: bytes, path: Path, hint: str) -> _NpyHeader:
    file, formats = io.BytesIO(content), np.lib.format
    try:
        major, _ = formats.read_magic(file)
        with _PARSING_HEADER, warnings.catch_warnings(action="ignore"):
            read_header = formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0
            shape, by_columns, dtype = read_header(file)
    except Exception:  # the header is Python source, and its parser raises many kinds
        raise InputError("is not a .npy file", source=path, hint=hint) from None
    if dtype.hasobject:
        raise InputError("holds pickled objects, which are never loaded", source=path, hint=hint)
    return _NpyHeader(shape, by_columns, dtype, file.tell())


def _load_array(content: bytes, header: _NpyHeader, path: Path, hint: str) -> np.ndarray:
    """Not `np.load`, which allocates whatever the header claims."""
    shape, by_columns, dtype, start = header
    if content.startswith(np.lib.format.MAGIC_PREFIX, start + math.prod(shape) * dtype.itemsize):
        raise InputError("holds several arrays, saved one after another", source=path, hint=hint)
    try:
        values = np.frombuffer(content, dtype, math.prod(shape), start)
        return values.reshape(shape, order="F" if by_columns else "C")
    except (ValueError, OverflowError):
        raise InputError(f"does not hold the {shape} of its header", source=path, hint=CUT_SHORT) from None


def _read_raw(content: bytes, path: Path) -> np.ndarray:
    """Float32 `x y z intensity` with no header, as KITTI's scans are. Raises if it seems otherwise."""
    _check_raw(content[: 4 * _VALUES_JUDGED], len(content), path)
    return np.frombuffer(content, "<f4").reshape(-1, _WIDTH)


def verify_raw(path: Path) -> None:
    """Raise where `read_points` would, from the start of the file alone."""
    with reading(path), path.open("rb") as file:
        _check_raw_head(file.read(4 * _VALUES_JUDGED), path)


def _check_raw_head(head: bytes, path: Path) -> None:
    _check_raw(head[: 4 * _VALUES_JUDGED], path.stat().st_size, path)


def _check_raw(head: bytes, size: int, path: Path) -> None:
    if suffix := next((suffix for start, suffix in _SIGNATURES.items() if head.startswith(start)), None):
        raise InputError(f"has the header of a {suffix} file", source=path, hint=f"Rename it to {suffix}.")
    if len(head) > 4 * _WIDTH and _TEXT.fullmatch(head):
        hint = "Convert it: np.save(name, np.loadtxt(path))."
        raise InputError("holds text, not float32 values", source=path, hint=hint)
    first = np.frombuffer(head, "<f4", len(head) // 4)
    expected = f"a point must be {_WIDTH} float32 values, x y z intensity"
    if size % 8 == 0 and _are_doubles(first):
        hint = "Convert it: np.fromfile(path, 'float64').astype('float32').tofile(path)."
        raise InputError(f"seems to hold float64 values, but {expected}", source=path, hint=hint)
    if size % 4 == 0 and (width := _likely_width(first, size // 4)) != _WIDTH:
        fix = f"np.save(name, np.fromfile(path, 'float32').reshape(-1, {width}))"
        hint = f"Save it as .npy, which has a shape: {fix}."
        problem = f"has the wrong width: it seems to hold {width} floats a point, but {expected}"
        raise InputError(problem, source=path, value=width, hint=hint)
    if size % (4 * _WIDTH):
        problem = f"has the wrong width or length: {size:,} bytes are not whole points; {expected}"
        raise InputError(problem, source=path, hint=f"If that is its width: {CUT_SHORT}")


def _are_doubles(values: np.ndarray) -> bool:
    """The low half of a float64 is noise, and the high half reads as a small float32."""
    low, high = np.abs(values[::2]), np.abs(values[1::2])
    return len(high) >= _LEAST_POINTS_JUDGED and (low > _WILD).mean() > 0.1 and bool((high < 32).all())


def _likely_width(values: np.ndarray, total: int) -> int:
    """At the true width each column holds one quantity; at any other they mix, and so spread wider."""
    suspects = [width for width in _MULTIPLES if total % width == 0 and _starts_with_a_place(values, width)]
    fourth = values[_WIDTH - 1 :: _WIDTH]
    if not suspects and total % _WIDTH == 0 and ((fourth >= 0) & (fourth <= 1)).all():
        return _WIDTH
    with np.errstate(invalid="ignore"):
        values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    best, least = next(iter(suspects), _WIDTH), _spread(values, _WIDTH)
    for width in sorted([*_OTHER_WIDTHS, *suspects]):
        if total % width == 0 and len(values) >= width * _LEAST_POINTS_JUDGED:
            spread = _spread(values, width)
            if spread < least - _CLEARLY_TIGHTER:
                best, least = width, spread
    return best


def _starts_with_a_place(values: np.ndarray, width: int) -> bool:
    """Whether a row of `width` is one point with more features, and not several points.

    Spread cannot tell, since a sensor may fire near and far lasers in turn. But those fire the same way,
    while colours, normals and padding point elsewhere, or are tiny or whole numbers.
    """
    groups = values[: len(values) // width * width].reshape(-1, width // _WIDTH, _WIDTH)[..., :2]
    groups = groups[np.isfinite(groups).all((1, 2)) & groups[:, 0].any(1)].astype(np.float64)
    if len(groups) < _LEAST_POINTS_COMPARED:
        return False
    reach = np.linalg.norm(groups, axis=2)
    heading = (groups / np.maximum(reach, 1e-30)[..., None]).mean(0)
    elsewhere = np.linalg.norm(heading[1:] - heading[0], axis=1) > 0.6
    tiny = (reach[:, 1:].max(0) < 1.5) & (np.median(reach[:, 0]) > 3)
    whole = (groups % 1 == 0).all((0, 2))
    return bool((elsewhere | tiny | (whole[1:] & ~whole[0])).all())


def _spread(values: np.ndarray, width: int) -> float:
    """The mean logarithm of the columns' deviations, so that no one column decides."""
    rows = values[: len(values) // width * width].reshape(-1, width)
    return float(np.log(rows.std(0) + 1e-3).mean()) if len(rows) else 0.0
