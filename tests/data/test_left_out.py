"""No folder of labelled samples is dropped without a word."""

import shutil

import numpy as np
import pytest

from tests.data import trees
from tests.data.lidar.trees import kitti_frame, plain_frame
from tests.data.points.trees import write_window
from tests.data.rotated.trees import SHIP, SHIP_IN_YOLO, coco, labelled, picture, write
from tests.data.tasks import FOLDERS, TASKS, add_sample
from tests.data.trees import check_any


def left_out(root):
    report = check_any(root)
    assert report.ok
    return [
        one.problem.partition("left out: ")[2] for one in report.warnings if "no split are" in one.problem
    ]


@pytest.mark.parametrize("task", ["segmentation", "rotated", "lidar"])
def test_mmrotates_test_all_is_the_test_split(task, tmp_path):
    for number, split in [(0, "train"), (1, "test/all"), (2, "test/all"), (1, "test/inshore")]:
        add_sample(task, tmp_path, number, split, split_first=True)
    report = check_any(tmp_path)
    assert (report.frames if task == "lidar" else report.images) == {"train": 1, "test": 2}
    assert left_out(tmp_path) == []
    add_sample(task, tmp_path, 3, "test/offshore", split_first=True)
    assert left_out(tmp_path) == [f"test/offshore/{FOLDERS[task][0]} (1)"]


def test_test_all_in_coco_files(tmp_path):
    for split in ("train", "test/all", "test/inshore"):
        picture(tmp_path / split / "images/a.png")
        write(tmp_path / split / f"{split.partition('/')[0]}.json", coco())
    report = check_any(tmp_path)
    assert (report.images, report.findings) == ({"train": 1, "test": 1}, ())
    shutil.move(tmp_path / "test/all", tmp_path / "extra")
    assert left_out(tmp_path) == ["extra/test.json, test/inshore/test.json"]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("other", "split_first"), [("trainval", True), ("val2", False), ("test/a", True)])
def test_a_folder_that_is_no_split_is_named(task, other, split_first, tmp_path):
    add_sample(task, tmp_path, 0, "train", split_first=split_first and task != "points")
    add_sample(task, tmp_path, 1, other, split_first=split_first)
    own = FOLDERS[task][0]
    assert left_out(tmp_path)[0] == (f"{other}/{own} (1)" if split_first else f"{own}/{other} (1)")


def test_a_split_that_the_yolo_file_does_not_name(tmp_path):
    for split in ("train", "val"):
        labelled(tmp_path, SHIP_IN_YOLO, images=f"images/{split}", labels=f"labels/{split}")
    write(tmp_path / "data.yaml", "train: images/train\nnames: [ship]")
    assert left_out(tmp_path) == ["images/val (1)"]


def test_the_datasets_around_a_yolo_files_splits_are_not_named(tmp_path):
    for name in "abc":
        labelled(tmp_path / name, SHIP_IN_YOLO, name, labels="labels")
    assert left_out(write(tmp_path / "data.yaml", "train: a/images\nval: b/images\nnames: [ship]")) == []


def test_other_layouts_of_a_folder_that_is_no_split(tmp_path):
    camvid, cityscapes = trees.camvid(tmp_path / "camvid"), trees.cityscapes(tmp_path / "cityscapes")
    trees.pair(camvid / "night/a.png", camvid / "nightannot/a_L.png", [0, 1])
    shutil.copytree(cityscapes / "gtFine/val", cityscapes / "gtFine/rain")
    plain_frame(plain_frame(tmp_path / "clouds", clouds="train", boxes="train"), "b", clouds="x", boxes="x")
    found = [left_out(tmp_path / name) for name in ("camvid", "cityscapes", "clouds")]
    assert found == [["night (1)"], ["gtFine/rain"], ["x (1)"]]


@pytest.mark.parametrize(
    ("image", "mask", "folder"),
    [
        ("{}/a{}.png", "{}/a{}_mask.png", "extra"),
        ("{}/JPEGImages/a{}.png", "{}/SegmentationClass/a{}.png", "extra/JPEGImages"),
        ("JPEGImages/{}/a{}.png", "SegmentationClass/{}/a{}.png", "JPEGImages/extra"),
    ],
)
def test_exported_masks_in_a_folder_that_is_no_split(tmp_path, image, mask, folder):
    for split in ("train", "val", "extra"):
        trees.pair(tmp_path / image.format(split, split), tmp_path / mask.format(split, split), [0, 1])
    assert left_out(tmp_path) == [f"{folder} (1)"]


def test_clouds_that_hold_their_own_labels(tmp_path):
    add_sample("points", tmp_path, 0)
    write_window(tmp_path / "raw/clouds/a.ply", np.eye(3))
    write_window(tmp_path / "val/clouds/a.ply", np.eye(3), np.ones(3, int))
    assert left_out(tmp_path) == ["val/clouds (1)"]


def test_unlabelled_samples_other_versions_and_predictions_are_not_named(tmp_path):
    kitti_frame(kitti_frame(tmp_path / "kitti/training").parent / "testing", labels=None)
    dota = labelled(tmp_path / "dota", images="images/train", labels="labelTxt/train")
    write(dota / "labelTxt-v1.5/train/a.txt", SHIP)
    picture(dota / "images/test/a.png")
    masks = trees.flat(tmp_path / "masks", [0, 1])
    trees.pair(masks / "out/overlays/b.jpg", masks / "out/masks/b.png", [0, 1])
    assert [left_out(tmp_path / name) for name in ("kitti", "dota", "masks")] == [[], [], []]
