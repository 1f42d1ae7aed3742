from dataclasses import replace

import numpy as np
import pytest

from surefoot import InputError
from surefoot.data._lidar.box_text import read_boxes
from surefoot.data._lidar.geometry import read_calibration
from surefoot.data._lidar.kitti_files import read_objects, write_objects
from tests.data.lidar.trees import CALIBRATION, CAR, CAR_BOX, DONT_CARE, PLAIN_CAR, write


def labels(path):
    objects = read_objects(path)
    return objects.names, objects.values.tolist()


def boxes(path):
    found = read_boxes(path)
    return found.names, found.boxes.tolist()


def calibration(path):
    camera = read_calibration(path)
    return camera.projection.tolist(), camera.from_lidar.tolist()


CLEAN = {labels: f"{CAR}\n{DONT_CARE}\n", boxes: f"{PLAIN_CAR}\n{PLAIN_CAR}\n", calibration: CALIBRATION}
VARIANTS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "blank lines": lambda text: "\n" + text.replace("\n", " \n\n"),
    "no last newline": str.rstrip,
    "comments": lambda text: "# made by hand\n#" + text.split("\n")[0] + "\n" + text,
    "decimal commas": lambda text: text.replace(".", ","),
    "commas": lambda text: text.replace(" ", ", "),
    "spreadsheet": lambda text: text.replace(" ", ";").replace(".", ","),
    "exponents": lambda text: text.replace(" 1.6 ", " 16E-1 ").replace(" 700 ", " 7.0e+02 "),
    "titles": lambda text: " ".join("abcdefghijklmno") + "\n" + text,
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("read", CLEAN)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, read, variant):
    clean = CLEAN[read]
    assert read(write(tmp_path / "b.txt", VARIANTS[variant](clean))) == read(write(tmp_path / "a.txt", clean))


def test_the_fields_of_a_kitti_label(tmp_path):
    objects = read_objects(write(tmp_path / "a.txt", f"\n{CAR.replace('Car 0.00 0', 'CAR 0.25 2')}"))
    assert (objects.names, objects.lines, objects.scored) == (("Car",), (2,), False)
    assert [objects.truncation, objects.occlusion, objects.alpha, objects.scores] == [0.25, 2, 0.21, 1]
    assert objects.image_boxes.tolist() == [[300.5, 170, 600, 280]]
    assert (objects.sizes.tolist(), objects.locations.tolist()) == ([[1.5, 1.6, 4]], [[-2, 1.25, 9]])


@pytest.mark.parametrize("text", ["", CAR, f"{CAR} 0.000012345678\n{DONT_CARE} -3"])
def test_objects_survive_being_written(tmp_path, text):
    objects = read_objects(write(tmp_path / "a.txt", text))
    write_objects(tmp_path / "b.txt", objects)
    assert labels(tmp_path / "b.txt") == labels(tmp_path / "a.txt")
    assert read_objects(tmp_path / "b.txt").scored == objects.scored


def test_a_written_line_suits_the_official_evaluator(tmp_path):
    objects = read_objects(write(tmp_path / "a.txt", f"{CAR} 0.5"))
    write_objects(tmp_path / "b.txt", replace(objects, names=("traffic cone",)))
    fields = (tmp_path / "b.txt").read_text().split()
    assert (len(fields), fields[0], fields[2]) == (16, "traffic_cone", "0")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (PLAIN_CAR, "Car"),
        ("Car " + PLAIN_CAR.removesuffix(" Car"), "Car"),
        (PLAIN_CAR.replace("Car", "traffic cone"), "traffic cone"),
        (PLAIN_CAR.replace("Car", "2.000e+00"), "2"),
    ],
)
def test_the_class_of_a_plain_box(tmp_path, text, name):
    found = read_boxes(write(tmp_path / "a.txt", text))
    assert found.names == (name,)
    np.testing.assert_allclose(found.boxes, [CAR_BOX], rtol=1e-6)


@pytest.mark.parametrize(
    ("read", "text", "problem"),
    [
        (labels, f"{CAR}\n{CAR[:-4]}", "line 2: has 14 fields"),
        (labels, f"{CAR} 0.5\n{CAR}", "line 2: has 14 numbers, but line 1 has 15"),
        (labels, f"0 7 {CAR}", "line 1: has 17 fields"),
        (labels, CAR.replace("Car", "0"), "line 1: starts with '0'"),
        (labels, CAR.replace("9.0", "nan"), "line 1: 'nan' is not a number"),
        (labels, CAR.replace("0.00", "inf") + " 1", "line 1: 'inf' is not a number"),
        (boxes, PLAIN_CAR.removesuffix(" Car"), "line 1: has 7 fields"),
        (boxes, f"{PLAIN_CAR} 0.9", "line 1: has 9 fields"),
        (boxes, "0 " + PLAIN_CAR.removesuffix(" Car"), "line 1: the class is '-1.5707963'"),
        (boxes, PLAIN_CAR.replace("-1.5707963", "-90"), "line 1: the yaw is -90, as if in degrees"),
        (boxes, PLAIN_CAR.replace("10", "#DIV/0!"), "line 1: '#DIV/0!' is not a number"),
        (boxes, CAR, "like a KITTI label"),
        (calibration, "", "has no P2 or R0_rect or Tr_velo_to_cam"),
        (
            calibration,
            CALIBRATION.replace(" -1.0", ""),
            "line 4: Tr_velo_to_cam has 11 numbers, but needs 12",
        ),
        (calibration, CALIBRATION.replace("P2: 700", "P2: x"), "line 2: 'x' is not a number"),
        (calibration, CALIBRATION.replace("P2: 700", "P2: 0"), "line 2: P2 is not a projection"),
        (calibration, CALIBRATION.replace("rect: 1", "rect: -1"), "line 3: R0_rect does not hold a rotation"),
        (calibration, CALIBRATION + "P2: 1 0 0 0 0 1 0 0 0 0 1 0", "line 5: P2 has other values on line 2"),
        (
            calibration,
            CALIBRATION.replace("0 -1 0 0 0 0 -1 -0.5 1 0 0 -1.0", "0 0 1 1 -1 0 0 0 0 -1 0 -0.5"),
            "Is it the inverse",
        ),
    ],
)
def test_a_malformed_file_is_named_with_its_line(tmp_path, read, text, problem):
    with pytest.raises(InputError, match=problem) as caught:
        read(write(tmp_path / "a.txt", text))
    assert caught.value.source == str(tmp_path / "a.txt")
