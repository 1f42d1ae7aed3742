import json

import numpy as np
import pytest

from surefoot import InputError
from surefoot.data import open_dataset
from tests.data.lidar.trees import (
    CALIBRATION,
    CAR,
    PLAIN_CAR,
    checked,
    cloud,
    kitti_frame,
    plain_frame,
    problems,
    write,
)
from tests.data.trees import check_any


def test_every_fault_is_named_with_its_file(tmp_path):
    for name in "012345":
        kitti_frame(tmp_path, name)
    write(tmp_path / "calib/1.txt", CALIBRATION.replace(" -1.0", ""))
    write(tmp_path / "velodyne/2.bin", cloud().tobytes()[:-2])
    write(tmp_path / "label_2/3.txt", CAR.replace("1.6", "-1"))
    write(tmp_path / "image_2/4.png", "")
    (tmp_path / "calib/5.txt").unlink()
    kitti_frame(tmp_path, "6", None)
    write(tmp_path / "label_2/0.txt", f"{CAR}\n{CAR.replace('9.0', '49.0')}")
    assert [problem.split(", but")[0] for problem in sorted(problems(tmp_path, "error"))] == [
        "1.txt: line 4: Tr_velo_to_cam has 11 numbers",
        "2.bin: has the wrong width or length: 638 bytes are not whole points of 4 float32 values",
        "3.txt: line 1: the 'Car' box has a side of -1",
        "4.png: is empty",
        "5.bin: has no calibration file",
        "6.bin: has no label file",
    ]
    assert problems(tmp_path, "warning") == ["0.txt: line 2: the 'Car' box, 50 m away, holds no points"]
    with pytest.raises(InputError, match="has 6 errors"):
        open_dataset(tmp_path)


def test_a_dataset_with_no_readable_frame_still_gets_a_report(tmp_path):
    write(kitti_frame(tmp_path) / "calib/000000.txt", "")
    report = check_any(tmp_path)
    assert (len(report.errors), report.summary()) == (1, "0 train frames, typically 0 points; 0 objects")


def test_frames_without_objects_or_points_are_not_errors(tmp_path):
    kitti_frame(tmp_path, "full")
    kitti_frame(tmp_path, "no objects", "")
    kitti_frame(tmp_path, "no points", "", cloud(0))
    kitti_frame(tmp_path, "behind", "", cloud(centre=(-9, 0, 0)))
    assert len(open_dataset(tmp_path).split("train")) == 4
    assert problems(tmp_path, "warning") == [
        "behind.bin: the camera sees none of its 40 points",
        "no points.bin: has no points",
    ]


@pytest.mark.parametrize(
    ("points", "warning"),
    [
        (np.vstack([cloud(), [np.nan, 0, 0, 0]]), "not finite are dropped from b.npy"),
        (cloud() * [1, 1, 1, 255], "intensities end at 1 in a.npy, but are far larger in b.npy"),
        (cloud() * [1000, 1000, 1000, 1], "more than 1,000 from the origin: b.npy"),
    ],
)
def test_odd_scans_get_a_warning(tmp_path, points, warning):
    plain_frame(plain_frame(tmp_path), "b", "", points)
    (found,) = problems(tmp_path, "warning")
    assert warning in found
    assert len(open_dataset(tmp_path).split("train")[1].points) == 40


def test_boxes_in_another_frame_of_reference_are_an_error(tmp_path):
    plain_frame(tmp_path, labels="\n".join(PLAIN_CAR.replace("10 2 -1", f"-2 1 {z}") for z in range(10, 22)))
    assert problems(tmp_path, "error") == [f"{tmp_path.name}: 12 of 12 boxes hold no points"]
    assert problems(tmp_path, "warning")[-1].endswith("likewise 2 more")


def test_the_report_describes_the_training_frames(tmp_path):
    plain_frame(tmp_path / "train", "a", f"{PLAIN_CAR}\n10 2 -1 2 1 0.5 0 car\n10 2 -1 1 1 1 0 cone")
    plain_frame(tmp_path / "val", "b", "")
    report = json.loads(json.dumps(check_any(tmp_path).to_json(), allow_nan=False))
    assert report["class_objects"] == {"train": [2, 1], "val": [0, 0]}
    assert (report["class_sizes"], report["class_bottoms"]) == ([[3, 1.3, 1], [1, 1, 1]], [-1.5, -1.5])
    assert report["point_range"] == [9, 0, -1.75, 11, 4, -0.25]
    assert (report["most_points"], report["most_objects"], report["empty_frames"]["val"]) == (40, 3, 1)


def test_a_second_check_reads_only_what_changed(tmp_path):
    kitti_frame(tmp_path)
    assert [checked(tmp_path).report.cached for _ in range(2)] == [False, True]
    write(tmp_path / "calib/000000.txt", CALIBRATION.replace("-1.0", "-5.0"))
    assert checked(tmp_path).report.empty_boxes == {"train": 1}


def test_the_real_sample(sample_data):
    report = check_any(sample_data("kitti"))
    assert report.frames == {"train": 11, "val": 9}
    totals = dict(zip(report.classes, np.sum(list(report.class_objects.values()), 0), strict=True))
    assert totals == {"Car": 64, "Pedestrian": 29, "Cyclist": 13, "Van": 2, "Truck": 3, "Tram": 1, "Misc": 2}
    (finding,) = report.findings
    assert (finding.file.name, "'Tram'" in finding.problem) == ("000016.txt", True)
