"""Drawing masks and boxes on images, and saving pictures. All are RGB uint8, (height, width, 3)."""

import colorsys
import io
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from surefoot._files import atomic_path
from surefoot.data._rotated.heading import fronts_of
from surefoot.errors import InputError

_GUTTER = 4
_LONGEST_JPEG = 65_500
_PICTURE_FORMATS: dict[str, dict[str, Any]] = {
    ".png": {"format": "PNG", "compress_level": 1},  # photographs barely shrink at the slower levels
    ".jpg": {"format": "JPEG", "quality": 92},
    ".jpeg": {"format": "JPEG", "quality": 92},
}


def side_by_side(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Panels of one height, with a thin white gutter between them."""
    gutter = np.full((len(first), _GUTTER, 3), 255, dtype=np.uint8)
    return np.concatenate([first, *(part for panel in others for part in (gutter, panel))], axis=1)


def write_picture(path: Path, rgb: np.ndarray) -> None:
    """Write a PNG or a JPEG, as the extension says. A picture too long for JPEG is shrunk."""
    if path.suffix.lower() not in _PICTURE_FORMATS:
        allowed = ", ".join(_PICTURE_FORMATS)
        raise InputError(
            f"cannot write a picture as {path.suffix!r}",
            source=path,
            value=path.suffix,
            allowed=allowed,
            hint=f"End the name with one of {allowed}.",
        )
    picture, options = Image.fromarray(rgb), _PICTURE_FORMATS[path.suffix.lower()]
    if options["format"] == "JPEG" and max(picture.size) > _LONGEST_JPEG:
        picture = picture.reduce(-(-max(picture.size) // _LONGEST_JPEG))
    content = io.BytesIO()  # Given a file on a disk that fills, Pillow leaves half a JPEG and says nothing.
    picture.save(content, **options)
    with atomic_path(path, durable=False) as scratch:
        scratch.write_bytes(content.getbuffer())


Colour = tuple[int, int, int]
_Rectangle = tuple[float, float, float, float]

_HUE_STEP = 0.381966  # The golden angle keeps any run of classes apart.
_FRACTION_BITS = 4
_LEAST_ARROWHEAD = 5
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


Palette = Sequence[tuple[int, int, int]] | np.ndarray

_OPACITY = 0.6
_PIXELS_PER_STRIP = 1 << 20  # bounds the working memory on aerial images


def overlay(image: np.ndarray, labels: np.ndarray, palette: Palette) -> np.ndarray:
    """Blend each label's colour over the image. Pixels with a label outside the palette keep their own."""
    if image.dtype != np.uint8 or image.shape != (*labels.shape, 3):
        raise InputError(
            f"labels of shape {labels.shape} do not fit a {image.dtype} image of shape {image.shape}",
            source="overlay",
            allowed=f"a uint8 image of shape {(*labels.shape, 3)}",
        )
    colours = np.asarray(palette, dtype=np.uint8)
    picture = image.copy()
    rows = max(1, _PIXELS_PER_STRIP // image.shape[1])
    for top in range(0, len(image), rows):
        strip, strip_labels = picture[top : top + rows], labels[top : top + rows]
        if labels.dtype == np.uint8:  # OpenCV's look-up is several times faster.
            paint = cv2.applyColorMap(strip_labels, _table(colours)[:, None])
        else:
            paint = colours.take(strip_labels, axis=0, mode="clip")
        if (unknown := (strip_labels < 0) | (strip_labels >= len(colours))).any():
            paint[unknown] = strip[unknown]
        cv2.addWeighted(strip, 1 - _OPACITY, paint, _OPACITY, 0, dst=strip)
    return picture


def _table(rows: np.ndarray) -> np.ndarray:
    """One for each byte."""
    return np.resize(rows, (256, *rows.shape[1:]))


def comparison(image: np.ndarray, truth: np.ndarray, predicted: np.ndarray, palette: Palette) -> np.ndarray:
    """The image, the truth and the prediction side by side."""
    return side_by_side(image, overlay(image, truth, palette), overlay(image, predicted, palette))


def write_mask(
    path: Path, labels: np.ndarray, mask_values: Sequence[int] | np.ndarray, palette: Palette
) -> None:
    """Write a PNG whose pixels are `mask_values[label]`, the dataset's own numbering.

    It is a palette PNG in the class colours if every value fits 8 bits, and 16-bit grey otherwise.
    """
    values = np.asarray(mask_values)
    _check_range(path, "mask value", values, np.iinfo(np.uint16).max)
    _check_range(path, "label", labels, len(values) - 1)
    if values.max() <= np.iinfo(np.uint8).max:
        stored = labels.astype(np.uint8, copy=False)
        is_same = np.array_equal(values, np.arange(len(values)))
        mask = Image.fromarray(stored if is_same else cv2.LUT(stored, _table(values.astype(np.uint8))))
        colours = np.zeros((256, 3), dtype=np.uint8)
        colours[values] = palette
        mask.putpalette(colours.tobytes())
    else:
        mask = Image.fromarray(values.astype(np.uint16)[labels])
    with atomic_path(path, durable=False) as scratch, scratch.open("wb", buffering=2**16) as file:
        mask.save(file, format="PNG", compress_type=zlib.Z_RLE)  # On labels it is faster, and smaller.


def _check_range(path: Path, kind: str, numbers: np.ndarray, highest: int) -> None:
    for extreme in (int(numbers.min()), int(numbers.max())):
        if not 0 <= extreme <= highest:
            allowed = f"0..{highest}"
            raise InputError(
                f"{kind} {extreme} is outside {allowed}", source=path, value=extreme, allowed=allowed
            )


def draw_boxes(
    image: np.ndarray,
    polygons: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    scores: np.ndarray | None = None,
    *,
    long_side: int | None = None,
    heading: bool = False,
) -> np.ndarray:
    """A copy of the image, scaled to `long_side`, with `(N, 4, 2)` outlines, the first on top, and tags."""
    height, width = image.shape[:2]
    zoom = long_side / max(height, width) if long_side else 1
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    canvas = cv2.resize(image, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)
    if not len(labels):
        return canvas
    polygons = polygons * (size[0] / width, size[1] / height)
    narrowest = np.linalg.norm(np.diff(polygons[:, :3], axis=1), axis=2).min(axis=1)
    thickness = int(np.clip(np.median(narrowest) / 12, 1, max(2, max(size) / 1000)))
    path = [0, 1, 2, 3, 0]
    if heading:  # An arrowhead on the first edge.
        angles, reach = fronts_of(polygons), np.maximum(narrowest / 2, _LEAST_ARROWHEAD)
        tips = polygons[:, :2].mean(1) + reach[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
        polygons, path = np.concatenate([polygons, tips[:, None]], 1), [*path, 4, 1]
    draw_lines(canvas, list(polygons[:, None, path]), list(map(class_colour, labels)), thickness)
    return with_tags(canvas, polygons, labels, classes, scores)
