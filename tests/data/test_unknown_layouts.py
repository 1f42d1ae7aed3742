"""What the check says of a folder that it does not know, of one that suits several tasks, and of repeats."""

import json

import pytest

from surefoot import InputError
from surefoot.data import open_dataset
from tests.cli.program import surefoot
from tests.data.rotated.trees import write
from tests.data.tasks import add_sample
from tests.data.trees import save, stripes


def tree(root, files):
    for name in files.split():
        if name.endswith((".jpg", ".png")):
            save(root / name, stripes([0, 1]))
        else:
            write(root / name, {".json": "{}", ".xml": "<a/>"}.get(name[name.rindex(".") :], "0\n"))
    return root


def refusal(root, **options):
    with pytest.raises(InputError) as error:
        open_dataset(root, **options)
    return error.value


@pytest.mark.parametrize(
    ("files", "task", "nearest", "lacking"),
    [
        ("images/a.jpg gt/a.png", None, "folder", "masks/NAME.png"),
        ("photos/a.jpg truth/a.png", None, "folder", "images/NAME.jpg"),
        ("images/a.jpg", "segmentation", "folder", "masks/NAME.png"),
        ("images/a.jpg", "rotated", "dota", "labelTxt/NAME.txt"),
        ("train/labelTxt/a.txt train/photos/a.png", None, "dota", "train/images/NAME.png"),
        ("train/labelTxt/a.txt train/photos/a.png", "points", "dota", "train/images/NAME.png"),
        ("leftImg8bit/train/x/x_0_0_leftImg8bit.png", None, "cityscapes", "gtFine/"),
        ("gtFine/train/x/x_0_0_gtFine_labelIds.png", None, "cityscapes", "leftImg8bit/"),
        ("JPEGImages/a.jpg SegmentationObject/a.png", None, "voc", "SegmentationClass/"),
    ],
)
def test_the_nearest_layout_is_named_with_what_it_lacks(tmp_path, files, task, nearest, lacking):
    error = refusal(tree(tmp_path, files), task=task)
    assert all(name in error.problem for name in files.split())
    assert error.hint.startswith(f"The nearest layout is {nearest} (") and lacking in error.hint
    assert "; or " not in error.hint


@pytest.mark.parametrize("images", ["images", "train"])
@pytest.mark.parametrize("labels", ["train/_annotations.csv", "boxes/a.txt", "ann/a.xml", "ann/a.jpg.json"])
def test_a_box_dataset_gets_no_advice_about_masks(tmp_path, images, labels):
    error = refusal(tree(tmp_path, f"{images}/a.jpg {labels}"))
    assert labels in str(error) and "mask" not in f"{error.problem} {error.hint}"


@pytest.mark.parametrize(
    ("files", "format", "words"),
    [
        ("", None, "holds no files"),
        ("data.zip README.md", None, "Unpack its archives"),
        ("a.pdf b.pdf notes.txt", None, "2 .pdf files, as a.pdf; notes.txt\n  None of that"),
        ("train/a.png", "camvid", "It lacks masks, as trainannot/NAME.png."),
    ],
)
def test_other_folders_are_described(tmp_path, files, format, words):
    assert words in str(refusal(tree(tmp_path, files), format=format))


def test_the_check_names_the_tasks_that_a_dataset_suits(tmp_path):
    tree(tmp_path, "images/train/a.jpg")
    write(tmp_path / "labels/train/a.txt", "0 0.5 0 1 0.5 0.5 1 0 0.5")
    write(tmp_path / "data.yaml", "train: images/train\nnames: [kite]")
    assert "also suits segmentation" in surefoot("check", tmp_path).succeeded().out
    for flags, tasks in [
        ([], ["rotated", "segmentation", "detection"]),
        (["--task=segmentation"], ["segmentation", "detection", "rotated"]),
    ]:
        report = json.loads(surefoot("check", tmp_path, "--json", *flags).succeeded().out)
        assert (report["task"], report["tasks"]) == (tasks[0], tasks)
    surefoot("check", tmp_path, "--task", "rotate").failed("Did you mean 'rotated'")
    surefoot("check", tmp_path, "--task", "lidar").failed("or detection or rotated task, and not")
    surefoot("check", write(tmp_path / "other.yaml", "lr: 1")).failed("does not describe a dataset")
    surefoot("check", tmp_path, "--columns", "x,y,z").failed("images have no columns")


def test_a_repeated_error_is_shown_once_and_hides_no_other(tmp_path):
    for number in range(30):
        add_sample("rotated", tmp_path, str(number))
        write(tmp_path / f"labelTxt/{number}.txt", f"1 2 3 4 5 6 7 x{number} ship 0")
    (tmp_path / "images/9.png").write_bytes(b"not a picture")
    write(tmp_path / "labelTxt/9.txt", "")
    for text in (str(refusal(tmp_path)), surefoot("check", tmp_path).out):
        assert text.count("line 1") == 1 and "28 more like this" in text and "9.png" in text
    findings = json.loads(surefoot("check", tmp_path, "--json").out)["findings"]
    assert sum(one["severity"] == "error" for one in findings) == 30


def test_cvats_own_xml_is_named(tmp_path):
    write(tree(tmp_path, "images/a.jpg") / "annotations.xml", "<annotations><image/></annotations>")
    assert "as COCO" in refusal(tmp_path).hint
