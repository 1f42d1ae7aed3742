"""Label files as people have them, and what the check says of bad ones."""

import json

import numpy as np
import pytest

from surefoot import InputError
from surefoot.data import open_dataset
from tests.cli.program import surefoot
from tests.data.rotated.trees import (
    SHIP,
    SHIP_CORNERS,
    SHIP_IN_YOLO,
    labelled,
    problems,
    write,
)

TANK = "10.5 -2 40 10 40 20 10 20 storage-tank 1"


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeffimagesource:GoogleEarth\r\ngsd:null\r\n{TANK}\r\n\r\n",
        f"# a comment\n  {TANK}  ".encode("utf-16"),
        TANK.replace(" ", "\t"),
        TANK.replace(" ", ","),
        TANK.replace(" ", ", "),
        TANK.replace(".", ","),
        TANK.replace(".", ",").replace(" ", ";") + ";;\n;;;",
        '"10,5",-2,40,10,40,20,10,20,"storage tank",1',
        "1.05e1 -2.0 +40 10 40 20 10 20 Storage Tank 2",
        "10.5 -2 40 10 40 20 10 20 STORAGE_TANK 1.0",
        TANK.replace("tank", "\N{FULLWIDTH LATIN SMALL LETTER T}ank."),
    ],
)
def test_every_spelling_of_a_line_reads_the_same(tmp_path, text):
    write(labelled(tmp_path, text) / "classes.txt", "0 ship\n1 storage-tank")
    (sample,) = open_dataset(tmp_path).split("train")
    assert sample.polygons.tolist() == [[[10.5, -2], *SHIP_CORNERS[1:]]]
    assert (sample.labels.tolist(), sample.difficult.tolist(), sample.size) == ([1], [True], (50, 100))


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("10 10 40 10 40 20 ship 0", "has 8 fields"),
        ("10 10 40 10 40 20 10 ship 0", "'ship' is not a number"),
        ("10 10 40 10 40 20 10 20 0", "not a class"),
        ("10 10 40 10 40 20 10 20 30 ship 0", "not a class"),
        (f"{SHIP} 1", "not a class"),
        (f"{SHIP} {SHIP}", "not a class"),
        ("10 10 40 10 40 20 10 20 ship 0.9", "difficult is '0.9'"),
        ("#DIV/0! 10 40 10 40 20 10 20 ship 0", "'#DIV/0!' is not a number"),
        ("nan 10 40 10 40 20 10 20 ship 0", "'nan' is not a number"),
        ("1e99 10 40 10 40 20 10 20 ship 0", "'1e99' is not a number within"),
        ("1,040 10 40 10 40 20 10 20 ship 0", "decimals or thousands"),
    ],
)
def test_malformed_dota_line(tmp_path, line, problem):
    (error,) = problems(labelled(tmp_path, f"gsd:1\n{SHIP}\n\n{line}"), "error")
    assert error.startswith("a.txt: line 4: ") and problem in error


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("0 0.5 0.5 0.1 0.1 30", "'class cx cy w h' and an angle;"),
        ("1" + SHIP_IN_YOLO[1:], "class 1 is not one of 0..0"),
        ("0.5" + SHIP_IN_YOLO[1:], "class 0.5"),
        ("0 10 10 40 10 40 20 10 20", "40 is far outside 0..1"),
    ],
)
def test_malformed_yolo_line(tmp_path, line, problem):
    write(labelled(tmp_path, f"{SHIP_IN_YOLO}\n{line}", labels="labels") / "data.yaml", "names: [ship]")
    (error,) = problems(tmp_path, "error")
    assert error.startswith("a.txt: line 2: ") and problem in error


def test_boxes_that_cannot_be_learnt_are_named_and_left_out(tmp_path):
    lines = ["5 5 5 5 5 5 5 5", "0 0 9 9 18 18 27 27", "100 0 120 0 120 9 100 9", "10 10 40 10 10 20 40 20"]
    labelled(tmp_path, "\n".join(f"{line} ship" for line in lines))
    assert problems(tmp_path, "warning") == [
        "a.txt: line 1: the 'ship' box is degenerate (it has no area), so it is left out",
        "a.txt: line 2: the 'ship' box is degenerate (it has no area), so it is left out",
        "a.txt: line 3: the 'ship' box is outside the 100x50 image, so it is left out",
        "a.txt: line 4: the 'ship' box has edges that cross, so its corners are put in order",
    ]
    assert open_dataset(tmp_path).split("train")[0].polygons.tolist() == [SHIP_CORNERS]


def test_normalised_corners_in_dota_are_refused(tmp_path):
    (error,) = problems(labelled(tmp_path, f"{SHIP_IN_YOLO[2:]} ship 0"), "error")
    assert "as if normalised" in error


def test_a_slip_in_a_class_name_is_noticed(tmp_path):
    labelled(tmp_path, "".join(f"{x}{SHIP[2:]}\n" for x in range(20)) + SHIP.replace("ship", "shpi"))
    assert "'shpi', which may be a misspelling of 'ship'" in problems(tmp_path, "warning")[0]
    write(tmp_path / "classes.txt", "ship")
    assert problems(tmp_path, "error") == ["a.txt: line 21: the 'shpi' box is of a class that is not listed"]


def test_images_may_be_empty_but_not_all_of_them(tmp_path):
    assert problems(labelled(tmp_path, ""), "error") == [f"{tmp_path.name}: no training image has an object"]
    empty, _ = open_dataset(labelled(tmp_path, name="b")).split("train")
    assert (empty.boxes.shape, empty.boxes.dtype) == ((0, 5), np.float32)


def test_the_command_reports_and_exits_with_two(tmp_path):
    labelled(tmp_path, f"{SHIP}\n{TANK}")
    report = json.loads(surefoot("check", tmp_path, "--json").succeeded().out)
    assert (report["class_objects"], report["difficult_objects"]) == ({"train": [1, 1]}, {"train": 1})
    outcome = surefoot("check", labelled(tmp_path, "oops\n" * 1000, name="b"))
    assert outcome.code == 2 and "labelTxt/b.txt: line 1: has 1 field" in outcome.out
    assert "Errors: 11." in outcome.out


def test_an_image_called_test_has_its_labels(tmp_path):
    labelled(labelled(tmp_path, SHIP_IN_YOLO, labels="labels"), SHIP_IN_YOLO, "test", labels="labels")
    assert [len(sample.labels) for sample in open_dataset(tmp_path).split("train")] == [1, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("names:\n  0: ship\n  0: plane", "line 3: .*'0' is given twice"),
        ("nc: 2\nnames: [ship plane]", "'nc' is 2, but 'names' has 1"),
        ('names: ["\\U99999999"]', "not valid YAML"),
        ('names: ["a\\nerror: b"]', "not plain text"),
    ],
)
def test_a_description_that_could_mislead_is_refused(tmp_path, text, cause):
    write(labelled(tmp_path, SHIP_IN_YOLO, labels="labels") / "data.yaml", text)
    with pytest.raises(InputError, match=f"data.yaml: .*{cause}"):
        open_dataset(tmp_path)
