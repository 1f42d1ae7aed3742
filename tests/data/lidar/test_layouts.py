import shutil

import numpy as np
import pytest

from surefoot import InputError
from surefoot.data import open_dataset
from surefoot.data._inputs import find_frames
from tests.data.lidar.trees import (
    CAR,
    CAR_BOX,
    DONT_CARE,
    PLAIN_CAR,
    checked,
    cloud,
    kitti_frame,
    pcd,
    plain_frame,
    ply,
    problems,
    write,
)
from tests.data.rotated.trees import names
from tests.data.trees import check_any

BEHIND = cloud(centre=(-10, 0, 0))


def download(root):
    for name in ("000000", "000001"):
        kitti_frame(root / "training", name, f"{DONT_CARE}\n{CAR}", np.vstack([cloud(), BEHIND]))
        kitti_frame(root / "testing", name, None)
    for split, text in {"train": "000001", "val": "000000\r\n", "test": "000000\n000001\n"}.items():
        write(root / "ImageSets" / f"{split}.txt", text)
    write(root / "training/velodyne/._000000.bin", "litter")
    return root


@pytest.mark.parametrize("given", ["..", ".", "training", "training/velodyne", "testing", "ImageSets"])
def test_kitti_as_downloaded_from_any_folder_near_it(tmp_path, given):
    dataset = checked(download(tmp_path / "données KITTI") / given)
    report = dataset.report
    assert (report.format, report.ok, report.unlabelled_frames) == ("kitti", True, 2)
    assert names(dataset) == {"train": ["000001"], "val": ["000000"]}
    (frame,) = dataset.split("val")
    assert (dataset.classes, frame.objects.names) == (("Car",), ("DontCare", "Car"))
    assert (frame.camera.size, frame.box_points.tolist()) == ((360, 1200), [40])
    np.testing.assert_allclose(frame.boxes, [CAR_BOX])
    np.testing.assert_array_equal(frame.points, cloud())


def test_kitti_with_each_archive_in_its_own_folder(tmp_path):
    made = kitti_frame(tmp_path / "made")
    for folder in list(made.iterdir()):
        shutil.move(folder, tmp_path / f"kitti/data_object_{folder.name}/training/{folder.name}")
    (frame,) = open_dataset(tmp_path / "kitti").split("train")
    assert frame.camera.size == find_frames([frame.source])[0].camera.size == (360, 1200)


def test_a_reduced_scan_is_preferred_frame_by_frame(tmp_path):
    for name, scans in [("0", "velodyne"), ("1", "velodyne"), ("1", "velodyne_reduced")]:
        kitti_frame(tmp_path, name, scans=scans)
    frames = open_dataset(tmp_path).split("train")
    assert [frame.source.parent.name for frame in frames] == ["velodyne", "velodyne_reduced"]
    write(tmp_path / "velodyne/1.bin", cloud().tobytes()[:-2])
    (warning,) = problems(tmp_path, "warning")
    assert warning.startswith("1.bin: has the wrong width")


def test_kitti_without_lists_or_images(tmp_path):
    for number in range(10):
        kitti_frame(tmp_path / "training", f"{number:06d}", points=cloud(seed=number), image=None)
    dataset = checked(tmp_path)
    report = dataset.report
    assert report.frames == {"train": 9, "val": 1}
    assert dataset.split("val")[0].camera.size == (375, 1242)
    held_out, no_images = (finding.problem for finding in report.warnings)
    assert "1 of 10 frames are held out" in held_out
    assert "no image in image_2" in no_images
    assert len(dataset.split("trainval")) == 10


@pytest.mark.parametrize("folder", ["calib", "velodyne", "label_2"])
def test_a_missing_archive_is_named(tmp_path, folder):
    shutil.rmtree(kitti_frame(tmp_path / "training") / folder)
    with pytest.raises(InputError, match=rf"has no {folder} folder\s+.*data_object_{folder}\.zip"):
        open_dataset(tmp_path)


def test_lists_decide_which_frames_are_needed(tmp_path):
    kitti_frame(download(tmp_path) / "training", "000002", None)
    assert problems(tmp_path, "error") == []
    write(tmp_path / "ImageSets/val.txt", "000000\n000002")
    assert problems(tmp_path, "error") == ["val.txt: line 2: '000002' names no labelled scan"]


@pytest.mark.parametrize(
    ("clouds", "boxes"),
    [("{}/points", "{}/labels"), ("Clouds/{}", "Labels/{}"), ("{}", "{}"), ("{}/velodyne", "{}/boxes")],
)
def test_a_plain_folder_with_splits(tmp_path, clouds, boxes):
    for split in ("train", "val"):
        plain_frame(tmp_path / "data", split + "0", clouds=clouds.format(split), boxes=boxes.format(split))
    for given in (tmp_path, tmp_path / "data", tmp_path / "data" / clouds.format("train")):
        assert names(open_dataset(given)) == {"train": ["train0"], "val": ["val0"]}
        assert check_any(given).format == "clouds"


