import numpy as np
import pytest

from surefoot._tasks.drawing import class_colour
from surefoot._tasks.drawing_clouds import BirdsEye, draw_on_image
from surefoot.data._lidar.geometry import Camera
from surefoot.structures import Detections

WHITE = (255, 255, 255)
NO_POINTS = np.empty((0, 4), np.float32)
FORWARD = np.array([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
CAMERA = Camera(np.array([[200.0, 0, 200, 0], [0, 200, 150, 0], [0, 0, 1, 0]]), FORWARD, (300, 400))
GREY = np.full((300, 400, 3), 100, np.uint8)


def found(*boxes):
    return Detections(
        np.reshape(boxes, (-1, 7)).astype(np.float32), np.ones(len(boxes)), np.zeros(len(boxes), int)
    )


def test_from_above_x_is_up_and_y_is_left_and_a_line_shows_the_heading():
    view, points = BirdsEye((0, -10, -3, 40, 10, 1), 400), np.array([[33.05, -7.05, 0, 0]])
    truth = np.array([[11.05, -2, 0, 4, 2, 1, 0]])
    picture = view.with_boxes(
        view.draw(points, found((27.05, 3, 0, 6, 2, 1, np.pi / 2)), ["a"]), truth, [WHITE]
    )
    empty = view.draw(NO_POINTS, found(), ["a"])
    assert picture.shape == (400, 200, 3)
    assert picture[129, 55].tolist() == pytest.approx(class_colour(0), abs=30)
    assert (picture[129, 85] == empty[129, 85]).all()
    assert picture[309, 120].tolist() == pytest.approx(WHITE, abs=30)
    assert (picture[69, 170] > empty[69, 170]).all()


@pytest.mark.parametrize(("yaw", "front", "back"), [(np.pi, 280, 220), (0, 220, 280)])
def test_in_the_image_the_front_face_has_a_cross(yaw, front, back):
    picture = draw_on_image(GREY, CAMERA, found((12.5, -2, 0, 15, 1.6, 2, yaw)), ["a"])
    assert (picture[150, front] != 100).any()
    assert (picture[150, back] == 100).all()
    assert (GREY == 100).all()


def test_boxes_behind_or_around_the_camera_are_drawn_only_where_they_show():
    assert np.array_equal(draw_on_image(GREY, CAMERA, found((-9, 0, 0, 4, 2, 2, 0)), ["a"]), GREY)
    picture = draw_on_image(GREY, CAMERA, found((0, -2, 0, 20, 2, 2, np.pi)), ["a"])
    assert (picture[100:200, 200:] != 100).any()
    assert (picture[100:200, :200] == 100).all()
