import pickle
import shutil

import numpy as np
import pytest

from surefoot import InputError
from tests.data import trees
from tests.data.trees import findings, first_row, open_dataset, pair, save, stripes


def test_ade20k_150_is_the_last_class_and_0_is_ignored(tmp_path):
    dataset = open_dataset(trees.ade20k(tmp_path))
    assert (dataset.format, dataset.classes[149], dataset.mask_values) == (
        "ade20k",
        "flag",
        tuple(range(1, 151)),
    )
    assert first_row(dataset) == first_row(dataset, split="validation") == [255, 0, 149]


@pytest.mark.parametrize("value", [151, 255])
def test_ade20k_refuses_a_value_past_150_with_or_without_the_check(tmp_path, value):
    dataset = open_dataset(trees.ade20k(tmp_path, (0, 1, value)))
    with pytest.raises(InputError, match=r"ADE_train_00000001\.png") as caught:
        first_row(dataset)
    assert (caught.value.value, caught.value.position, caught.value.allowed) == (value, (0, 2), "0..150")
    with pytest.raises(InputError, match=rf"ADE_train_00000001\.png: value {value} "):
        dataset.report.raise_for_errors()


def test_ade20k_full_release_is_refused(tmp_path):
    dataset = open_dataset(trees.ade20k(tmp_path / "mixed", [(10, 20, 0), (0, 0, 0)]))
    with pytest.raises(InputError, match="full ADE20K release"):
        first_row(dataset)
    assert "full ADE20K release" in findings(tmp_path / "mixed", "error")[0]
    scene = tmp_path / "full/images/ADE/training/urban/street"
    pair(scene / "ADE_train_00000001.jpg", scene / "ADE_train_00000001_seg.png", [(10, 20, 0)])
    with pytest.raises(InputError, match="full ADE20K release"):
        open_dataset(tmp_path / "full")


def test_other_data_in_the_ade20k_layout_keeps_class_0(tmp_path):
    root = tmp_path / "mine"
    pair(root / "images/training/a.jpg", root / "annotations/training/a.png", [0, 1, 2])
    assert first_row(open_dataset(root)) == [0, 1, 2]
    assert first_row(open_dataset(root, "ade20k")) == [255, 0, 1]


def test_cityscapes_reads_label_ids_and_has_no_test_split(tmp_path):
    dataset = open_dataset(trees.cityscapes(tmp_path))
    ids = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
    assert dataset.mask_values == ids
    assert first_row(dataset) == [ids.index(value) if value in ids else 255 for value in range(34)]
    assert dataset.split("val")[0].name == "lindau_000000_000019"
    assert dataset.report.findings == ()
    with pytest.raises(InputError, match="labelled splits are: train, val"):
        dataset.split("test")


def test_cityscapes_archives_unpacked_into_their_own_folders(tmp_path):
    for name in ("leftImg8bit", "gtFine"):
        shutil.copytree(
            trees.cityscapes(tmp_path / "plain") / name, tmp_path / f"own/{name}_trainvaltest/{name}"
        )
    assert first_row(open_dataset(tmp_path / "own")) == first_row(open_dataset(tmp_path / "plain"))


def test_cityscapes_converted_to_train_ids_is_refused(tmp_path):
    assert "train ids" in findings(trees.cityscapes(tmp_path, [0, 18, 255]), "error")[0]


def test_camvid_as_downloaded(tmp_path):
    dataset = open_dataset(trees.camvid(tmp_path))
    assert dataset.report.images == {"train": 2, "val": 2, "test": 2}
    assert first_row(dataset, split="test") == [*range(11), 255]
    for path in tmp_path.glob("*.txt"):
        path.unlink()
    assert trees.files(open_dataset(tmp_path)) == trees.files(dataset)


def test_class_list_claims_the_camvid_layout_for_other_data(tmp_path):
    (trees.camvid(tmp_path) / "classes.txt").write_text("\n".join("abcdefghijkl"))
    assert first_row(open_dataset(tmp_path)) == list(range(12))


def splits_inside(root):
    for split in ("train", "val"):
        pair(root / f"images/{split}/a.jpg", root / f"masks/{split}/a.png", [0, 1])


