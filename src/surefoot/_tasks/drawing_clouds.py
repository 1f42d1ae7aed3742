"""Drawing clouds with their boxes or labels: from above, and on a camera's image. Pictures are RGB uint8."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw

from surefoot._engine.charts import round_step
from surefoot._engine.findings import Picture
from surefoot._engine.task import PANEL_SIDE
from surefoot._tasks.box_errors import OUTCOME_COLOURS, Boxes, mistakes, outcome_legend
from surefoot._tasks.drawing import class_colour, class_legend, draw_lines, font, four_panels, with_tags
from surefoot._tasks.scan_inputs import Scan
from surefoot.data._io.images import Colour
from surefoot.data._lidar.geometry import Camera, footprints, with_width, within
from surefoot.data._lidar.scans import shifted
from surefoot.data._points.labels import LabelTable
from surefoot.data._points.voxels import Prepared
from surefoot.structures import Detections

_BACKGROUND, _GRID, _GRID_TEXT = (14, 17, 23), (36, 42, 54), (130, 140, 156)
_LOW, _HIGH = np.array([62, 88, 128]), np.array([215, 228, 240])
_MOST_GRID_LINES = 10
_FRONT_EDGES = 4
_ARROWHEAD, _LEAST_SPEED = 7, 0.5  # pixels; metres a second
_PIXELS_A_LINE_WIDTH = 1500
_MARGIN_SHOWN = 0.15  # Of the range's longer side, around a frame's boxes.


class BirdsEye:
    """A view of `bounds`, a point range, with x pointing up and y to the left."""

    def __init__(self, bounds: Sequence[float], long_side: int) -> None:
        self._low, self._high = np.reshape(bounds, (2, 3))
        sides = (self._high - self._low)[:2]
        self._zoom = long_side / sides.max()
        self._shape = tuple(np.maximum(sides * self._zoom, 1).round().astype(int))

    def draw(self, points: np.ndarray, found: Detections, classes: Sequence[str]) -> np.ndarray:
        boxes, scores, labels = map(np.asarray, found)
        canvas = self.with_boxes(self.backdrop(points), boxes, [*map(class_colour, labels)])
        return with_tags(canvas, self._pixels(footprints(boxes)), labels, classes, scores)

    def backdrop(self, points: np.ndarray) -> np.ndarray:
        """Higher points are brighter."""
        canvas = self._grid()
        self._plot(canvas, points)
        return canvas

    def with_boxes(self, backdrop: np.ndarray, boxes: np.ndarray, colours: Sequence[Colour]) -> np.ndarray:
        """A line from a box's centre shows where it faces, and an arrow where it will be in a second."""
        canvas = backdrop.copy()
        draw_lines(canvas, self._arrows(boxes), colours, 1)
        draw_lines(canvas, self._outlines(boxes), colours, 2)
        return canvas

    def _pixels(self, places: np.ndarray) -> np.ndarray:
        """From (x, y) to (column, row)."""
        return ((self._high[:2] - places) * self._zoom)[..., ::-1]

    def _outlines(self, boxes: np.ndarray) -> list[np.ndarray]:
        corners = footprints(boxes)
        centres, fronts = corners.mean(1, keepdims=True), corners[:, :2].mean(1, keepdims=True)
        return list(self._pixels(np.hstack([centres, fronts, corners[:, [1, 2, 3, 0]], fronts]))[:, None])

    def _arrows(self, boxes: np.ndarray) -> list[np.ndarray]:
        """For each box, one line or none."""
        starts, steps = boxes[:, :2], with_width(boxes, 9)[:, 7:]
        speeds = np.hypot(*steps.T)
        back = steps * (_ARROWHEAD / self._zoom / np.fmax(speeds, _LEAST_SPEED))[:, None]
        tips, aside = starts + steps, back[:, ::-1] * (0.5, -0.5)
        lines = self._pixels(np.stack([starts, tips, tips - back + aside, tips, tips - back - aside], 1))
        return [line[None][: int(speed >= _LEAST_SPEED)] for line, speed in zip(lines, speeds, strict=True)]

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
        pen, step = ImageDraw.Draw(picture), round_step(max(self._shape) / self._zoom / _MOST_GRID_LINES)
        for axis in range(2):
            for count in range(math.ceil(self._low[axis] / step), math.floor(self._high[axis] / step) + 1):
                at, text = (self._high[axis] - count * step) * self._zoom, f"{'xy'[axis]} {count * step:g} m"
                pen.line((at, 0, at, height) if axis else (0, at, width, at), _GRID)
                if 20 < at < self._shape[axis] - 50:
                    pen.text((at + 4, height - 4) if axis else (4, at - 2), text, _GRID_TEXT, font(11), "ld")
        return np.array(picture)


