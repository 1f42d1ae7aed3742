"""A plain folder's label files: one box a line, in the frame of the cloud."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot.data._io.text import Line, is_number, numbers
from surefoot.data.lidar.kitti_objects import LABEL_FIELDS
from surefoot.data.lidar.rows import is_word, object_rows

_NUMBERS = 7
_FORM = "A line is 'x y z dx dy dz yaw class': the centre and the sides in metres, and the yaw in radians."
_GREATEST_YAW = 4 * np.pi


class Labelled(NamedTuple):
    """`boxes` is `(N, 7)` float32, and `lines` has the number of each one's line."""

    boxes: np.ndarray
    names: tuple[str, ...]
    lines: tuple[int, ...]


def read_boxes(path: Path) -> Labelled:
    """A class is a name, first or last, or a whole number, last."""
    rows = [(*_parse(line, fields), line.number) for line, fields in object_rows(path, _NUMBERS + 1)]
    boxes, names, lines = zip(*rows, strict=True) if rows else ((), (), ())
    return Labelled(np.array(boxes, np.float32).reshape(-1, _NUMBERS), names, lines)


def _parse(line: Line, fields: list[str]) -> tuple[list[float], str]:
    if len(fields) >= LABEL_FIELDS and not is_number(fields[0]):
        hint = "KITTI's labels need its layout, with label_2/, calib/ and velodyne/."
        raise line.error(f"has {len(fields)} fields, like a KITTI label", hint)
    name_first = is_word(fields[0]) and not is_word(fields[-1])
    values, words = (
        (fields[-_NUMBERS:], fields[:-_NUMBERS]) if name_first else (fields[:_NUMBERS], fields[_NUMBERS:])
    )
    if not words or (len(words) > 1 and any(map(is_number, words))):
        raise line.error(f"has {len(fields)} fields, but needs {_NUMBERS + 1}", _FORM)
    box, name = numbers(values, line, _FORM), " ".join(words)
    if abs(box[-1]) > _GREATEST_YAW:
        raise line.error(f"the yaw is {box[-1]:g}, as if in degrees", _FORM)
    if is_number(name):
        (number,) = numbers(words, line, _FORM)
        if number < 0 or not number.is_integer():
            raise line.error(f"the class is {name[:40]!r}, not a name or a whole number", _FORM)
        name = str(int(number))
    return box, name