def splits_outside(root):
    for split in ("train", "Valid"):
        pair(root / f"{split}/images/a.jpg", root / f"{split}/masks/a.png", [0, 1])


@pytest.mark.parametrize(
    ("build", "inner_folders"),
    [
        (trees.ade20k, ["images", "annotations/training"]),
        (trees.cityscapes, ["gtFine", "leftImg8bit/train"]),
        (trees.camvid, ["train", "valannot"]),
        (splits_inside, ["images", "masks/val"]),
        (splits_outside, ["train", "train/images"]),
    ],
)
def test_folder_given_too_high_or_too_low(tmp_path, build, inner_folders):
    root = tmp_path / "télé chargé"
    build(root)
    expected = open_dataset(root)
    assert {"train", "val"} <= expected.splits.keys()
    for path in (tmp_path, *(root / name for name in inner_folders)):
        dataset = open_dataset(path)
        assert (dataset.root, dataset.format, trees.files(dataset)) == (
            root,
            expected.format,
            trees.files(expected),
        )


def test_paths_that_are_not_one_dataset(tmp_path):
    trees.camvid(tmp_path / "a")
    trees.ade20k(tmp_path / "b")
    save(tmp_path / "a/photos/cat.jpg", stripes([0]))
    for path, format, message in [
        ("", None, r"several datasets: a \(camvid\), b \(ade20k\)"),
        ("a/photos", None, r"it holds cat\.jpg\n"),
        ("a", "cityscapes", "is not laid out as cityscapes"),
        ("a", "camvids", "Did you mean 'camvid'"),
        ("a/train.txt", None, "is not a folder"),
        ("c", None, "does not exist"),
    ]:
        with pytest.raises(InputError, match=message):
            open_dataset(tmp_path / path, format)


def test_pairing_sees_past_case_accents_endings_and_litter(tmp_path):
    names = {
        "caf\u00e9.JPG": "cafe\u0301.PNG",
        "b.jpg": "b_mask.png",
        "c.jpg": "c.jpg.png",
        "d/e.jpg": "d/E.png",
    }
    for image, mask in names.items():
        pair(tmp_path / "Images" / image, tmp_path / "Masks" / mask, [0, 1])
    (tmp_path / "Images/._b.jpg").write_bytes(b"\0\5\26\7")
    assert [sample.name for sample in open_dataset(tmp_path).split("train")] == ["b", "c", "caf\u00e9", "d/e"]
    assert findings(tmp_path, "error") == []


def test_flat_folder_holds_out_the_same_images_anywhere(tmp_path):
    roots = [trees.flat(tmp_path / name, *[[0, 1]] * 20) for name in "ab"]
    first, second = ({sample.name for sample in open_dataset(root).split("val")} for root in roots)
    assert first == second
    assert first.isdisjoint(sample.name for sample in open_dataset(roots[0]).split("train"))
    assert any("2 of 20 images are held out" in text for text in findings(roots[0], "warning"))
    (roots[0] / "val.txt").write_text("7\n")
    assert open_dataset(roots[0]).report.images == {"train": 19, "val": 1}


def test_dataset_pickles_without_its_scan(tmp_path):
    dataset = open_dataset(trees.flat(tmp_path, [0, 4]))
    copy = pickle.loads(content := pickle.dumps(dataset))
    assert (first_row(copy), b"Facts" in content, list(copy.splits)) == ([0, 1], False, ["train"])


def test_real_camvid(sample_data):
    report = open_dataset(sample_data("camvid")).report
    assert (report.findings, report.images, report.median_size) == (
        (),
        {"train": 367, "val": 101},
        (360, 480),
    )
    assert sum(report.class_pixels["val"]) + report.ignored_pixels["val"] == 101 * 360 * 480


def test_real_ade20k(sample_data):
    dataset = open_dataset(sample_data("ade20k"))
    rows = (dataset.root / "objectInfo150.txt").read_text().splitlines()[1:]
    assert dataset.classes == tuple(row.split("\t")[4].split(",")[0].strip() for row in rows)
    loaded = sum(np.bincount(sample.mask.ravel(), minlength=256) for sample in dataset.split("val"))
    assert dataset.report.class_pixels["val"] == tuple(loaded[:150])
