"""KITTI's calibration files."""

import re
from pathlib import Path

import numpy as np

from surefoot.data._io.text import Line, numbers, read_lines, split_fields
from surefoot.data.lidar.camera import Camera
from surefoot.errors import InputError

USUAL_IMAGE_SIZE = (375, 1242)

_SHAPES = {"P2": (3, 4), "R0_rect": (3, 3), "Tr_velo_to_cam": (3, 4)}
# The tracking set spells two of them otherwise.
_KEYS = {key.lower(): key for key in _SHAPES} | {"r_rect": "R0_rect", "tr_velo_cam": "Tr_velo_to_cam"}
_ROW = re.compile(r"""["']?(\w+)[\s"']*[:=]?(.*)""")
_FORM = "It needs the lines P2: (12 numbers), R0_rect: (9) and Tr_velo_to_cam: (12), each a matrix by rows."
_ROTATION_TOLERANCE = 0.02
_LEAST_UPRIGHT = 0.7  # the cosine between the camera's up and the LiDAR's
_CENTRE_TOLERANCE = 0.1


def read_calibration(path: Path) -> Camera:
    """The camera, with a guess at its image's size, which the file does not give."""
    lines: dict[str, Line] = {}
    matrices: dict[str, np.ndarray] = {}
    for line in read_lines(path):
        if (row := _ROW.match(line.text)) and (key := _KEYS.get(row[1].lower())):
            matrix = _matrix(key, row[2], line)
            if not np.array_equal(matrices.setdefault(key, matrix), matrix):
                raise line.error(f"{key} has other values on line {lines[key].number}", "Keep one of them.")
            lines[key] = line
    if missing := [key for key in _SHAPES if key not in matrices]:
        raise InputError(f"the calibration has no {' or '.join(missing)}", source=path, hint=_FORM)
    projection = matrices["P2"]
    if not (projection[[0, 1, 2], [0, 1, 2]] > 0).all() or np.linalg.matrix_rank(projection[:, :3]) < 3:
        raise lines["P2"].error("P2 is not a projection: its diagonal must be positive", _FORM)
    for key in ("R0_rect", "Tr_velo_to_cam"):
        if not _is_rotation(matrices[key][:, :3]):
            raise lines[key].error(f"{key} does not hold a rotation", _FORM)
    from_lidar = np.vstack([matrices["R0_rect"] @ matrices["Tr_velo_to_cam"], [0, 0, 0, 1]])
    if -from_lidar[1, 2] < _LEAST_UPRIGHT:
        problem = "Tr_velo_to_cam does not turn the LiDAR's z (up) to the camera's -y"
        hint = "Is it the inverse, from the camera to the LiDAR? Without a camera, use a plain folder."
        raise lines["Tr_velo_to_cam"].error(problem, hint)
    return Camera(projection, from_lidar, _likely_size(projection))


def _matrix(key: str, text: str, line: Line) -> np.ndarray:
    rows, columns = _SHAPES[key]
    fields = split_fields(text, rows * columns)
    if len(fields) != rows * columns:
        raise line.error(f"{key} has {len(fields)} numbers, but needs {rows * columns}", _FORM)
    return np.reshape(numbers(fields, line, _FORM), (rows, columns))


def _is_rotation(matrix: np.ndarray) -> bool:
    return bool(
        np.abs(matrix @ matrix.T - np.eye(3)).max() < _ROTATION_TOLERANCE and np.linalg.det(matrix) > 0
    )


def _likely_size(projection: np.ndarray) -> tuple[int, int]:
    """KITTI's size, unless the principal point is far from the middle of that."""
    with np.errstate(over="ignore"):
        doubled = np.clip(2 * projection[[1, 0], 2] / projection[2, 2], 1, 2**16)
    if np.allclose(doubled, USUAL_IMAGE_SIZE, rtol=_CENTRE_TOLERANCE):
        return USUAL_IMAGE_SIZE
    return round(doubled[0]), round(doubled[1])