def draw_on_image(image: np.ndarray, camera: Camera, found: Detections, classes: Sequence[str]) -> np.ndarray:
    extents = camera.outlines(np.asarray(found.boxes)).clip(0, np.tile(camera.size[::-1], 2))
    seen = (extents[:, 2:] > extents[:, :2]).all(1)
    boxes, scores, labels = (np.asarray(field)[seen] for field in found)
    canvas = boxes_on_image(image, camera, boxes, [*map(class_colour, labels)])
    return with_tags(canvas, extents[seen].reshape(-1, 2, 2), labels, classes, scores)


def boxes_on_image(
    image: np.ndarray, camera: Camera, boxes: np.ndarray, colours: Sequence[Colour]
) -> np.ndarray:
    """A copy of the camera's image with each box's edges, and a cross on its front."""
    edges = camera.edges(boxes)
    fronts = edges[:, :_FRONT_EDGES, 0]
    whole = (edges[:, :_FRONT_EDGES, 1] == np.roll(fronts, -1, 1)).all((1, 2))  # Not cut at the camera.
    crosses = np.where(whole[:, None, None, None], fronts[:, [[0, 2], [1, 3]]], np.nan)
    canvas = image.copy()
    for lines, width in ((crosses, 1), (edges, 1 + max(camera.size) // _PIXELS_A_LINE_WIDTH)):
        draw_lines(canvas, [own[np.isfinite(own).all((1, 2))] for own in lines], colours, width)
    return canvas


NO_LABEL: Colour = (96, 100, 108)
_PAPER, _TEXT = (245, 246, 248), (30, 34, 42)
_TILT = np.radians(50)
_TALLEST = 0.6  # Of the width.
_MOST_POINTS_JUDGED = 100_000
_LARGEST_DOT = 15
_MOST_LEGEND_ENTRIES, _LONGEST_NAME, _TEXT_SIZE = 40, 30, 14


def by_height(points: np.ndarray) -> np.ndarray:
    """A colour for each point, lighter higher up."""
    low, high = np.percentile(points[:, 2], (5, 95)) if len(points) else (0, 1)
    return (_LOW + ((points[:, 2:3] - low) / max(high - low, 1e-3)).clip(0, 1) * 0.8 * (_HIGH - _LOW)).astype(
        np.uint8
    )


def palette(table: LabelTable) -> list[Colour]:
    return list(table.colours or map(class_colour, range(len(table.classes))))


class Painter:
    """Draws one scene, `width` pixels wide, with any labels for its voxels."""

    def __init__(self, prepared: Prepared, colours: Sequence[Colour], width: int) -> None:
        self._prepared, self._width = prepared, width
        self._colours = np.array([*colours, NO_LABEL], np.uint8)

    def draw(self, labels: np.ndarray) -> np.ndarray:
        return self.paint(self._colours[labels])

    def paint(self, colours: np.ndarray) -> np.ndarray:
        """With one for each voxel."""
        _, voxels, views = self._prepared
        on_photo = [self._on_photo(colours)] if len(views.images) else []
        return np.concatenate(
            [*on_photo, from_the_air(voxels.points, voxels.size.item(), colours, self._width)]
        )

    def _on_photo(self, colours: np.ndarray) -> np.ndarray:
        """The image that sees the most voxels."""
        scene, _, views = self._prepared
        best = int(np.bincount(views.images).argmax())
        own = np.flatnonzero(views.images == best)
        image = scene.photos[best].read()
        zoom = self._width / max(image.shape[1], len(image) / _TALLEST)
        shape = max(1, round(len(image) * zoom)), max(1, round(image.shape[1] * zoom))
        image = cv2.resize(image, shape[::-1], interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR)
        dot = int(np.clip(np.sqrt(shape[0] * shape[1] / len(own)) / 2, 2, _LARGEST_DOT))
        front = _nearest((views.pixels[own] + 0.5) * zoom, views.features[own, 0], shape, dot)
        image[front >= 0] = colours[np.searchsorted(views.starts, own[front[front >= 0]], side="right") - 1]
        left, right = (self._width - shape[1]) // 2, (self._width - shape[1] + 1) // 2
        return cv2.copyMakeBorder(image, 0, 0, left, right, cv2.BORDER_CONSTANT, value=_PAPER)


def from_the_air(points: np.ndarray, size: float, colours: np.ndarray, width: int) -> np.ndarray:
    """With the scene's long side across. Edges in depth are darkened, to show shapes."""
    if not len(points):
        return np.full((width // 8, width, 3), _PAPER, np.uint8)
    some = slice(None, None, len(points) // _MOST_POINTS_JUDGED + 1)
    level = points[:, :2] - points[some, :2].mean(0)
    x, y = np.linalg.eigh(level[some].T @ level[some])[1][:, 1]
    across, away, up = level @ [x, y], level @ [-y, x], points[:, 2]
    places = np.column_stack([across, -away * np.sin(_TILT) - up * np.cos(_TILT)])
    low, high = np.percentile(places[some], (0.5, 99.5), axis=0)  # A few far returns would shrink the rest.
    span = 1.1 * (high - low) + size
    zoom = width / max(span[0], span[1] / _TALLEST)
    shape = max(1, round(span[1] * zoom)), width
    pixels = (places - (low + high) / 2) * zoom + np.array(shape[::-1]) / 2
    dot = int(np.clip(np.ceil(1.3 * zoom * size), 2, _LARGEST_DOT))
    depths = away * np.cos(_TILT) - up * np.sin(_TILT)
    front = _nearest(pixels, depths, shape, dot)
    depth = np.where(front >= 0, depths[front], depths.max()).astype(np.float32) * zoom / dot
    behind = depth - cv2.erode(depth, np.ones((3, 3), np.uint8))
    shaded = colours[front] * (0.55 + 0.45 * np.exp(-behind / 6))[..., None]
    return np.where(front[..., None] >= 0, shaded, _PAPER).astype(np.uint8)


def with_legend(picture: np.ndarray, labels: np.ndarray, table: LabelTable) -> np.ndarray:
    """The picture above the names of the commonest classes in `labels`."""
    present, counts = np.unique(labels, return_counts=True)
    letters, line, width = font(_TEXT_SIZE), 2 * _TEXT_SIZE, picture.shape[1]
    legend = Image.new("RGB", (width, line * _MOST_LEGEND_ENTRIES), _PAPER)
    pen, colours, left, top = ImageDraw.Draw(legend), palette(table), line / 2, 0
    for label in present[np.argsort(-counts, kind="stable")[:_MOST_LEGEND_ENTRIES]]:
        name = table.classes[label][:_LONGEST_NAME]
        length = letters.getlength(name) + 1.5 * line
        if left + length > width:
            left, top = line / 2, top + line
        pen.rectangle((left, top + line / 4, left + line / 2, top + 3 * line / 4), colours[label])
        pen.text((left + 0.75 * line, top + line / 2), name, _TEXT, letters, anchor="lm")
        left += length
    return np.concatenate([picture, np.asarray(legend)[: top + line]])


def _nearest(pixels: np.ndarray, depths: np.ndarray, shape: tuple[int, int], dot: int) -> np.ndarray:
    """The row of the nearest point whose square dot covers each pixel, or -1."""
    inside = np.flatnonzero(((pixels >= 0) & (pixels < shape[::-1])).all(1))
    order = inside[np.argsort(-depths[inside], kind="stable")]
    ranks = np.full(shape, -1.0)
    columns, rows = pixels[order].astype(int).T
    np.maximum.at(ranks, (rows, columns), np.arange(len(order), dtype=float))
    return np.append(order, -1)[cv2.dilate(ranks, np.ones((dot, dot), np.uint8)).astype(int)]


def scan_picture(
    loaded: Scan,
    predicted: Detections,
    found: Boxes,
    truth: Boxes,
    bounds: Sequence[float],
    names: Sequence[str],
) -> Picture:
    """A report's four panels for a labelled scan. `found` is the outlines of `predicted`."""
    frame = loaded.frame
    (outcomes, rows), counted = mistakes(found, truth), ~truth.ignored
    both = np.concatenate([predicted.boxes.numpy()[:, :7], frame.boxes[:, :7]])[rows]
    view = BirdsEye(_around(shifted(both, loaded.origin), bounds), PANEL_SIDE)
    backdrop, image = view.backdrop(loaded.points), frame.image if frame.camera else None

    def panel(boxes: np.ndarray, colours: Sequence[Any]) -> np.ndarray:
        birds_eye = view.with_boxes(backdrop, shifted(boxes, loaded.origin), colours)
        if image is None:
            return birds_eye
        size = birds_eye.shape[1], max(1, len(image) * birds_eye.shape[1] // image.shape[1])
        photo = boxes_on_image(image, frame.camera, boxes, colours)
        return np.concatenate([cv2.resize(photo, size, interpolation=cv2.INTER_AREA), birds_eye])

    panels = four_panels(
        panel(both[:0], []),
        panel(frame.boxes[counted], [*map(class_colour, truth.labels[counted])]),
        panel(predicted.boxes.numpy(), [*map(class_colour, found.labels)]),
        panel(both, [OUTCOME_COLOURS[one] for one in outcomes]),
    )
    classes = class_legend(np.concatenate([found.labels, truth.labels[counted]]), names)
    return Picture(frame.name, panels, classes, outcome_legend(outcomes))


def _around(boxes: np.ndarray, bounds: Sequence[float]) -> Sequence[float]:
    """A square about the boxes that are in range, which would be specks in a view of all of it."""
    if not len(places := boxes[within(boxes, bounds), :2]):
        return bounds
    (low, high), sides = (places.min(0), places.max(0)), np.subtract(bounds[3:5], bounds[:2])
    half = min((high - low).max() + _MARGIN_SHOWN * sides.max(), sides.max()) / 2
    return (*((low + high) / 2 - half), bounds[2], *((low + high) / 2 + half), bounds[5])
