"""KITTI's left colour camera: what it sees, and boxes in its frame and in the LiDAR's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from surefoot.data.lidar.boxes import EDGES, corners, wrap
from surefoot.data.lidar.kitti_objects import LABEL_FIELDS, KittiObjects

_NEAREST = 0.1  # metres in front of the camera, where edges are cut
_POINTS_IN_CACHE = 8192


@dataclass(frozen=True, eq=False)
class Camera:
    """
    Attributes:
        projection: `(3, 4)`, from the rectified camera frame to pixels.
        from_lidar: `(4, 4)`, from the LiDAR frame to the rectified camera frame.
        size: The image's (height, width).
    """

    projection: np.ndarray
    from_lidar: np.ndarray
    size: tuple[int, int]

    def sees(self, points: np.ndarray) -> np.ndarray:
        """Whether each point is in front of the camera and falls in its image."""
        height, width = self.size
        seen = np.empty(len(points), bool)
        for start in range(0, len(points), _POINTS_IN_CACHE):
            part = slice(start, start + _POINTS_IN_CACHE)
            u, v, depth = self._homogeneous(points[part, :3])
            seen[part] = (depth > 0) & (u >= 0) & (u < width * depth) & (v >= 0) & (v < height * depth)
        return seen

    def project(self, points: np.ndarray) -> np.ndarray:
        """`(P, 2)` pixels, of points in front of the camera."""
        u, v, depth = self._homogeneous(points[:, :3])
        return np.column_stack([u / depth, v / depth])

    def edges(self, boxes: np.ndarray) -> np.ndarray:
        """`(N, 12, 2, 2)`: both ends of each edge in pixels, front face first. NaN if behind the camera."""
        ends = self._homogeneous(corners(boxes).reshape(-1, 3)).T.reshape(-1, 8, 3)[:, EDGES]
        others = ends[:, :, ::-1]
        behind = ends[..., 2:] < _NEAREST
        with np.errstate(all="ignore"):
            share = (_NEAREST - ends[..., 2:]) / (others[..., 2:] - ends[..., 2:])
            ends = np.where(behind, ends + share * (others - ends), ends)
            return np.where(behind.all(2, keepdims=True), np.nan, ends[..., :2] / ends[..., 2:])

    def to_boxes(self, objects: KittiObjects) -> np.ndarray:
        """`(N, 7)` float32. Each stands upright in the LiDAR frame, on its labelled location."""
        to_lidar = np.linalg.inv(self.from_lidar)
        centres = objects.locations @ to_lidar[:3, :3].T + to_lidar[:3, 3]
        centres[:, 2] += objects.sizes[:, 0] / 2
        x, y = self._level_to_lidar() @ [np.cos(objects.rotations), -np.sin(objects.rotations)]
        return np.column_stack([centres, objects.sizes[:, ::-1], np.arctan2(y, x)]).astype(np.float32)

    def to_objects(self, boxes: np.ndarray, names: Sequence[str], scores: np.ndarray) -> KittiObjects:
        """Results, for those of the boxes that reach into the image."""
        boxes = np.asarray(boxes, np.float64)
        undersides = boxes[:, :3] - boxes[:, 5:6] * [0, 0, 0.5]
        x, z = np.linalg.solve(self._level_to_lidar(), [np.cos(boxes[:, 6]), np.sin(boxes[:, 6])])
        objects = KittiObjects(tuple(names), np.full((len(boxes), LABEL_FIELDS), -1.0), scored=True)
        objects.locations[:] = undersides @ self.from_lidar[:3, :3].T + self.from_lidar[:3, 3]
        objects.sizes[:] = boxes[:, 5:2:-1]
        objects.rotations[:] = np.arctan2(-z, x)
        bearings = np.arctan2(objects.locations[:, 0], objects.locations[:, 2])
        objects.alpha[:] = wrap(objects.rotations - bearings)
        objects.image_boxes[:] = self.outlines(boxes).clip(0, np.tile(self.size[::-1], 2) - 1)
        objects.scores[:] = scores
        left, top, right, bottom = objects.image_boxes.T
        return objects.select((right > left) & (bottom > top))

    def outlines(self, boxes: np.ndarray) -> np.ndarray:
        """`(N, 4)`: left, top, right and bottom, not clipped to the image. NaN if behind the camera."""
        ends = self.edges(boxes).reshape(len(boxes), 2 * len(EDGES), 2)
        return np.column_stack([np.fmin.reduce(ends, 1), np.fmax.reduce(ends, 1)])

    def _homogeneous(self, points: np.ndarray) -> np.ndarray:
        """`(3, P)`. Not a matrix product, for which BLAS would start threads in every loader worker."""
        x, y, z = np.ascontiguousarray(points.T, np.float64)
        return np.array([a * x + b * y + c * z + d for a, b, c, d in self.projection @ self.from_lidar])

    def _level_to_lidar(self) -> np.ndarray:
        """From a direction's (x, z) in the camera frame to its (x, y) in the LiDAR's."""
        return np.linalg.inv(self.from_lidar)[:2, [0, 2]]
