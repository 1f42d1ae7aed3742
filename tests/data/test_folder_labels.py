import numpy as np
import pytest

from surefoot import InputError
from tests.data.trees import findings, first_row, flat, open_dataset, paletted, stripes

BLACK, GREY, RED, GREEN = (0, 0, 0), (128, 128, 128), (255, 0, 0), (0, 255, 0)
COLOUR_TABLE = "void 0 0 0\nsky 128 128 128\ncar 255 0 0"


@pytest.mark.parametrize(
    ("mask", "labels", "mask_values"),
    [
        ([0, 1, 2, 255], [0, 1, 2, 255], (0, 1, 2)),
        ([0, 255], [0, 1], (0, 255)),
        ([10, 40, 20], [0, 2, 1], (10, 20, 40)),
        (stripes([0, 1], bool), [0, 1], (0, 1)),
        (stripes([0, 255, 900, 65535], np.uint16), [0, 1, 2, 255], (0, 255, 900)),
        (paletted([2, 0], [BLACK, GREEN, RED]), [1, 0], (0, 2)),
        ([RED, BLACK, GREEN], [2, 0, 1], (0, 1, 2)),
    ],
)
def test_classes_are_inferred_with_a_warning(tmp_path, mask, labels, mask_values):
    dataset = open_dataset(flat(tmp_path, mask))
    assert (first_row(dataset), dataset.mask_values) == (labels, mask_values)
    assert "inferred" in findings(tmp_path, "warning")[0]


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ([range(0, 256, 5)], "smoothed edges"),
        ([[(level, 0, 0) for level in range(99)]], "99 colours"),
        ([[RED, BLACK], [0, 1]], r"1\.png: holds class numbers"),
        ([[0, 0]], "fewer than two classes"),
    ],
)
def test_unlikely_classes_are_not_inferred(tmp_path, masks, message):
    with pytest.raises(InputError, match=message):
        open_dataset(flat(tmp_path, *masks))


def test_jpeg_masks_are_refused_when_opening(tmp_path):
    flat(tmp_path, [0, 1])
    (tmp_path / "masks/0.png").unlink()
    paletted([0, 1], [BLACK, RED]).convert("L").save(tmp_path / "masks/0.jpg")
    with pytest.raises(InputError, match=r"0\.jpg: is a JPEG"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("classes", "mask", "labels"),
    [
        ("sky\ncar", [0, 1, 255], [0, 1, 255]),
        ("sky\ncar", [0, 255], [0, 1]),
        ("0 sky\n1 car\n255 void", [0, 255], [0, 255]),
        ("Unlabeled\nsky\ncar", [0, 1, 2], [255, 0, 1]),
        ("0 unlabelled\nsky\ncar", [0, 1, 2], [255, 0, 1]),
        ("255 unlabelled\nsky\ncar", [0, 1, 255], [0, 1, 255]),
        ("__ignore__\n_background_\ncar", [0, 1], [0, 1]),
        ("9 sky\n1 car\n255 Car\n4 ignore", [9, 1, 255, 4], [0, 1, 1, 255]),
        (COLOUR_TABLE, [RED, RED, BLACK, GREY], [1, 1, 255, 0]),
        (COLOUR_TABLE, [GREY, BLACK], [0, 255]),
        (COLOUR_TABLE, paletted([0, 1, 2], [RED, BLACK, GREY]), [1, 255, 0]),
        (COLOUR_TABLE, [0, 1, 2], [255, 0, 1]),
        ("5 sky #808080\n6 car #ff0000", [6, 5], [1, 0]),
        ("5 sky #808080\n6 car #ff0000", [RED, GREY], [1, 0]),
    ],
)
def test_class_list_gives_the_meaning_and_the_check_agrees(tmp_path, classes, mask, labels):
    dataset = open_dataset(flat(tmp_path, mask, classes=classes))
    assert first_row(dataset) == labels
    report = dataset.report
    assert report.ok
    assert report.class_pixels["train"] == (4 * labels.count(0), 4 * labels.count(1))


@pytest.mark.parametrize(("count", "dtype"), [(255, np.uint8), (256, np.uint16), (300, np.uint16)])
def test_many_classes(tmp_path, count, dtype):
    names = "\n".join(f"c{index}" for index in range(count))
    masks = stripes([count - 1, 65535], np.uint16), [254, 255]
    dataset = open_dataset(flat(tmp_path, *masks, classes=names))
    assert dataset.ignore_index == np.iinfo(dtype).max
    assert dataset.split("train")[0].mask.dtype == dtype
    assert (first_row(dataset), first_row(dataset, 1)) == ([count - 1, dataset.ignore_index], [254, 255])


def test_unlisted_colour_is_named_with_its_position(tmp_path):
    with pytest.raises(InputError, match=r"0\.png: colour \(0, 255, 0\) at row 0, column 2"):
        first_row(open_dataset(flat(tmp_path, [RED, GREY, GREEN], classes=COLOUR_TABLE)))
    assert "colour (0, 255, 0)" in findings(tmp_path, "error")[0]


def test_colour_masks_need_colours_in_the_class_list(tmp_path):
    assert "give each class its colour" in findings(flat(tmp_path, [RED, GREY], classes="a\nb"), "error")[0]


def test_palettes_numbered_afresh_in_each_file(tmp_path):
    flat(tmp_path, paletted([0, 1], [GREY, RED]), paletted([0, 1], [RED, GREY]))
    assert "1.png: palette entry 0" in findings(tmp_path, "error")[0]
    dataset = open_dataset(flat(tmp_path, classes=COLOUR_TABLE))
    assert (first_row(dataset), first_row(dataset, 1)) == ([0, 1], [1, 0])


def test_mix_of_0_1_and_0_255_masks_is_pointed_out(tmp_path):
    warnings = findings(flat(tmp_path, [0, 1], [0, 255]), "warning")
    assert any("1.png: 255 is read as unlabelled" in text for text in warnings)
