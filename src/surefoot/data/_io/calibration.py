"""Poses and intrinsics in text files."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot.data._io.text import Line, is_comment, numbers, read_lines, split_fields
from surefoot.errors import InputError

_ROW = re.compile(r"""["']?(\w+)[\s"']*[:=]?(.*)""")
_ROTATION_TOLERANCE = 0.02
_POSE = "A pose is a 3 x 4 or 4 x 4 matrix by rows: a rotation, with the position in its last column."


class Lens(NamedTuple):
    """
    Attributes:
        values: fx, fy, cx, cy for a "pinhole"; those and xi, k1, k2 for a "fisheye"; none for
            "equirectangular".
        size: The (height, width) that they are for. None leaves it to the image.
    """

    model: str
    values: tuple[float, ...]
    size: tuple[int, int] | None = None


class KeyedFile:
    """Lines of `key: numbers`. Only those that are asked for need be well formed."""

    def __init__(self, path: Path, hint: str, aliases: Mapping[str, str] | None = None) -> None:
        """`aliases` gives, in lower case, the key that another spelling stands for."""
        self._path, self._hint = path, hint
        self._rows: dict[str, list[tuple[Line, str]]] = {}
        for line in read_lines(path):
            if row := _ROW.match(line.text):
                key = (aliases or {}).get(row[1].lower(), row[1].lower())
                self._rows.setdefault(key, []).append((line, row[2].partition(" #")[0]))

    def __contains__(self, key: str) -> bool:
        return key.lower() in self._rows

    def values(self, key: str, count: int) -> list[float]:
        if key not in self:
            raise InputError(f"has no line for {key}", source=self._path, hint=self._hint)
        found = []
        for line, text in self._rows[key.lower()]:
            fields = split_fields(text, count)
            if len(fields) != count:
                raise line.error(f"{key} has {len(fields)} numbers, but needs {count}", self._hint)
            found.append(numbers(fields, line, self._hint))
            if found[-1] != found[0]:
                problem = f"{key} has other values on line {self.line(key).number}"
                raise line.error(problem, "Keep one of them.")
        return found[0]

    def line(self, key: str) -> Line:
        return self._rows[key.lower()][0][0]

    def pose(self, key: str) -> np.ndarray:
        return as_pose(self.values(key, 12), self.line(key))

    def rotation(self, key: str) -> np.ndarray:
        """As a 4 x 4 pose."""
        return as_pose(np.pad(np.reshape(self.values(key, 9), (3, 3)), ((0, 0), (0, 1))), self.line(key))

    def projection(self, key: str) -> tuple[Lens, np.ndarray]:
        """The lens of a rectified 3 x 4 projection, and where it is in the frame that it projects from."""
        matrix = np.reshape(self.values(key, 12), (3, 4))
        (fx, _, cx), (_, fy, cy) = matrix[:2, :3].tolist()
        if min(fx, fy) < 1e-3 or not np.allclose(matrix[:, :3], [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]):
            raise self.line(key).error(f"{key} does not start as fx 0 cx, 0 fy cy, 0 0 1 does", self._hint)
        pose = np.eye(4)
        pose[:3, 3] = -np.linalg.solve(matrix[:, :3], matrix[:, 3])
        return Lens("pinhole", (fx, fy, cx, cy)), pose


def as_pose(values: Sequence[float] | np.ndarray, line: Line) -> np.ndarray:
    """4 x 4, from 12 or 16 numbers."""
    given, pose = np.reshape(values, (-1, 4)), np.eye(4)
    pose[:3] = given[:3]
    if len(given) == 4 and np.abs(given[3] - pose[3]).max() > 1e-6:
        raise line.error("the pose does not end in 0 0 0 1; is it written by columns?", _POSE)
    if not is_rotation(pose[:3, :3]):
        raise line.error("the pose does not hold a rotation", _POSE)
    return pose


def is_rotation(matrix: np.ndarray) -> bool:
    error = np.abs(matrix @ matrix.T - np.eye(3)).max()
    return bool(error <= _ROTATION_TOLERANCE and np.linalg.det(matrix) > 0)


def read_poses(path: Path, *, numbered: bool) -> dict[int, np.ndarray]:
    """By frame: the number that starts each line, or else the line's place, from 0."""
    hint = f"Each line is {'a frame number and ' * numbered}a pose. {_POSE}"
    poses: dict[int, np.ndarray] = {}
    for line in data_lines(path):
        fields = split_fields(line.text, 12 + numbered)
        if len(fields) - numbered not in (12, 16):
            raise line.error(f"has {len(fields)} numbers, not {12 + numbered} or {16 + numbered}", hint)
        values = numbers(fields, line, hint)
        frame = values.pop(0) if numbered else len(poses)
        if frame < 0 or frame % 1:
            raise line.error(f"{fields[0]!r} is not a frame number", hint)
        pose = as_pose(values, line)
        if not np.array_equal(poses.setdefault(int(frame), pose), pose):
            raise line.error(f"frame {int(frame)} has another pose on an earlier line", "Keep one of them.")
    if not poses:
        raise InputError("holds no pose", source=path, hint=hint)
    return poses


def data_lines(path: Path) -> list[Line]:
    """Without comments, and the empty rows of a spreadsheet."""
    lines = ((line, line.text.strip(" \t,;|\"'")) for line in read_lines(path))
    return [line for line, bare in lines if bare and not is_comment(bare)]
