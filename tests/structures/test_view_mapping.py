from dataclasses import replace

import pytest
import torch

from surefoot import InputError
from surefoot.structures import ViewMapping


@pytest.fixture
def mapping(device):
    """Four points in three images. View `v` is at pixel `(10 v, v)`, and its features are all `v`."""
    views = torch.arange(5.0)[:, None]
    indptr, image = torch.tensor([0, 2, 2, 3, 5]), torch.tensor([0, 2, 1, 0, 1])
    return ViewMapping(indptr, image, views * torch.tensor([10, 1]), views.repeat(1, 8), 3).to(device)


def listed(mapping):
    """Each point's `(view, image)` pairs."""
    pairs = torch.stack([mapping.features[:, 0].long(), mapping.image], dim=1)
    return [list(map(tuple, own.tolist())) for own in pairs.split(mapping.counts.tolist())]


def test_selecting_points(mapping):
    rows = mapping.indptr.new_tensor([3, 1, 3])
    assert listed(mapping.select_points(rows)) == [[(3, 0), (4, 1)], [], [(3, 0), (4, 1)]]
    assert listed(mapping.select_points(mapping.counts < 2)) == [[], [(2, 1)]]
    assert mapping.select_points(rows[:0]).indptr.tolist() == [0]
    assert mapping.point.tolist() == [0, 0, 2, 3, 3]


def test_selecting_images_renumbers_them(mapping):
    chosen = mapping.select_images(mapping.indptr.new_tensor([2, 1]))
    assert (listed(chosen), chosen.num_images) == ([[(1, 0)], [], [(2, 1)], [(4, 1)]], 2)
    assert listed(mapping.select_images(mapping.indptr[:0])) == [[]] * 4


def test_cropping_moves_pixels_and_drops_those_outside(mapping):
    cropped = mapping.crop(mapping.indptr.new_tensor([[1, 0], [20, 2], [0, 0]]), (3, 20))
    assert listed(cropped) == [[(1, 2)], [], [(2, 1)], []]
    assert cropped.pixel.tolist() == [[10, 1], [0, 0]]


def test_a_batch_counts_images_that_see_nothing(mapping, device):
    batch = ViewMapping.cat([mapping, ViewMapping.empty(1, 2, device=device), mapping])
    assert listed(batch)[3:7] == [[(3, 0), (4, 1)], [], [(0, 5), (1, 7)], []]
    assert (batch.num_points, batch.num_views, batch.num_images) == (9, 10, 8)


def test_bad_input_is_named(mapping):
    rows = mapping.indptr.new_tensor
    for call, message in (
        (
            lambda: mapping.select_points(rows([0, 4])),
            r"points\[1\] is 4, but must be at least 0 and below 4",
        ),
        (lambda: mapping.select_points(rows([1, 1]).bool()), r"must have shape \(4\)"),
        (lambda: mapping.select_images(rows([-1])), r"images\[0\] is -1"),
        (lambda: mapping.select_images(rows([1, 1])), "without repeats"),
        (lambda: replace(mapping, features=mapping.features[:, :7]), r"must have shape \(5, 8\)"),
        (lambda: replace(mapping, num_images=0), "since there are views"),
        (
            lambda: replace(mapping, indptr=rows([0, 4, 2, 3, 5])).select_points(rows([1])),
            r"indptr\[2\] is 2",
        ),
        (lambda: replace(mapping, indptr=rows([0, 9])).select_views(mapping.image > 0), r"indptr\[1\] is 9"),
        (lambda: replace(mapping, num_images=2).select_images(rows([0])), r"image\[1\] is 2"),
        (lambda: replace(mapping, num_images=1).crop(rows([[0, 0]]), (9, 9)), r"image\[1\] is 2"),
        (lambda: ViewMapping.cat([replace(mapping, num_images=2), mapping]), r"image\[1\] is 2"),
    ):
        with pytest.raises(InputError, match=message):
            call()
