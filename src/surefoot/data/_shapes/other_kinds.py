"""Telling when YOLO lines hold something other than corners, in a polygon's number of fields."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from surefoot.data._report import Finding
from surefoot.data._shapes import Shape

_MOST = 0.9  # of the lines
_LINES_JUDGED = 5000
_MARGIN = 0.02  # of the image's side
_HINT = "They are read as 'class x1 y1 x2 y2 ...'. If that is wrong, export oriented boxes or polygons."


def wrong_count(values: Sequence[float]) -> str:
    """What a line with these after its class may be, which is neither a box nor a polygon."""
    if len(values) == 5:
        last = "an angle or a confidence" if 0 <= values[4] <= 1 else "an angle"
        return (
            f", like 'class cx cy w h' and {last}; a label has no confidence, and a rotated box has corners"
        )
    if len(values) > 4 and _has_visibilities(np.array([values])).all():
        return ", like YOLO pose: an axis-aligned box, then keypoints with their visibility"
    if len(values) > 6 and max(map(abs, values[:-1])) <= 2:
        return ", like corners with a confidence or a track's number after them, as predictions have"
    if len(values) > 4 and _starts_with_a_box(np.array([values])).all():
        return ", like an axis-aligned box with other numbers after it"
    return ", but needs a class and an x and a y for each corner"


def other_kind(shapes: Sequence[Shape], root: Path) -> Iterator[Finding]:
    """A warning, if nearly all lines have one length and fit another meaning."""
    rows = [
        one.parts[0].ravel() for one in shapes[:: len(shapes) // _LINES_JUDGED + 1] if one.kind == "polygon"
    ]
    if len(lengths := set(map(len, rows))) != 1:
        return
    values, (length,) = np.array(rows), lengths
    for meaning, fits in _MEANINGS.items():
        if fits(values).mean() >= _MOST:
            yield Finding("warning", root, f"its lines of {length + 1} fields look like {meaning}", _HINT)
            return


def _starts_with_a_box(values: np.ndarray) -> np.ndarray:
    centres, sides = values[:, :2], values[:, 2:4]
    return ((sides > 0) & (np.abs(centres - 0.5) + sides / 2 <= 0.5 + _MARGIN)).all(1)


def _has_visibilities(values: np.ndarray) -> np.ndarray:
    flags = values[:, 6::3]
    is_shaped = values.shape[1] % 3 == 1 and flags.any()
    return np.isin(flags, (0, 1, 2)).all(1) & is_shaped & _starts_with_a_box(values)


def _is_parallelogram(values: np.ndarray, slack: float = 0.1) -> np.ndarray:
    """Of the first four vertices. A rectangle becomes one when the image's sides become 1."""
    if values.shape[1] not in (8, 10):
        return np.zeros(len(values), bool)
    a, b, c, d = values[:, :8].reshape(-1, 4, 2).swapaxes(0, 1)
    return np.linalg.norm(a + c - b - d, axis=1) <= slack * np.linalg.norm(a - c, axis=1)


def _solidity(row: np.ndarray) -> float:
    """The fraction of its convex hull that a polygon fills. Where edges cross, areas cancel."""
    points = row.reshape(-1, 2).astype(np.float32)
    return cv2.contourArea(points) / max(cv2.contourArea(cv2.convexHull(points)), 1e-12)


def _is_pose(values: np.ndarray) -> np.ndarray:
    """Keypoints lie in or near their box, or at zero if they are not labelled."""
    points = values[:, 4:].reshape(len(values), -1, 2)
    inside = (np.abs(points - values[:, None, :2]) <= 0.6 * values[:, None, 2:4] + _MARGIN).all(2)
    unlabelled = (points <= 0).all(2)
    fits = ((inside | unlabelled).mean(1) > 0.6) & _starts_with_a_box(values)
    # An outline's second vertex is near its others, and its edges do not cross.
    others = np.concatenate([values[:, None, :2], points], axis=1)
    is_odd = _is_far(values[:, 2:4], others) | (np.array(list(map(_solidity, values))) < 0.7)
    is_odd |= unlabelled.sum(1) > 1
    if values.shape[1] == 8:  # Perspective skews a rectangle only so far.
        is_odd |= ~_is_parallelogram(values, 0.5)
    return fits & (_is_parallelogram(values).mean() < 0.5) & (is_odd.mean() >= 0.5)


def _is_far(point: np.ndarray, others: np.ndarray) -> np.ndarray:
    return (np.abs(point - others.mean(1)) > np.ptp(others, axis=1)).any(1)


def _has_two_extras(values: np.ndarray) -> np.ndarray:
    """Real triangles that span half of the image do not all begin with what could be a box."""
    spans = np.ptp(values.reshape(len(values), -1, 2), axis=1).max(1)
    are_varied = len(np.unique(values, axis=0)) >= 3
    return _starts_with_a_box(values) & (values.shape[1] == 6 and are_varied and np.median(spans) > 0.5)


def _has_a_tail(values: np.ndarray) -> np.ndarray:
    """Four corners, and two numbers that are not a point of their outline."""
    if values.shape[1] != 10:
        return np.zeros(len(values), bool)
    is_far = _is_far(values[:, 8:], values[:, :8].reshape(-1, 4, 2))
    return _is_parallelogram(values) & (is_far.mean() >= 0.5)


def _has_xs_first(values: np.ndarray) -> np.ndarray:
    if values.shape[1] != 8:
        return np.zeros(len(values), bool)
    return _is_parallelogram(values[:, [0, 4, 1, 5, 2, 6, 3, 7]]) & (_is_parallelogram(values).mean() < 0.5)


_MEANINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "YOLO pose: an axis-aligned box, then keypoints with their visibility": _has_visibilities,
    "'x1 x2 x3 x4 y1 y2 y3 y4'": _has_xs_first,
    "YOLO pose: an axis-aligned box, then keypoints": _is_pose,
    "'cx cy w h' and two more, such as an angle, a confidence or a track's number": _has_two_extras,
    "four corners and two more, such as a confidence and a track's number": _has_a_tail,
}
