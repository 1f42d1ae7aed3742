"""The faults that a labelled quadrilateral can have."""

import numpy as np

_LEAST_THICKNESS = 0.01  # pixels
_ORDERS = np.array([[0, 1, 2, 3], [0, 1, 3, 2], [0, 2, 1, 3]])


def areas(polygons: np.ndarray) -> np.ndarray:
    """Of `(..., 4, 2)` quadrilaterals whose edges do not cross."""
    first, second, third, fourth = np.moveaxis(polygons, -2, 0)
    return np.abs(_cross(third - first, fourth - second)) / 2


def longest_edges(polygons: np.ndarray) -> np.ndarray:
    return np.linalg.norm(_edges(polygons), axis=-1).max(-1)


def have_no_area(polygons: np.ndarray) -> np.ndarray:
    return areas(polygons) <= _LEAST_THICKNESS * longest_edges(polygons)


def untangle(polygons: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Put in order the corners of each polygon that is shaped like a bow tie. Also says which those were."""
    edges = _edges(polygons)
    turns = np.sign(_cross(edges, np.roll(edges, -1, axis=1)))
    crossed = (turns > 0).sum(1) * (turns < 0).sum(1) == 4
    if crossed.any():
        candidates = polygons[crossed][:, _ORDERS]
        polygons = polygons.copy()
        polygons[crossed] = candidates[np.arange(len(candidates)), areas(candidates).argmax(1)]
    return polygons, crossed


def _edges(polygons: np.ndarray) -> np.ndarray:
    return np.roll(polygons, -1, axis=-2) - polygons


def _cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
