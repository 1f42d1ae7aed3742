"""Pictures of 3D boxes: from above, and in a camera's image. They are RGB uint8, (height, width, 3)."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw

from surefoot._tasks.annotating import class_colour, draw_lines, font, with_tags
from surefoot.data._lidar.boxes import footprints, within
from surefoot.data._lidar.camera import Camera
from surefoot.metrics.cuboids import Found

LABEL_COLOUR = (255, 255, 255)
_BACKGROUND, _GRID, _GRID_TEXT = (14, 17, 23), (36, 42, 54), (130, 140, 156)
_LOW, _HIGH = np.array([62, 88, 128]), np.array([215, 228, 240])
_MOST_GRID_LINES = 10
_FRONT_EDGES = 4
_PIXELS_A_LINE_WIDTH = 1500


class BirdsEye:
    """A view of `bounds`, a point range, with x pointing up and y to the left."""

    def __init__(self, bounds: Sequence[float], long_side: int) -> None:
        self._low, self._high = np.reshape(bounds, (2, 3))
        sides = (self._high - self._low)[:2]
        self._zoom = long_side / sides.max()
        self._shape = tuple(np.maximum(sides * self._zoom, 1).round().astype(int))

    def draw(
        self, points: np.ndarray, found: Found, classes: Sequence[str], truth: np.ndarray | None = None
    ) -> np.ndarray:
        """Higher points are brighter. A line from a box's centre shows where it faces."""
        canvas = self._grid()
        self._plot(canvas, points)
        if truth is not None:
            draw_lines(canvas, self._outlines(truth), [LABEL_COLOUR] * len(truth), 2)
        draw_lines(canvas, self._outlines(found.boxes), list(map(class_colour, found.labels)), 2)
        return with_tags(canvas, self._pixels(footprints(found.boxes)), found.labels, classes, found.scores)

    def _pixels(self, places: np.ndarray) -> np.ndarray:
        """From (x, y) to (column, row)."""
        return ((self._high[:2] - places) * self._zoom)[..., ::-1]

    def _outlines(self, boxes: np.ndarray) -> list[np.ndarray]:
        corners = footprints(boxes)
        centres, fronts = corners.mean(1, keepdims=True), corners[:, :2].mean(1, keepdims=True)
        return list(self._pixels(np.hstack([centres, fronts, corners[:, [1, 2, 3, 0]], fronts]))[:, None])

    def _plot(self, canvas: np.ndarray, points: np.ndarray) -> None:
        points = points[within(points, [*self._low, *self._high])]
        if not len(points):
            return
        columns, rows = self._pixels(points[:, :2]).astype(int).clip(0, np.array(self._shape[::-1]) - 1).T
        low, high = np.percentile(points[:, 2], (5, 95))
        heights = np.full(self._shape, -1, np.float32)
        np.maximum.at(heights, (rows, columns), ((points[:, 2] - low) / max(high - low, 1e-3)).clip(0, 1))
        heights = cv2.dilate(heights, np.ones((2, 2), np.uint8))
        canvas[heights >= 0] = _LOW + heights[heights >= 0, None] * (_HIGH - _LOW)

    def _grid(self) -> np.ndarray:
        height, width = self._shape
        picture = Image.new("RGB", (width, height), _BACKGROUND)
        pen, step = ImageDraw.Draw(picture), _round_step(max(self._shape) / self._zoom / _MOST_GRID_LINES)
        for axis in range(2):
            for count in range(math.ceil(self._low[axis] / step), math.floor(self._high[axis] / step) + 1):
                at, text = (self._high[axis] - count * step) * self._zoom, f"{'xy'[axis]} {count * step:g} m"
                pen.line((at, 0, at, height) if axis else (0, at, width, at), _GRID)
                if 20 < at < self._shape[axis] - 50:
                    pen.text((at + 4, height - 4) if axis else (4, at - 2), text, _GRID_TEXT, font(11), "ld")
        return np.array(picture)


def draw_on_image(image: np.ndarray, camera: Camera, found: Found, classes: Sequence[str]) -> np.ndarray:
    """A copy of the camera's image with each box's edges, and a cross on its front."""
    extents = camera.outlines(found.boxes).clip(0, np.tile(camera.size[::-1], 2))
    seen = (extents[:, 2:] > extents[:, :2]).all(1)
    boxes, scores, labels = (field[seen] for field in found)
    edges = camera.edges(boxes)
    fronts = edges[:, :_FRONT_EDGES, 0]
    whole = (edges[:, :_FRONT_EDGES, 1] == np.roll(fronts, -1, 1)).all((1, 2))  # Not cut at the camera.
    crosses = np.where(whole[:, None, None, None], fronts[:, [[0, 2], [1, 3]]], np.nan)
    canvas, colours = image.copy(), list(map(class_colour, labels))
    for lines, width in ((crosses, 1), (edges, 1 + max(camera.size) // _PIXELS_A_LINE_WIDTH)):
        draw_lines(canvas, [own[np.isfinite(own).all((1, 2))] for own in lines], colours, width)
    return with_tags(canvas, extents[seen].reshape(-1, 2, 2), labels, classes, scores)


def _round_step(least: float) -> float:
    """The smallest of 1, 2, 5, 10, 20 and so on that reaches `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
