"""Scans with no header: float32 `x y z intensity`, as KITTI's are."""

import re
from pathlib import Path

import numpy as np

from surefoot.data._io.clouds.records import CUT_SHORT
from surefoot.errors import InputError

WIDTH = 4

_OTHER_WIDTHS = (3, 5, 6, 7, 9, 10, 11)
_MULTIPLES = (8, 12)
_VALUES_JUDGED = 8400
_LEAST_POINTS_JUDGED = 8
_LEAST_POINTS_COMPARED = 64
_CLEARLY_TIGHTER = 0.25
_WILD = 1e9
_TEXT = re.compile(rb"[\t-\r -~]+")
_SIGNATURES = {b"ply\n": ".ply", b"ply\r": ".ply", b"# .PCD": ".pcd", b"\x93NUMPY": ".npy"}


def read_raw(content: bytes, path: Path) -> np.ndarray:
    """`(P, 4)`. Raises if the size or the values show that a point is something else."""
    _check(content[: 4 * _VALUES_JUDGED], len(content), path)
    return np.frombuffer(content, "<f4").reshape(-1, WIDTH)


def verify_raw(path: Path) -> None:
    """Raise where `read_raw` would, from the start of the file alone."""
    try:
        with path.open("rb") as file:
            _check(file.read(4 * _VALUES_JUDGED), path.stat().st_size, path)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", source=path) from None


def _check(head: bytes, size: int, path: Path) -> None:
    if suffix := next((suffix for start, suffix in _SIGNATURES.items() if head.startswith(start)), None):
        raise InputError(f"has the header of a {suffix} file", source=path, hint=f"Rename it to {suffix}.")
    if len(head) > 4 * WIDTH and _TEXT.fullmatch(head):
        hint = "Convert it: np.save(name, np.loadtxt(path))."
        raise InputError("holds text, not float32 values", source=path, hint=hint)
    first = np.frombuffer(head, "<f4", len(head) // 4)
    expected = f"a point must be {WIDTH} float32 values, x y z intensity"
    if size % 8 == 0 and _are_doubles(first):
        hint = "Convert it: np.fromfile(path, 'float64').astype('float32').tofile(path)."
        raise InputError(f"seems to hold float64 values, but {expected}", source=path, hint=hint)
    if size % 4 == 0 and (width := _likely_width(first, size // 4)) != WIDTH:
        fix = f"np.save(name, np.fromfile(path, 'float32').reshape(-1, {width}))"
        problem = f"has the wrong width: it seems to hold {width} floats a point, but {expected}"
        raise InputError(
            problem, source=path, value=width, hint=f"Save it as .npy, which has a shape: {fix}."
        )
    if size % (4 * WIDTH):
        problem = f"has the wrong width or length: {size:,} bytes are not whole points; {expected}"
        raise InputError(problem, source=path, hint=f"If that is its width: {CUT_SHORT}")


def _are_doubles(values: np.ndarray) -> bool:
    """The low half of a float64 is noise, and the high half reads as a small float32."""
    low, high = np.abs(values[::2]), np.abs(values[1::2])
    return len(high) >= _LEAST_POINTS_JUDGED and (low > _WILD).mean() > 0.1 and bool((high < 32).all())


def _likely_width(values: np.ndarray, total: int) -> int:
    """At the true width each column holds one quantity; at any other they mix, and so spread wider."""
    suspects = [width for width in _MULTIPLES if total % width == 0 and _starts_with_a_place(values, width)]
    fourth = values[WIDTH - 1 :: WIDTH]
    if not suspects and total % WIDTH == 0 and ((fourth >= 0) & (fourth <= 1)).all():
        return WIDTH
    with np.errstate(invalid="ignore"):
        values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    best, least = next(iter(suspects), WIDTH), _spread(values, WIDTH)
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
    groups = values[: len(values) // width * width].reshape(-1, width // WIDTH, WIDTH)[..., :2]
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