@pytest.mark.parametrize(("clouds", "boxes"), [("points", "labels"), (".", "."), (".", "labels")])
def test_a_flat_folder_of_mixed_files(tmp_path, clouds, boxes):
    points = np.vstack([cloud(), BEHIND])
    for name, content in {"a.bin": points.tobytes(), "b.PLY": ply(points), "c.pcd": pcd(points)}.items():
        write(tmp_path / clouds / name, content)
        write(tmp_path / boxes / f"{name[0]}.txt", PLAIN_CAR)
    write(tmp_path / "val.txt", "elsewhere/b.ply")
    dataset = open_dataset(tmp_path)
    assert names(dataset) == {"train": ["a", "c"], "val": ["b"]}
    for frame in dataset.split("trainval"):
        np.testing.assert_array_equal(frame.points, points)


def test_sequences_may_share_names_and_images_do_not_make_it_yolo(tmp_path):
    for name in ("day/0", "night/0"):
        plain_frame(tmp_path, name)
        write(tmp_path / "images" / f"{name}.png", "")
    assert check_any(tmp_path).format == "clouds"
    assert names(open_dataset(tmp_path)) == {"train": ["day/0", "night/0"]}


def test_labels_for_each_point_are_not_taken_for_boxes(tmp_path):
    write(tmp_path / "velodyne/0.bin", cloud().tobytes())
    write(tmp_path / "labels/0.label", bytes(160))
    with pytest.raises(InputError, match="suits the points task"):
        checked(tmp_path)


def test_classes_are_named_ordered_and_chosen(tmp_path):
    kitti_frame(tmp_path, labels="\n".join(CAR.replace("Car", name) for name in ("van", "Cyclist", "CAR")))
    dataset = open_dataset(tmp_path)
    assert (dataset.classes, dataset.choose_classes()) == (("Car", "Cyclist", "Van"), ("Car", "Cyclist"))
    assert dataset.choose_classes(["VAN"]) == ("Van",)
    chosen = dataset._with_classes(["cyclist", "Pedestrian"])
    assert chosen.split("train")[0].labels.tolist() == [-1, 0, -1]
    assert chosen._with_classes(["Pedestrian", "Cyclist"]).split("train")[0].labels.tolist() == [-1, 1, -1]
    with pytest.raises(InputError, match="Did you mean 'Car'"):
        dataset.choose_classes(["cars"])
    with pytest.raises(InputError, match="has none of the model's classes"):
        dataset._with_classes(["cone"])


def test_a_class_list_names_numbers_and_refuses_others(tmp_path):
    plain_frame(tmp_path, labels=f"{PLAIN_CAR.replace('Car', '0')}\n{PLAIN_CAR}")
    write(tmp_path / "classes.txt", "cone\ncar\n")
    dataset = open_dataset(tmp_path)
    assert (dataset.classes, dataset.split("train")[0].labels.tolist()) == (("cone", "car"), [0, 1])
    plain_frame(tmp_path, "b", PLAIN_CAR.replace("Car", "2"))
    assert problems(tmp_path, "error") == ["b.txt: line 1: the class '2' is not in classes.txt"]


@pytest.mark.parametrize("given", ["testing", "testing/velodyne", "testing/velodyne/000000.bin"])
def test_scans_to_predict_on_come_with_their_cameras(tmp_path, given):
    frame, *others = find_frames([download(tmp_path) / given])
    assert len(others) == (0 if given.endswith(".bin") else 1)
    assert (frame.camera.size, frame.image_file) == ((360, 1200), tmp_path / "testing/image_2/000000.png")


def test_other_scans_to_predict_on(tmp_path):
    (frame,) = find_frames([plain_frame(tmp_path / "plain"), tmp_path / "plain/points/a.npy"])
    assert (frame.name, frame.camera) == ("a", None)
    (download(tmp_path / "kitti") / "testing/calib/000001.txt").unlink()
    refusals = {
        "kitti": "several splits",
        "kitti/testing": "000001.bin: has no calibration file",
        "plain/labels": "holds no point cloud",
        "plain/labels/a.txt": "is not 8 numbers",
        "absent": "does not exist",
    }
    for given, problem in refusals.items():
        with pytest.raises(InputError, match=problem):
            _ = [frame.points for frame in find_frames([tmp_path / given])]


def test_a_scan_called_test_has_its_labels(tmp_path):
    for name in ("a", "test"):
        plain_frame(tmp_path, name)
    assert [len(frame.boxes) for frame in open_dataset(tmp_path).split("train")] == [1, 1]
