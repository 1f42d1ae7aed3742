"""Each format is found and read as it is downloaded or exported."""

import numpy as np
import pytest

from surefoot import InputError
from surefoot.data import open_dataset
from tests.data.rotated.trees import (
    SHIP,
    SHIP_CORNERS,
    SHIP_IN_YOLO,
    coco,
    labelled,
    names,
    open_and_check,
    picture,
    problems,
    write,
)
from tests.data.trees import check_any, exif, flat

BOTH = {"train": ["a"], "val": ["b"]}
PLANE = SHIP.replace("ship", "plane")


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("{}/images", "{}/labelTxt"),
        ("{}/images/part1/images", "{}/labelTxt-v1.0/labelTxt"),
        ("{}/part2/images", "{}/labelTxt-v1.5/DOTA-v1.5_train"),
        ("{}/Images", "{}/annfiles"),
        ("images/{}", "labelTxt/{}"),
        ("images/{}", "labels/{}"),
    ],
)
def test_dota_layouts(tmp_path, images, labels):
    root = tmp_path / "données 1"
    for split, name in (("train", "a"), ("val", "b")):
        labelled(root, SHIP, name, images.format(split), labels.format(split))
        write(root / labels.format(split) / f"._{name}.txt", b"\0\5")
    picture(root / images.format("test") / "c.png")
    for given in (root, tmp_path, root / images.format("train").split("/")[0]):
        dataset = open_dataset(given)
        assert (dataset.format, dataset.root, names(dataset)) == ("dota", root, BOTH)
    assert check_any(root).findings == ()


def test_dota_versions_and_upright_boxes_are_kept_apart(tmp_path):
    labelled(tmp_path, SHIP, images="train/images", labels="train/labelTxt-v1.0/labelTxt")
    for upright in ("v1.0/trainset_reclabelTxt", "v1.0/Train_Task2_gt", "v1.5/DOTA-v1.5_train_hbb"):
        write(tmp_path / f"train/labelTxt-{upright}/a.txt", SHIP.replace("ship", "upright"))
    write(tmp_path / "train/labelTxt-v1.5/DOTA-v1.5_train/a.txt", f"{SHIP}\n{PLANE}")
    assert open_dataset(tmp_path).classes == ("ship",)
    assert problems(tmp_path, "warning") == ["labelTxt-v1.5: is not used; labelTxt-v1.0 is"]
    assert check_any(tmp_path, "dota-v1.5").classes == ("plane", "ship")


def test_an_unsplit_folder_holds_some_out_unless_a_list_decides(tmp_path):
    for number in range(10):
        labelled(tmp_path, name=str(number))
    assert check_any(tmp_path).images == {"train": 9, "val": 1}
    write(tmp_path / "val.txt", "\ufeff3\r\nC:\\old\\images\\7.jpg\r\n")
    assert names(open_dataset(tmp_path)) == {"train": list("01245689"), "val": ["3", "7"]}
    write(tmp_path / "train.txt", "1\nlost\n")
    assert problems(tmp_path, "error") == ["train.txt: line 2: 'lost' names no labelled image"]


def test_files_that_do_not_pair_up_are_named(tmp_path):
    labelled(tmp_path)
    picture(labelled(tmp_path, name="twice") / "images/twice.jpg")
    picture(tmp_path / "images/bare.png")
    write(labelled(tmp_path, name="cut") / "images/cut.png", b"\x89PNG")
    write(tmp_path / "labelTxt/stray.txt", SHIP)
    assert [text.split(":")[0] for text in problems(tmp_path, "error")] == [
        "twice.jpg",
        "bare.png",
        "cut.png",
    ]
    assert problems(tmp_path, "warning") == ["stray.txt: has no image, so it is left out"]
    with pytest.raises(InputError, match="3 errors"):
        open_dataset(tmp_path)


def test_namesakes_are_told_apart_by_their_folders(tmp_path):
    dataset = open_dataset(labelled(labelled(tmp_path, SHIP, "north/a"), PLANE, "south/a"))
    found = {sample.name: dataset.classes[sample.labels[0]] for sample in dataset.split("train")}
    assert found == {"north/a": "ship", "south/a": "plane"}


@pytest.mark.parametrize(
    ("images", "labels", "description"),
    [
        (
            "images/{}",
            "labels/{}",
            "path: ../x\ntrain: images/train\nval: images/val\ntest:\nnames:\n\t0: no",
        ),
        ("{}/images", "{}/labels", "train: ../train/images\nval: ../val/images\nnc: 1\nnames: ['no']"),
        ("images/{}17", "labels/{}17", "train: [images/train17]\nval: /x/images/val17\nnames:\n- no"),
        ("images", "labels", "train: one.txt\nval: two.txt\nnames: {0: no}"),
    ],
)
def test_yolo_layouts(tmp_path, images, labels, description):
    for split, name, listed in (("train", "a", "one.txt"), ("val", "b", "two.txt")):
        labelled(tmp_path, SHIP_IN_YOLO, name, images.format(split), labels.format(split))
        write(tmp_path / listed, f"./images/{name}.png")
    write(tmp_path / "harbours.yaml", description)
    dataset = open_dataset(tmp_path)
    assert (check_any(tmp_path).format, dataset.classes, names(dataset)) == ("yolo", ("no",), BOTH)
    np.testing.assert_allclose(dataset.split("val")[0].polygons, [SHIP_CORNERS])


def test_yolo_without_names_or_a_label_file(tmp_path):
    picture(labelled(tmp_path, "1" + SHIP_IN_YOLO[1:], labels="labels") / "images/sea.png")
    dataset, report = open_and_check(tmp_path)
    assert (dataset.classes, report.empty_images, report.ok) == (("0", "1"), {"train": 1}, True)
    write(tmp_path / "labels/classes.txt", "plane\nstorage tank\n")
    assert open_dataset(tmp_path).classes == ("plane", "storage tank")


