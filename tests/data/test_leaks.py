"""Samples that are in two splits."""

import shutil

import numpy as np
import pytest

from surefoot.data import open_dataset
from tests.data.rotated.trees import SHIP_IN_YOLO, SIZE, coco, labelled, picture, write
from tests.data.tasks import FOLDERS, TASKS, add_sample, arrays
from tests.data.test_samples import Made, checked
from tests.data.trees import check_any, save
from tests.data.trees import open_dataset as check_masks


def leaks(report):
    assert report.ok
    return [one.problem.partition(", such as")[0] for one in report.warnings if "are also in" in one.problem]


def leak(task, count="1 of 2", split="val", first="train"):
    noun = {"lidar": "scans", "points": "clouds"}.get(task, "images")
    return f"{count} {split} {noun} are also in {first}"


def two_splits(task, root):
    for number in range(4):
        add_sample(task, root, number, ("train", "val")[number // 2])
    return root


@pytest.mark.parametrize("task", TASKS)
def test_a_copy_under_another_name_and_with_other_labels(task, tmp_path):
    assert leaks(check_any(two_splits(task, tmp_path))) == []
    copy = add_sample(task, tmp_path, 3, "val", content=0, shifted=True)
    add_sample(task, tmp_path, 4, "test", content=2)
    first, second = check_any(tmp_path), open_dataset(tmp_path).report
    assert leaks(first) == [leak(task), leak(task, "1 of 1", "test", "val")]
    assert (second.cached, second.findings) == (True, first.findings)
    folder = FOLDERS[task][0]
    assert f"{folder}/val/{copy.name} ({folder}/train/0{copy.suffix} there)" in first.warnings[0].problem


@pytest.mark.parametrize("task", TASKS)
def test_val_as_a_link_to_train(task, tmp_path):
    for number in range(2):
        add_sample(task, tmp_path, number, "train")
    for folder in FOLDERS[task]:
        (tmp_path / folder / "val").symlink_to("train")
    assert leaks(check_any(tmp_path)) == [leak(task, "2 of 2")]


@pytest.mark.parametrize("task", TASKS)
def test_a_name_in_two_lists(task, tmp_path):
    for number in range(3):
        add_sample(task, tmp_path, number)
    write(tmp_path / "train.txt", "0\n1")
    write(tmp_path / "val.txt", "1\n2")
    assert leaks(check_any(tmp_path)) == [leak(task)]


@pytest.mark.parametrize("task", TASKS)
def test_samples_given_in_python(task):
    train = [arrays(task, 0), arrays(task, 1)]
    for contents, expected in (((2, 3), []), ((2, 1), [leak(task)])):
        val = Made(lambda count, own=contents: arrays(task, own[count], shifted=True), 2)
        assert leaks(checked({"train": train, "val": val}, task).report) == expected
    val = [arrays(task, 1), arrays(task, 2)]
    assert leaks(checked({"train": train, "val": val}, task, only="val").report) == [leak(task)]


def test_checking_only_val_still_compares_it_with_train(tmp_path):
    add_sample("segmentation", two_splits("segmentation", tmp_path), 3, "val", content=1)
    assert leaks(check_masks(tmp_path, only="val").report) == [leak("segmentation")]


@pytest.mark.parametrize(
    "val", ["images/train", "./images/train/", "[/x/images/train]", r"C:\x\images\train"]
)
def test_a_yolo_file_that_validates_on_the_training_folder(tmp_path, val):
    labelled(tmp_path, SHIP_IN_YOLO, images="images/train", labels="labels/train")
    write(tmp_path / "data.yaml", f"train: images/train\nval: {val}\nnames: [ship]")
    assert leaks(check_any(tmp_path)) == [leak("rotated", "1 of 1")]


def test_two_coco_files_that_name_one_image(tmp_path):
    picture(tmp_path / "images/a.png")
    for split in ("trainval", "val"):
        write(tmp_path / f"annotations/{split}.json", coco())
    assert leaks(check_any(tmp_path)) == [leak("rotated", "1 of 1")]


def test_trainval_holds_val_even_as_tiles(tmp_path):
    for name in ("trainval/a__1__0___0", "trainval/b__1__0___0", "val/b", "val/a__2"):
        split, stem = name.split("/")
        labelled(tmp_path / split, name=stem)
    assert leaks(check_any(tmp_path)) == [leak("rotated")]
    shutil.move(tmp_path / "trainval", tmp_path / "train")
    assert check_any(tmp_path).findings == ()


def test_files_that_differ_only_near_their_end_and_empty_scans_are_no_leak(tmp_path):
    for shade, split in enumerate(("train", "val")):
        image = np.zeros((*SIZE, 3), np.uint8)
        image[-1, -1] = shade
        save(add_sample("rotated", tmp_path / "tiles", 0, split), image, compress_level=0)
        np.save(add_sample("lidar", tmp_path / "scans", shade, split), np.empty((0, 4)))
    assert leaks(check_any(tmp_path / "tiles")) == leaks(check_any(tmp_path / "scans")) == []
