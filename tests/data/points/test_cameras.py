"""Each format's cameras put its points on the right pixels."""

import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

from surefoot._demo import points as synthetic
from surefoot.data import read_image
from surefoot.data._formats.kitti360 import read_camera
from surefoot.data._io.calibration import KeyedFile, read_poses
from surefoot.data._points.photos import PhotoChoice
from surefoot.data._points.voxels import _changing_pixels, compared
from tests.data.points import trees
from tests.data.points.fixtures import checked, prepare


def agreement(scene, table, ids):
    """For each image, the share of its views whose pixel has the colour of the voxel's class."""
    _, voxels, views = prepare(scene, table)
    owners = views.of(np.arange(len(voxels)))[0]
    hues = synthetic._COLOURS / synthetic._COLOURS.sum(1, keepdims=True)
    shares = []
    for index, photo in enumerate(scene.photos):
        own = views.images == index
        assert own.sum() > 50
        colours = cv2.blur(read_image(photo.path), (2, 1))[tuple(views.pixels[own].T[::-1])] + 1.0
        found = np.square((colours / colours.sum(1, keepdims=True))[:, None] - hues).sum(2).argmin(1)
        shares.append((table.labels(ids[found], scene.source) == voxels.labels[owners[own]]).mean())
    return shares


def first_scene(root, **choice):
    dataset = checked(root, choice=PhotoChoice(**choice))
    report = dataset.report
    report.raise_for_errors()
    return dataset.split("train")[0], dataset.table


@pytest.mark.parametrize("camera", [0, 1, 2])
@pytest.mark.parametrize("missing", ["poses.txt", "cam0_to_world.txt"])
def test_kitti360(windows, copy_of, camera, missing):
    root = copy_of(windows)
    (root / "data_poses" / trees.DRIVE / missing).unlink()
    scene, table = first_scene(root, cameras=(camera,))
    assert [photo.frame for photo in scene.photos] == [0, 5, 11, 16, 21]
    assert min(agreement(scene, table, trees.KITTI360_IDS)) > 0.8


def test_semantickitti_with_neighbouring_frames(sequences):
    scene, table = first_scene(sequences, frame_step=1)
    assert [photo.frame for photo in scene.photos] == [0, 5, 7]
    assert min(agreement(scene, table, trees.SEMANTICKITTI_IDS)) > 0.8


def test_a_plain_folder_with_all_three_lenses(yards):
    scene, table = first_scene(yards)
    assert [photo.lens for photo in scene.photos] == list(synthetic.LENSES)
    assert min(agreement(scene, table, np.arange(6))) > 0.8


@pytest.mark.parametrize(
    ("choice", "frames"),
    [({}, [[0, 5], [0, 5], [0, 7]]), ({"frame_reach": 2, "frame_step": 2}, [[0], [5, 7], [5, 7]])],
)
def test_a_scan_has_its_own_image_and_spaced_neighbours(sequences, choice, frames):
    scenes = checked(sequences, choice=PhotoChoice(**choice)).split("train")
    assert [[photo.frame for photo in scene.photos] for scene in scenes] == frames


def test_the_rim_of_a_fisheye_is_masked(windows):
    (paths,) = compared(first_scene(windows, cameras=(0, 2))[0].photos).values()
    mask = _changing_pixels(paths)
    assert not mask[0, 0]
    assert mask[14:42, 14:42].all()


def likeness(scene):
    """How well the brightness of a voxel in one image foretells its brightness in the other."""
    _, voxels, views = prepare(scene, voxel_size=0.05, max_range=30)
    owners, shades = views.of(np.arange(len(voxels)))[0], np.full((2, len(voxels)), np.nan)
    for index, photo in enumerate(scene.photos):
        grey = cv2.GaussianBlur(read_image(photo.path).mean(2), (0, 0), 1.5 * (1 + index))
        own = views.images == index
        shades[index, owners[own]] = grey[tuple(views.pixels[own].T[::-1])]
    both = shades[:, np.isfinite(shades).all(0)]
    assert both.shape[1] > 3000
    return np.corrcoef(both)[0, 1]


def test_real_kitti360_scans_line_up_with_their_images(sample_data, tmp_path):
    """Frame 3005's scan is made a window. Its points look alike in two images, unless it is moved."""
    real, drive = sample_data("kitti360"), trees.TEST_DRIVE
    for name in ("calibration", "data_poses", "data_2d_raw"):
        shutil.copytree(real / name, tmp_path / name, copy_function=shutil.copyfile)
    to_scanner = np.eye(4)
    to_scanner[:3] = np.loadtxt(real / "calibration/calib_cam_to_velo.txt").reshape(3, 4)
    rectify = KeyedFile(real / "calibration/perspective.txt", "").rotation("R_rect_00")
    camera = read_poses(real / f"data_poses/{drive}/cam0_to_world.txt", numbered=True)[3005]
    pose = camera @ rectify @ np.linalg.inv(to_scanner)
    points = np.fromfile(real / f"data_3d_raw/{drive}/velodyne_points/data/0000003005.bin", "<f4")
    points = points.reshape(-1, 4)[:, :3] @ pose[:3, :3].T + pose[:3, 3]
    window = tmp_path / f"data_3d_semantics/train/{drive}/static/0000003000_0000003005.ply"
    trees.write_window(window, points, np.full(len(points), 7))

    scene = first_scene(tmp_path)[0]
    assert [photo.frame for photo in scene.photos] == [3000, 3005]
    aligned = likeness(scene)
    assert aligned > 0.98
    for way in 0.3 * camera[:3, :2].T:  # To the camera's side, and up or down.
        for sign in (-1, 1):
            assert likeness(replace(scene, pose=trees.motion((0, 0, 0), sign * way))) < aligned


def test_the_real_fisheye_calibration(sample_data):
    lens, pose = read_camera(sample_data("kitti360"), 3)
    assert lens.size == (1400, 1400)
    expected = [1485.4389, 1484.9477, 698.8832, 698.1454, 2.5535, 0.0494, 4.5068]
    np.testing.assert_allclose(lens.values, expected, atol=1e-4)
    np.testing.assert_allclose(pose[:3, 3], [0.7017, 0.7464, -1.0752], atol=1e-4)
