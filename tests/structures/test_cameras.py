import math
import pickle

import cv2
import numpy as np
import pytest
import torch

from surefoot import InputError
from surefoot.structures import Camera, map_views

FAR_AWAY = np.array([[0, 0, 1, 3e5], [-1, 0, 0, 5e6], [0, -1, 0, 100.0]])  # Looking along x, with z up.


def pinhole(to_world=FAR_AWAY, **options):
    return Camera.pinhole(100, 90, 40, 30, size=(60, 80), to_world=to_world, **options)


def test_a_pinhole_projects_as_opencv_does_thousands_of_kilometres_out(device):
    local = np.random.default_rng(0).uniform([-1, -1, 4], [1, 1, 9], (20, 3))
    matrix = np.array([[100.0, 0, 40], [0, 90, 30], [0, 0, 1]])
    expected = cv2.projectPoints(local, np.zeros(3), np.zeros(3), matrix, None)[0][:, 0]
    points = torch.from_numpy(local @ FAR_AWAY[:, :3].T + FAR_AWAY[:, 3]).to(device)
    pixels, distance, inside = pickle.loads(pickle.dumps(pinhole())).project(points)
    np.testing.assert_allclose(pixels.cpu(), expected, atol=1e-6)
    np.testing.assert_allclose(distance.cpu(), np.linalg.norm(local, axis=1))
    assert inside.all()


def test_a_fisheye_is_opencvs_pinhole_seen_from_behind_the_unit_sphere():
    rays = np.random.default_rng(0).normal(size=(20, 3))
    on_sphere = rays / np.linalg.norm(rays, axis=1, keepdims=True)
    matrix, distortion = np.array([[1336.0, 0, 717], [0, 1335, 705], [0, 0, 1]]), np.array([0.02, 1.6, 0, 0])
    expected = cv2.projectPoints(on_sphere, np.zeros(3), np.array([0, 0, 2.2]), matrix, distortion)[0][:, 0]
    camera = Camera.fisheye(1336, 1335, 717, 705, 2.2, 0.02, 1.6, size=(1500, 1500), to_world=np.eye(4))
    pixels, _, inside = camera.project(torch.from_numpy(rays))
    np.testing.assert_allclose(pixels, expected)
    assert inside.tolist() == (rays[:, 2] > 0).tolist()


def test_a_panorama_has_x_in_the_middle_y_to_the_left_and_z_at_the_top():
    camera = Camera.equirectangular(size=(51, 101), to_world=torch.eye(4))
    pixels, _, inside = camera.project(torch.tensor([[2.0, 0, 0], [0, 2, 0], [0, 0, 2], [0, 0, 0]]))
    assert pixels[:3].tolist() == [[50, 25], [25, 25], [50, 0]]
    assert inside.tolist() == [True, True, True, False]


def test_points_behind_beside_masked_or_not_finite_are_not_inside():
    mask = torch.ones(60, 80, dtype=torch.bool)
    mask[30, 50] = False
    points = [[-0.404, 0, 1], [-0.406, 0, 1], [0.396, 0, 1], [0, 0, -1], [0.1, 0, 1], [math.nan, 0, 1]]
    assert pinhole(np.eye(4), mask=mask).project(torch.tensor(points))[2].tolist() == [True] + [False] * 5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pinhole(np.eye(3)), r"to_world is of shape \(3, 3\)"),
        (lambda: pinhole(np.diag([700, 700, 1, 1])), "without the intrinsics"),
        (lambda: pinhole(np.vstack([FAR_AWAY, [0, 0, 0, 1]]).T), "a rotation and a translation"),
        (lambda: pinhole(FAR_AWAY * math.nan), "must be finite"),
        (lambda: pinhole("pose.txt"), "a matrix of numbers"),
        (lambda: pinhole(mask=torch.ones(80, 60).bool()), r"must have shape \(60, 80\)"),
        (lambda: Camera.pinhole(0, 1, 0, 0, size=(2, 2), to_world=FAR_AWAY), "fx is 0.0"),
        (lambda: Camera.equirectangular(size=(2.5, 2), to_world=FAR_AWAY), r"size\[0\] is 2.5"),
        (lambda: Camera("fishey", (), (2, 2), FAR_AWAY), "Did you mean 'fisheye'"),
        (lambda: Camera("fisheye", (1, 1, 0, 0), (2, 2), FAR_AWAY), "xi, k1, k2"),
        (lambda: map_views(torch.ones(2, 3), pinhole()), "a list that holds only Cameras"),
        (lambda: map_views(torch.full((2, 3), math.inf), []), r"map_views: points\[0, 0\] is inf"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


def wall(distance, side):
    steps = 0.05 * torch.arange(-side, side + 1, dtype=torch.float64)
    ahead = torch.cartesian_prod(torch.tensor([distance], dtype=torch.float64), steps, steps)
    return ahead + torch.from_numpy(FAR_AWAY[:, 3])


def test_the_eight_features_of_a_wall_that_hides_another(device):
    points = torch.cat([wall(2, 6), wall(8, 6)]).to(device)
    mapping = map_views(points, [pinhole()], min_range=1, max_range=10, neighbours=8, voxel_size=0.02)
    assert mapping.counts.tolist() == [1] * 169 + [0] * 169
    middle, corner = 84, 0
    assert mapping.pixel[middle].tolist() == [40, 30]
    density = 9 * 0.02**2 / (math.pi * 2 * 0.05**2)
    assert mapping.features[middle].tolist() == pytest.approx([0.1, 0, 1, 0, 1, 0.5, density, 1], abs=1e-6)
    assert mapping.features[corner, 4].item() == pytest.approx(2 / math.hypot(2, 0.3, 0.3))


def test_mixed_cameras_keep_their_numbers_and_a_mask_lowers_openness(device):
    points, left_half = wall(2, 6).to(device), (torch.arange(80) <= 40).expand(60, 80)
    panorama = Camera.equirectangular(size=(200, 400), to_world=np.c_[np.eye(3), FAR_AWAY[:, 3]])
    cameras, done = [pinhole(), panorama, pinhole(np.eye(4)), pinhole(mask=left_half), pinhole()], []
    mapping = map_views(points, cameras, neighbours=8, voxel_size=0.02, progress=done.append)
    assert sum(done) == mapping.num_images == 5
    for image, camera in enumerate(cameras):
        own, (pixels, _, inside) = mapping.image == image, camera.project(points)
        assert torch.equal(mapping.point[own], inside.nonzero()[:, 0])
        assert ((mapping.pixel[own] - pixels[inside]).abs() <= 0.5 + 1e-6).all()
    middle = mapping.select_points(torch.tensor([84], device=device))
    assert middle.image.tolist() == [0, 1, 3, 4]
    assert middle.features[:, 7].tolist() == pytest.approx([1, 1, 6 / 9, 1])


@pytest.mark.parametrize(("points", "cameras"), [(0, 2), (3, 0), (1, 1), (60, 1)])
def test_nothing_one_point_and_coinciding_points_are_ordinary(points, cameras, device):
    mapping = map_views(wall(2, 0).repeat(points, 1).to(device), [pinhole()] * cameras)
    assert (mapping.num_points, mapping.num_images) == (points, cameras)
    assert mapping.num_views == min(points, cameras)
    assert mapping.features.isfinite().all()
