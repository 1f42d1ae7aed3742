"""Lines and tags on pictures of detections. Pictures are RGB uint8, (height, width, 3)."""

import colorsys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]
_Rectangle = tuple[float, float, float, float]

_HUE_STEP = 0.381966  # The golden angle keeps any run of classes apart.
_FRACTION_BITS = 4
_MOST_TAGS = 40
_LEAST_SIDE_FOR_TEXT = 200
_MOST_LEGEND_ROWS = 20
_LONGEST_NAME = 30
_INK = (16, 18, 22)


def class_colour(label: int) -> Colour:
    """Bright, so that thin lines show on land and water."""
    shade = colorsys.hsv_to_rgb((0.13 + label * _HUE_STEP) % 1, (0.85, 0.8, 0.55)[label % 3], 1)
    red, green, blue = (round(255 * channel) for channel in shade)
    return red, green, blue


def draw_lines(
    canvas: np.ndarray, shapes: Sequence[np.ndarray], colours: Sequence[Colour], width: int
) -> None:
    """Draw in place, the first shape on top. Each is `(lines, points, 2)`, and gets a dark rim."""
    # OpenCV puts a pixel's centre at whole coordinates, and boxes put its corner there. It draws in 32 bits.
    fixed = [
        ((each.clip(-(2**20), 2**20) - 0.5) * 2**_FRACTION_BITS).round().astype(np.int32) for each in shapes
    ]
    for lines in fixed:
        cv2.polylines(canvas, list(lines), False, _INK, width + 1, cv2.LINE_AA, _FRACTION_BITS)
    for lines, colour in zip(fixed[::-1], colours[::-1], strict=True):
        cv2.polylines(canvas, list(lines), False, colour, width, cv2.LINE_AA, _FRACTION_BITS)


def with_tags(
    canvas: np.ndarray,
    polygons: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    scores: np.ndarray | None,
) -> np.ndarray:
    """Write each class and score by its `(K, 2)` outline, or a legend where tags would hide the scene."""
    size = canvas.shape[:2]
    if not len(labels) or min(size) < _LEAST_SIDE_FOR_TEXT:
        return canvas

    picture = Image.fromarray(canvas)
    pen = _Pen(picture, text_size=int(np.clip(max(size) / 130, 11, 32)), keep_clear=polygons.mean(1))
    names = [name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}..." for name in classes]
    tagged = 0
    for row in range(len(labels)) if len(labels) <= _MOST_TAGS else ():
        text = names[labels[row]] + ("" if scores is None else f" {scores[row]:.2f}")
        tagged += pen.tag(polygons[row], text, class_colour(labels[row]))
    if tagged < len(labels):
        present, counts = np.unique(labels, return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[:_MOST_LEGEND_ROWS]
        pen.legend([(f"{names[present[i]]}: {counts[i]:,}", class_colour(present[i])) for i in commonest])
    return np.asarray(picture)


class _Pen:
    def __init__(self, picture: Image.Image, text_size: int, keep_clear: np.ndarray) -> None:
        self._draw, self._size = ImageDraw.Draw(picture, "RGBA"), picture.size
        self._font, self._line, self._pad = font(text_size), round(1.3 * text_size), text_size // 4 + 1
        self._taken: list[_Rectangle] = [(x, y, x, y) for x, y in keep_clear.tolist()]

    def tag(self, polygon: np.ndarray, text: str, colour: Colour) -> bool:
        """Write above the box or else below it, unless that would hide a tag or the middle of an object."""
        width = self._font.getlength(text) + 2 * self._pad
        left = max(0, min(polygon[:, 0].mean() - width / 2, self._size[0] - width))
        for wanted in (polygon[:, 1].min() - self._line, polygon[:, 1].max()):
            top = max(0, min(wanted, self._size[1] - self._line))
            place = (left, top, left + width, top + self._line)
            if not any(_overlap(place, other) for other in self._taken):
                self._taken.append(place)
                self._draw.rounded_rectangle(place, self._pad, fill=(*colour, 225))
                self._write(left + self._pad, top, text, _INK)
                return True
        return False

    def legend(self, rows: Sequence[tuple[str, Colour]]) -> None:
        width = max(self._font.getlength(text) for text, _ in rows) + 4 * self._pad
        self._draw.rectangle((0, 0, width, len(rows) * self._line + 2 * self._pad), fill=(*_INK, 215))
        for row, (text, colour) in enumerate(rows):
            self._write(2 * self._pad, self._pad + row * self._line, text, colour)

    def _write(self, left: float, top: float, text: str, colour: Colour) -> None:
        self._draw.text((left, top + self._line / 2), text, colour, self._font, anchor="lm")


def _overlap(a: _Rectangle, b: _Rectangle) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


@cache
def font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's, since Pillow's own has few letters beyond English."""
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)
