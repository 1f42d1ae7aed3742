"""Pictures of rotated boxes. Images are RGB uint8, (height, width, 3)."""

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


def draw_boxes(
    image: np.ndarray,
    polygons: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    scores: np.ndarray | None = None,
    *,
    long_side: int | None = None,
) -> np.ndarray:
    """A copy of the image, scaled to `long_side`, with `(N, 4, 2)` outlines, the first on top.

    Each has a tag with its class and score. Where tags would hide the scene, a legend stands in for them.
    """
    height, width = image.shape[:2]
    zoom = long_side / max(height, width) if long_side else 1
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    canvas = cv2.resize(image, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)
    # A label may lie far outside its image, and OpenCV draws in 32 bits.
    polygons = (polygons * (size[0] / width, size[1] / height)).clip(-(2**20), 2**20)
    if not len(labels):
        return canvas
    _draw_outlines(canvas, polygons, labels)
    if min(size) < _LEAST_SIDE_FOR_TEXT:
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


def _draw_outlines(canvas: np.ndarray, polygons: np.ndarray, labels: np.ndarray) -> None:
    # OpenCV puts a pixel's centre at whole coordinates, and boxes put its corner there.
    outlines = np.round((polygons - 0.5) * 2**_FRACTION_BITS).astype(np.int32)
    narrowest = np.linalg.norm(np.diff(polygons[:, :3], axis=1), axis=2).min(axis=1)
    width = int(np.clip(np.median(narrowest) / 12, 1, max(2, max(canvas.shape) / 1000)))
    for outline in outlines:
        cv2.polylines(canvas, [outline], True, _INK, width + 1, cv2.LINE_AA, _FRACTION_BITS)
    for outline, label in zip(outlines[::-1], labels[::-1], strict=True):
        cv2.polylines(canvas, [outline], True, class_colour(label), width, cv2.LINE_AA, _FRACTION_BITS)


class _Pen:
    def __init__(self, picture: Image.Image, text_size: int, keep_clear: np.ndarray) -> None:
        self._draw, self._size = ImageDraw.Draw(picture, "RGBA"), picture.size
        self._font, self._line, self._pad = _font(text_size), round(1.3 * text_size), text_size // 4 + 1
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
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's, since Pillow's own has few letters beyond English."""
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)
