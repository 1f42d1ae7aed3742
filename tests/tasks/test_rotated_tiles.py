"""Tiles cover an image, and their detections merge into one box for each object."""

import math
from itertools import pairwise

import cv2
import numpy as np
import pytest
import shapely
import torch

from surefoot import ops
from surefoot._tasks.tiles import merge_tiles, plan_tiles
from surefoot.structures import Detections
from tests.tasks.parts import task_around

HEIGHT, WIDTH = 2100, 2900
TILING = plan_tiles(HEIGHT, WIDTH, 1024, 0.25)


@pytest.mark.parametrize(("largest", "overlap"), [(1024, 0.25), (64, 0.75), (100, 0.05), (333, 0.5)])
def test_tiles_cover_any_length_and_share_enough(largest, overlap):
    for length in [*range(1, 3000, 7), largest, largest + 1, 29_200]:
        tiling = plan_tiles(1, length, largest, overlap)
        starts, side = tiling.starts[0], tiling.sides[0]
        assert (starts[0], starts[-1] + side) == (0, length)
        assert side <= largest
        assert all(overlap * largest <= one + side - other < side for one, other in pairwise(starts))


def test_an_image_is_cut_no_more_than_it_must_be():
    assert plan_tiles(700, 1024, 1024, 0.25).windows == [(0, 0, 1024, 700)]
    assert plan_tiles(700, 1100, 1024, 0.25).windows == [(0, 0, 704, 700), (396, 0, 1100, 700)]
    assert plan_tiles(5000, 8000, None, 0.25).windows == [(0, 0, 8000, 5000)]


def scatter(rng, count, longest):
    """Boxes inside the image that do not touch each other."""
    lengths = rng.uniform(longest / 4, longest, count)
    columns = [rng.uniform(0, WIDTH, count), rng.uniform(0, HEIGHT, count), lengths]
    columns += [lengths / rng.uniform(1, 6, count), rng.uniform(0, math.pi, count)]
    boxes = torch.tensor(np.stack(columns, 1), dtype=torch.float32)
    extents = ops.convert_boxes(boxes, "surefoot", "xyxy")
    boxes = boxes[(extents > 0).all(1) & (extents[:, 2] < WIDTH) & (extents[:, 3] < HEIGHT)]
    return boxes[ops.nms_rotated(boxes, boxes[:, 2], 0)]


def detect(boxes, window, rng, guesses_whole):
    """As a detector would: a little off, and with fragments, which may well score best."""
    found = []
    for box, outline in zip(boxes, shapely.polygons(ops.box_corners(boxes).numpy()), strict=True):
        part = outline & shapely.box(*window)
        if part.area > 0.03 * outline.area:
            if not (guesses_whole and part.area > outline.area / 2):
                # Along the object's own axes, as its edges show them.
                axes = torch.tensor([[box[4].cos(), box[4].sin()], [-box[4].sin(), box[4].cos()]])
                along = torch.tensor(part.exterior.coords).float() @ axes.T
                low, high = along.aminmax(dim=0)
                box = torch.cat([(low + high) / 2 @ axes, high - low, box[4:]])
            found.append(box - torch.tensor([*(window[:2] + rng.normal(0, 0.005 * box[3], 2)), 0, 0, 0]))
    found = torch.stack(found).float() if found else torch.empty(0, 5)
    scores = torch.tensor(rng.uniform(0.1, 1, len(found))).float()
    return Detections(found, scores, torch.zeros(len(found), dtype=torch.int64))


@pytest.mark.parametrize("guesses_whole", [False, True])
@pytest.mark.parametrize(("count", "longest"), [(500, 150), (150, 450), (40, 1800)])
def test_each_object_gets_one_box_wherever_the_edges_fall(count, longest, guesses_whole):
    rng = np.random.default_rng(longest)
    truth = scatter(rng, count, longest)
    tiles = [detect(truth, window, rng, guesses_whole) for window in TILING.windows]
    assert sum(len(tile.scores) for tile in tiles) > 1.3 * len(truth)
    merged = merge_tiles(tiles, TILING, 0.5)
    assert len(merged.boxes) == len(truth)
    assert ops.box_iou_rotated(truth, merged.boxes).amax(1).min() > 0.85
    assert merged.scores.diff().max() <= 0


def one(box, label):
    return Detections(torch.tensor([box], dtype=torch.float32), torch.tensor([0.9]), torch.tensor([label]))


def test_only_parts_of_one_class_are_joined():
    tiling = plan_tiles(500, 1792, 1024, 0.25)
    left = one([712, 250, 624, 50, 0], 0)
    joined = merge_tiles([left, one([300, 250, 600, 50, 0], 0)], tiling, 0.1)
    torch.testing.assert_close(joined.boxes, torch.tensor([[884.0, 250, 968, 50, 0]]), atol=1e-3, rtol=0)
    assert merge_tiles([left, one([300, 250, 600, 50, 0], 1)], tiling, 0.1).labels.tolist() == [0, 1]


def test_objects_at_the_images_own_edges_stay():
    tiling = plan_tiles(500, 1792, 1024, 0.25)
    merged = merge_tiles([one([2, 2, 40, 20, 0], 0), one([1022, 498, 40, 20, 0], 0)], tiling, 0.1)
    assert merged.boxes[:, :2].tolist() == [[2, 2], [1790, 498]]


def test_tiles_may_be_empty():
    nothing = Detections(torch.empty(0, 5), torch.empty(0), torch.empty(0, dtype=torch.int64))
    assert merge_tiles([nothing] * len(TILING.windows), TILING, 0.1).boxes.shape == (0, 5)


def find_white_shapes(images, **_):
    boxes, labels = torch.zeros(len(images), 200, 5), torch.full((len(images), 200), -1)
    for slot, image in enumerate(images):
        contours, _ = cv2.findContours((image[0] > 1).byte().numpy(), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        for row, ((x, y), (width, height), degrees) in enumerate(map(cv2.minAreaRect, contours)):
            boxes[slot, row] = torch.tensor([x + 0.5, y + 0.5, width + 1, height + 1, math.radians(degrees)])
            labels[slot, row] = 0
    return Detections(boxes, boxes[..., 2] / 1e4, labels)


@pytest.mark.parametrize(
    "changes", [{}, {"tile": None}, {"tile": 700}, {"resize": 0.6}, {"resize": 1.3}], ids=str
)
def test_boxes_come_back_in_the_images_pixels(changes):
    image = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    truth = scatter(np.random.default_rng(0), 80, 600)
    truth[:, 2:4] *= 0.9
    truth = truth[truth[:, 3] > 40]
    cv2.fillPoly(image, list((ops.box_corners(truth) - 0.5).round().int().numpy()), (255, 255, 255))
    detector = torch.nn.Module()
    detector.forward = find_white_shapes
    task = task_around(detector, "rotated", 1, **changes)
    found = task.predict(task.from_arrays(image, ()))
    assert len(found.boxes) == len(truth) > 15
    assert ops.box_iou_rotated(truth, found.boxes).amax(1).min() > 0.85
