"""The opt-in that reads an image with no mask as all background."""

import json

import numpy as np
import pytest

import surefoot
from surefoot import InputError
from surefoot.data import open_dataset
from tests.cli import program
from tests.cli.program import no_report  # noqa: F401
from tests.data.test_shape_masks import KITE, labelme
from tests.data.trees import pair, save, stripes
from tests.engine import tiny


def tree(root, mask=(0, 255), images="images", masks="masks", ending=""):
    mask = stripes(mask, np.uint16 if 300 in mask else np.uint8)
    for split in ("train", "val"):
        pair(root / split / images / "flawed.png", root / split / masks / f"flawed{ending}.png", mask)
        save(root / split / images / "clean.png", stripes([len(split), 9]))
    return root


def values(dataset, name="clean"):
    (sample,) = (one for one in dataset.split("train") if one.name == name)
    assert sample.mask.shape == sample.image.shape[:2]
    return np.unique(sample.mask).tolist()


@pytest.mark.parametrize(
    ("layout", "classes", "background"),
    [
        ({}, None, 0),
        ({"mask": (3, 300)}, None, 0),
        ({"mask": (0, 1)}, "crack\nbackground", 1),
        ({"mask": ((9, 0, 0), (0, 9, 0))}, "crack 0 9 0\nBackground 9 0 0", 1),
        ({"images": ".", "masks": ".", "ending": "_mask"}, None, 0),
        ({"images": "JPEGImages", "masks": "SegmentationClass"}, None, 0),
    ],
)
def test_the_background_fills_them_however_masks_are_written(tmp_path, layout, classes, background):
    tree(tmp_path, **layout)
    if classes:
        (tmp_path / "classes.txt").write_text(classes)
    for is_second in (False, True):
        dataset = open_dataset(tmp_path, missing_masks="background")
        assert (len(dataset.classes), values(dataset), dataset.report.cached) == (2, [background], is_second)
    assert f"are all {dataset.classes[background]!r}: clean.png" in str(dataset.report.warnings)


def test_labelme_images_without_a_file(tmp_path):
    save(labelme(tmp_path, ("a", "polygon", KITE)) / "clean.png", stripes([1, 2]))
    assert 'missing_masks="background"' in str(open_dataset(tmp_path, task="segmentation").report.warnings)
    dataset = open_dataset(tmp_path, task="segmentation", missing_masks="background")
    assert values(dataset) == [0]


def test_a_misnamed_mask_is_never_passed_over(tmp_path):
    save(tree(tmp_path) / "train/masks/claen.png", stripes([0, 255]))
    with pytest.raises(InputError, match=r"claen\.png: has no image, and may be the mask of one"):
        open_dataset(tmp_path, missing_masks="background")


def test_an_object_is_never_taken_for_the_background(tmp_path):
    (tree(tmp_path, (1, 2)) / "classes.txt").write_text("unlabelled\ncrack\nrust")
    with pytest.raises(InputError, match="would be all 'crack'"):
        open_dataset(tmp_path, missing_masks="background")


def test_check_names_the_opt_in_and_a_run_remembers_it(tmp_path, no_report):  # noqa: F811
    data, run = tree(tmp_path / "data"), tmp_path / "run"
    assert "missing_masks=background" in program.surefoot("check", data).out
    program.surefoot("check", data, "missing_masks=background").succeeded()
    report = program.surefoot("check", data, "--missing-masks", "background", "--json").succeeded().out
    assert json.loads(report)["images"] == {"train": 2, "val": 2}
    with pytest.raises(InputError, match='set missing_masks="background"'):
        tiny.train(data, run)
    scores = tiny.train(data, run, missing_masks="background", decoded_cache=tmp_path / "cache", steps=2)
    assert surefoot.load(run, tiny.network(), device="cpu").evaluate() == scores
