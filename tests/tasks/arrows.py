"""Pictures of arrows, labelled from the front left corner, and a detector that needs no training for them."""

import math

import cv2
import numpy as np
import torch

from surefoot.structures import Detections
from tests.data.rotated.trees import write
from tests.data.trees import save

# Along the heading and to its right, as fractions of the length and the width.
CORNERS = np.array([[0.5, -0.5], [0.5, 0.5], [-0.5, 0.5], [-0.5, -0.5]])
ARROW = np.array([[0.5, 0], [0, 0.5], [0, 0.2], [-0.5, 0.2], [-0.5, -0.2], [0, -0.2], [0, -0.5]])
CELL = 48


def placed(shape, box):
    x, y, length, width, angle = box
    cos, sin = math.cos(angle), math.sin(angle)
    return shape * (length, width) @ [[cos, sin], [-sin, cos]] + (x, y)


def paint(image, points, colour):
    cv2.fillPoly(image, [((points - 0.5) * 16).round().astype(np.int32)], colour, shift=4)


def arrows(rng, cells=3, sides=(32, 16)):
    """A red bar in each cell, with a green arrow in its front half."""
    image = rng.integers(40, size=(cells * CELL, cells * CELL, 3), dtype=np.uint8)
    centres = (np.indices((cells, cells)).reshape(2, -1).T + 0.5) * CELL + rng.uniform(-3, 3, (cells**2, 2))
    boxes = np.column_stack(
        [centres, np.tile(sides, (cells**2, 1)), rng.uniform(-math.pi, math.pi, cells**2)]
    )
    for box in boxes:
        paint(image, placed(CORNERS, box), (255, 0, 0))
        paint(image, placed(ARROW * (0.5, 1) + (0.25, 0), box), (255, 255, 0))
    return image, boxes


def write_dota(root, images=2, order=lambda corners, rng: corners, splits=("train", "val"), **options):
    rng = np.random.default_rng(0)
    for split in splits:
        for number in range(images):
            image, boxes = arrows(rng, **options)
            save(root / split / f"images/{split}{number}.png", image)
            polygons = (order(placed(CORNERS, box), rng).ravel().round(2) for box in boxes)
            lines = (f"{' '.join(map(str, corners))} arrow 0\n" for corners in polygons)
            write(root / split / f"labelTxt/{split}{number}.txt", "".join(lines))
    return root


def read_off(is_bar, is_arrow):
    """The `(N, 5)` boxes in a picture, for bars that are longer than wide."""
    count, owners = cv2.connectedComponents(is_bar.astype(np.uint8))
    boxes = []
    for own in (owners == number for number in range(1, count)):
        if (own & is_arrow).any():
            centre, sides, degrees = cv2.minAreaRect(np.argwhere(own)[:, ::-1].astype(np.float32))
            angle = math.radians(degrees + 90 * (sides[0] < sides[1]))
            ahead = (np.argwhere(own & is_arrow).mean(0)[::-1] - centre) @ (math.cos(angle), math.sin(angle))
            angle = math.remainder(angle + math.pi * (ahead < 0), math.tau)
            boxes.append([*np.add(centre, 0.5), max(sides) + 1, min(sides) + 1, angle])
    return np.reshape(boxes, (-1, 5))


class Reader(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 1, 1)

    def forward(self, images, boxes=None, labels=None, **_):
        if self.training:
            return {"loss": self.weight.sum()}
        found = (torch.tensor(read_off(*(image[:2] > 1).numpy(force=True))).float() for image in images)
        return [Detections(one, one[:, 2] / 100, torch.zeros(len(one)).long()) for one in found]
