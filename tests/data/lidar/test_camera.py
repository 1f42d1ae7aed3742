from dataclasses import replace

import numpy as np
import pytest

from surefoot.data import open_dataset
from surefoot.data._inputs import find_frames
from surefoot.data._lidar.geometry import footprints, read_calibration, wrap
from surefoot.data._lidar.kitti_files import read_objects
from tests.data.lidar.trees import CALIBRATION, CAR, CAR_BOX, write


@pytest.fixture
def camera(tmp_path):
    return replace(read_calibration(write(tmp_path / "calib.txt", CALIBRATION)), size=(360, 1200))


def test_a_label_becomes_a_box_with_z_at_its_centre(tmp_path, camera):
    np.testing.assert_allclose(camera.to_boxes(read_objects(write(tmp_path / "a.txt", CAR))), [CAR_BOX])


def test_a_box_becomes_a_result(camera):
    objects = camera.to_objects(np.array([CAR_BOX]), ["Car"], np.array([0.5]))
    outline = [600 - 700 * 4 / 8.2, 180 - 700 * 0.25 / 8.2, 600, 180 + 700 * 1.25 / 8.2]
    expected = [-1, -1, np.arctan(2 / 9), *outline, 1.5, 1.6, 4, -2, 1.25, 9, 0, 0.5]
    np.testing.assert_allclose(objects.values, [expected], atol=1e-9)


def test_the_heading_follows_a_camera_that_looks_sideways(tmp_path, camera):
    to_the_left = np.array([[1.0, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
    (box,) = replace(camera, from_lidar=to_the_left).to_boxes(read_objects(write(tmp_path / "a.txt", CAR)))
    np.testing.assert_allclose(box[[0, 1, 6]], [-2, 9, 0], atol=1e-6)


def test_only_boxes_that_reach_into_the_image_are_results(camera):
    places = {"behind": (-10, 0), "aside": (5, 30), "passing": (1.5, -1.5), "lost": (np.nan, 0)}
    boxes = np.array([[x, y, -1, 4, 1.6, 1.5, 0] for x, y in places.values()])
    objects = camera.to_objects(boxes, list(places), np.ones(4))
    assert objects.names == ("passing",)
    # Its rear is behind the camera, and must not be mirrored into the left of the image.
    np.testing.assert_allclose(objects.image_boxes, [[600 + 700 * 0.7 / 2.5, 0, 1199, 359]])
    assert len(camera.to_objects(boxes[:0], [], np.ones(0))) == 0


def test_what_the_camera_sees(camera):
    points = np.array(
        [[10, 0, 0], [-10, 0, 0], [8, 5.9, 0], [8, 6.1, 0], [8, -6.1, 0], [8, 0, 2], [8, 0, -3]]
    )
    assert camera.sees(np.tile(points, (2000, 1))).tolist() == [1, 0, 1, 0, 0, 0, 0] * 2000


def test_a_footprint_starts_at_the_front():
    np.testing.assert_allclose(footprints(np.array([CAR_BOX]))[0, :2], [[10.8, 0], [9.2, 0]], atol=1e-9)


def test_real_labels_come_back_from_the_lidar_frame(sample_data):
    for frame in open_dataset(sample_data("kitti")).split("trainval"):
        labelled = frame.objects.select(np.array(frame.objects.names) != "DontCare")
        found = frame.camera.to_objects(frame.boxes, labelled.names, labelled.scores)
        np.testing.assert_allclose(found.values[:, 7:13], labelled.values[:, 7:13], atol=1e-4)
        assert np.abs(wrap(found.rotations - labelled.rotations)).max() < 1e-5
        assert np.abs(wrap(found.alpha - labelled.alpha)).max() < 0.06
        cars = np.array(labelled.names) == "Car"
        assert np.abs(found.image_boxes - labelled.image_boxes)[cars].max(initial=0) < 10


def test_a_real_full_scan_is_cropped_to_its_reduced_one(sample_data):
    folder = sample_data("kitti") / "training"
    (frame,) = find_frames([folder / "velodyne/000010.bin"])
    assert frame.points.tobytes() == (folder / "velodyne_reduced/000010.bin").read_bytes()
