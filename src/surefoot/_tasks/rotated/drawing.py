"""Pictures of rotated boxes. Images are RGB uint8, (height, width, 3)."""

from collections.abc import Sequence

import cv2
import numpy as np

from surefoot._tasks.annotating import class_colour, draw_lines, with_tags


def draw_boxes(
    image: np.ndarray,
    polygons: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    scores: np.ndarray | None = None,
    *,
    long_side: int | None = None,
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
    draw_lines(canvas, list(polygons[:, None, [0, 1, 2, 3, 0]]), list(map(class_colour, labels)), thickness)
    return with_tags(canvas, polygons, labels, classes, scores)
