import numpy as np
import pytest

from surefoot._tasks.drawing import class_colour, draw_boxes
from surefoot._tasks.image_detection import view_corner
from surefoot.data._rotated.dataset import BoxSample

GREY = np.full((300, 400, 3), 100, np.uint8)
SQUARE = np.array([[100.5, 100.5], [120.5, 100.5], [120.5, 120.5], [100.5, 120.5]])


def changed(picture):
    return (picture != 100).any(2)


@pytest.mark.parametrize("zoom", [1, 3])
def test_a_box_is_outlined_where_it_lies_and_tagged_above(zoom):
    picture = draw_boxes(
        GREY, SQUARE[None], np.array([1]), ["a", "Kran ü"], np.array([0.9]), long_side=400 * zoom
    )
    assert picture.shape == (300 * zoom, 400 * zoom, 3)
    assert picture[int(120.5 * zoom), 110 * zoom].tolist() == pytest.approx(class_colour(1), abs=30)
    assert not changed(picture)[104 * zoom : 117 * zoom, 104 * zoom : 117 * zoom].any()
    assert changed(picture)[100 * zoom - 8, 110 * zoom]
    assert not changed(picture)[:50].any()
    assert not changed(GREY).any()


def test_a_crowd_gets_a_legend_instead_of_tags():
    picture = draw_boxes(GREY, SQUARE + np.arange(50)[:, None, None], np.zeros(50, int), ["ship"])
    assert changed(picture)[:15, :40].all()
    assert not changed(picture)[40:96].any()


def test_no_boxes_and_far_boxes_leave_the_scene_alone():
    assert np.array_equal(draw_boxes(GREY, np.empty((0, 4, 2)), np.empty(0, int), ["ship"]), GREY)
    assert not changed(draw_boxes(GREY, SQUARE[None] + 1e12, np.array([0]), ["ship"]))[:250].any()


def test_dotas_classes_have_different_colours():
    colours = np.array([class_colour(label) for label in range(18)])
    assert np.sort(np.abs(colours[:, None] - colours).sum(2))[:, 1].min() > 30


@pytest.mark.parametrize(("shift", "corner"), [((0, 0), [0, 0]), ((3000, 4850), [2610, 4000])])
def test_the_report_shows_the_part_of_a_large_image_that_has_objects(shift, corner, tmp_path):
    sample = BoxSample(
        "large", tmp_path, (5000, 8000), SQUARE[None] + shift, np.array([0]), np.array([False])
    )
    assert view_corner(sample, 1000).tolist() == corner
