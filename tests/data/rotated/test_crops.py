"""Crops move boxes with their pixels, and large images get their share."""

import pickle
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from surefoot import InputError, ops
from surefoot._demo.rotated import generate_harbours
from surefoot.data._io.images import PAD_COLOUR
from surefoot.data._rotated.dataset import BoxSample, RotatedDataset
from surefoot.data.transforms._rotated import Site, plan_sites, random_crop
from tests.cli.program import contents
from tests.data.rotated.trees import open_and_check
from tests.data.trees import save

STILL = {"scale": (1, 1), "flip": False, "rotate90": False, "rotate_probability": 0}


def sample_of(boxes, size, image=Path()):
    polygons = ops.box_corners(torch.tensor(boxes, dtype=torch.float64).reshape(-1, 5)).numpy()
    return BoxSample("a", image, size, polygons, np.arange(len(boxes)), np.zeros(len(boxes), bool))


def crop(image, sample, seed, size, members=(0,), **options):
    out = np.empty((*size, 3), np.uint8)
    site = Site(sample, np.array(members, np.int64))
    return out, *random_crop(image, site, np.random.default_rng(seed), out=out, **STILL | options)


def red_patch(image):
    """The centre, the second moments and the area of what is red."""
    weights = (image[..., 0].astype(np.float64) - image[..., 1] - 8).clip(0) / 247
    moments = cv2.moments(weights)
    centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5
    return centre, np.arctan2(2 * moments["mu11"], moments["mu20"] - moments["mu02"]) / 2, moments["m00"]


@pytest.mark.parametrize("scale", [(0.2, 0.45), (0.5, 1.5)])
@pytest.mark.parametrize("rotate", [0, 1])
def test_boxes_move_with_their_pixels(scale, rotate):
    image = np.zeros((300, 500, 3), np.uint8)
    image[100:130, 310:400, 0] = 255
    sample = sample_of([[355, 115, 90, 30, 0]], (300, 500))
    for seed in range(25):
        out, (box,), _ = crop(
            image, sample, seed, (200, 260), scale=scale, flip=True, rotate90=True, rotate_probability=rotate
        )
        centre, angle, area = red_patch(out)
        np.testing.assert_allclose(box[:2], centre, atol=0.15)
        np.testing.assert_allclose(
            [np.sin(box[4] - angle), area / box[2] / box[3], box[2] / box[3]], [0, 1, 3], atol=0.04
        )
        assert abs(box[4]) <= np.float32(np.pi / 2)


def test_flips_and_quarter_turns_copy_pixels_and_mirror_angles():
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    x, y, angle = 10, 12, 0.3
    sample, views = sample_of([[x, y, 9, 4, angle]], (32, 32)), {}
    for start, box in ((image, (x, y, angle)), (image[:, ::-1], (32 - x, y, -angle))):
        for turns in range(4):
            views[np.rot90(start, turns).tobytes()] = box
            box = (box[1], 32 - box[0], box[2] - np.pi / 2)
    seen = set()
    for seed in range(40):
        out, (box,), _ = crop(image, sample, seed, (32, 32), flip=True, rotate90=True)
        x, y, angle = views[out.tobytes()]
        np.testing.assert_allclose([*box[:4], np.sin(box[4] - angle)], [x, y, 9, 4, 0], atol=1e-5)
        seen.add(out.tobytes())
    assert len(seen) == 8


def test_a_cut_box_is_kept_whole_if_half_of_it_shows():
    # The first is as wide as the crop, which fixes the crop at x = 100..200. The last hangs off the image.
    boxes = [
        [150, 20, 100, 8, 0],
        [198, 20, 20, 8, 0],
        [202, 20, 20, 8, 0],
        [250, 20, 20, 8, 0],
        [150, -2, 20, 8, 0],
    ]
    _, moved, labels = crop(np.zeros((40, 300, 3), np.uint8), sample_of(boxes, (40, 300)), 0, (40, 100))
    assert labels.tolist() == [0, 1, 4]
    np.testing.assert_allclose(moved[1], [98, 20, 20, 8, 0], atol=1e-5)


def test_a_small_empty_image_lands_whole_among_padding():
    out, boxes, labels = crop(
        np.full((20, 30, 3), 7, np.uint8), sample_of([], (20, 30)), 0, (64, 64), members=()
    )
    assert ((out == 7).all(-1).sum(), (out == PAD_COLOUR).all(-1).sum()) == (600, 64 * 64 - 600)
    assert (boxes.shape, boxes.dtype, labels.shape) == ((0, 5), np.float32, (0,))


def test_a_huge_image_is_read_only_under_the_crop():
    size = (25_000, 40_000)  # wider than OpenCV can warp
    image = np.broadcast_to(np.uint8(9), (*size, 3))
    out, boxes, _ = crop(
        image, sample_of([[39_000, 24_000, 30, 10, 1]], size), 0, (64, 64), rotate_probability=1
    )
    assert (out == 9).all() and len(boxes) == 1


def test_bad_crop_arguments():
    with pytest.raises(InputError, match="0 < low <= high"):
        crop(np.zeros((8, 8, 3), np.uint8), sample_of([], (8, 8)), 0, (8, 8), scale=(2, 1))


def test_crops_are_shared_by_area_and_objects():
    boxes = [[50, 50, 9, 4, 0], [950, 50, 9, 4, 0], [60, 40, 9, 4, 0], [1002, 399, 9, 4, 0]]
    samples = [sample_of(boxes, (400, 1000)), sample_of([], (60, 60)), sample_of(boxes[:1], (100, 100))]
    found = [(samples.index(site.sample), site.members.tolist()) for site in plan_sites(samples, (100, 100))]
    assert found == [(0, [0, 2]), (0, [1]), (0, [3]), *[(0, [])] * 4, (1, []), (2, [0])]


def test_a_large_image_is_decoded_once_and_again_if_it_changes(tmp_path, monkeypatch):
    image = np.zeros((1100, 2000, 3), np.uint8)
    image[1000, 1900] = 1, 2, 3
    sample = sample_of([], (1100, 2000), save(tmp_path / "a.bmp", image))
    (sample,) = RotatedDataset({"train": (sample,)}, ["a"])._cached(tmp_path / "decoded").split("train")
    assert np.array_equal(sample.image, image)
    with monkeypatch.context() as patch:
        patch.delattr("surefoot.data._io.stored_images.decoded")
        assert np.array_equal(pickle.loads(pickle.dumps(sample)).image, image)
    save(tmp_path / "a.bmp", image[:9])
    with pytest.raises(InputError, match="changed its size"):
        sample.replace()


def test_generated_harbours_are_repeatable_and_clean(tmp_path):
    generate_harbours(tmp_path / "more", train=8, val=1, size=(96, 160))
    generate_harbours(tmp_path / "fewer", train=2, val=1, size=(96, 160))
    assert contents(tmp_path / "fewer").items() <= contents(tmp_path / "more").items()
    dataset, report = open_and_check(tmp_path / "more")
    assert (report.findings, report.median_size) == ((), (96, 160))
    for sample in dataset.split("train"):
        image, boxes = sample.image, torch.from_numpy(sample.boxes)
        assert ops.box_iou_rotated(boxes, boxes).triu(1).sum() == 0
        x, y = sample.boxes[:, :2].astype(int).T
        assert (image[y, x, 0] > 145).all()  # every object is lighter than the ground