@pytest.mark.parametrize(
    ("description", "problem"),
    [
        ("names:\n  0: a\n  00: b", "the number 0 to both"),
        ("names: [a, A]", "both named"),
        ("names: a", "not a list"),
        ("nc: 1\nnames: [a\nb: c", "line 3"),
        ("names: " + "[" * 5000, "nested deeper"),
    ],
    ids=lambda text: text[:12],
)
def test_bad_yolo_description(tmp_path, description, problem):
    write(labelled(tmp_path, SHIP_IN_YOLO, labels="labels") / "data.yaml", description)
    with pytest.raises(InputError, match=f"data.yaml.*{problem}"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("annotations", "images"),
    [
        ("annotations/instances_{}2017.json", "{}2017"),
        ("{}/_annotations.coco.json", "{}"),
        ("{}.json", "images/{}"),
    ],
)
def test_coco_layouts(tmp_path, annotations, images):
    for split in ("train", "val"):
        write(tmp_path / annotations.format(split), coco())
        picture(tmp_path / images.format(split) / "a.png")
    write(tmp_path / "notes.json", "[1]")
    assert (check_any(tmp_path).format, check_any(tmp_path).findings) == ("coco", ())
    (sample,) = open_dataset(tmp_path).split("val")
    assert (sample._image.parent, sample.polygons.tolist()) == (
        tmp_path / images.format("val"),
        [SHIP_CORNERS],
    )


def test_coco_angles_are_degrees_anticlockwise(tmp_path):
    picture(tmp_path / "a.png")
    write(tmp_path / "all.json", coco([50, 25, 30, 10, 30], {"bbox": [10, 10, 30, 10], "iscrowd": 1}))
    (sample,) = open_dataset(tmp_path).split("train")
    np.testing.assert_allclose(sample.boxes, [[50, 25, 30, 10, -np.pi / 6], [25, 15, 30, 10, 0]], atol=1e-5)
    assert sample.difficult.tolist() == [False, True]
    write(tmp_path / "all.json", coco(*[[50, 25, 30, 10, 1.2]] * 5))
    assert "radians" in problems(tmp_path, "warning")[0]


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"bbox": [1, 2, 3]}, "not five finite numbers"),
        ({"bbox": [1, 2, 3, 4, float("nan")]}, "not five finite numbers"),
        ({"bbox": [1, 2, -3, 4, 5]}, "negative side"),
        ({"bbox": [1, 2, 3, 4], "bbox_mode": 0}, "bbox_mode"),
        ({"bbox": [1, 2, 3, 4, 5], "category_id": 0}, "category_id, 0,"),
        ({"bbox": [1, 2, 3, 4, 5], "image_id": [5]}, "image_id"),
    ],
)
def test_bad_coco_box_is_named_with_its_line(tmp_path, fields, problem):
    picture(tmp_path / "a.png")
    text = coco([25, 15, 30, 10, 0], fields)
    write(tmp_path / "all.json", text)
    (error,) = problems(tmp_path, "error")
    line = text[: text.rindex('"bbox"')].count("\n") + 1
    assert error.startswith(f"all.json: line {line}, annotation 2: ") and problem in error


def test_coco_images_must_be_there_and_of_the_stated_size(tmp_path):
    picture(tmp_path / "a.jpg", exif=exif(6))
    write(tmp_path / "all.json", coco())
    assert problems(tmp_path, "error") == ["a.jpg: is 50x100, but all.json says 100x50"]
    write(tmp_path / "all.json", coco(file_name="b.png"))
    with pytest.raises(InputError, match=r"'b\.png' names no image"):
        open_dataset(tmp_path)


def test_a_missing_coco_image_is_not_taken_from_another_split(tmp_path):
    for split, name in (("train", "a"), ("val", "b")):
        write(tmp_path / f"{split}.json", coco())
        picture(tmp_path / split / f"{name}.png")
    assert problems(tmp_path, "error") == [f"val.json: 'a.png' names no image in {tmp_path}"]
    write(tmp_path / "val.json", coco(file_name="train/a.png"))
    assert problems(tmp_path, "error") == []


def test_masks_and_upright_coco_boxes_are_not_claimed(tmp_path):
    write(flat(tmp_path, [0, 1]) / "all.json", coco([1, 2, 3, 4]))
    write((tmp_path / "masks").rename(tmp_path / "labels") / "notes.txt", "drawn in 2020")
    assert check_any(tmp_path).format == "folder"
    picture(tmp_path / "a.png")
    with pytest.raises(InputError, match="COCO dataset of axis-aligned boxes"):
        open_and_check(tmp_path, "coco")


def test_labels_are_renumbered_for_a_model(tmp_path):
    dataset = open_dataset(labelled(tmp_path, f"{SHIP}\n{PLANE}"))
    assert dataset._with_classes(["Ship", "car", "plane"]).split("train")[0].labels.tolist() == [0, 2]
    with pytest.raises(InputError, match="model lacks: plane"):
        dataset._with_classes(["ship"])


@pytest.mark.parametrize(
    ("name", "images", "objects"),
    [
        ("dota/example", {"train": 4}, [638]),
        ("dota/tiles", {"train": 3, "val": 3}, [124, 6]),
        ("aircraft_obb", {"train": 54, "val": 15}, [559, 73]),
    ],
)
def test_real_samples(sample_data, name, images, objects):
    report = check_any(sample_data(name))
    assert (report.ok, report.images, list(map(sum, report.class_objects.values()))) == (
        True,
        images,
        objects,
    )
