import numpy as np
import pytest
from PIL import Image

from surefoot import InputError
from surefoot._tasks.drawing import WRONG, MaskPainter, overlay, write_mask, write_picture

PALETTE = [(200, 0, 0), (0, 200, 0), (0, 0, 200)]
LABELS = np.array([[0, 1, 2], [2, 2, 0]], dtype=np.uint8)
GREY = np.full((2, 3, 3), 100, dtype=np.uint8)


@pytest.mark.parametrize(("dtype", "ignored"), [(np.uint8, 255), (np.uint16, 3), (np.int64, -1)])
def test_overlay_tints_classes_and_leaves_ignored_pixels(dtype, ignored):
    picture = overlay(GREY, np.array([[0, 1, 2], [ignored] * 3], dtype=dtype), PALETTE)
    assert picture.dtype == np.uint8
    np.testing.assert_allclose(picture[0], [[160, 40, 40], [40, 160, 40], [40, 40, 160]], atol=1)
    assert (picture[1] == 100).all()
    assert (GREY == 100).all()


def test_overlay_of_a_large_image_has_no_seams():
    repeats = (700, 300)
    picture = overlay(np.tile(GREY, (*repeats, 1)), np.tile(LABELS, repeats), np.array(PALETTE))
    np.testing.assert_array_equal(picture, np.tile(overlay(GREY, LABELS, PALETTE), (*repeats, 1)))


def test_overlay_refuses_labels_of_another_size():
    with pytest.raises(InputError, match=r"\(3, 2\) do not fit"):
        overlay(GREY, LABELS.T, PALETTE)


def test_panels_leave_the_background_untinted_and_mark_what_is_wrong():
    truth = np.array([[0, 1, 2], [255, 1, 0]], np.uint8)
    panels, legend, _ = MaskPainter(["background", "a", "b"], PALETTE).panels(GREY, truth, LABELS)
    assert list(panels) == ["Input", "Ground truth", "Prediction", "Errors"]
    assert (panels["Prediction"] == GREY).all(2).tolist() == (LABELS == 0).tolist()
    assert np.argwhere((panels["Errors"] == WRONG).all(2)).tolist() == [[1, 1]]
    assert legend == [("a", PALETTE[1]), ("b", PALETTE[2])]


def test_an_overlay_has_a_legend_of_its_own_classes():
    picture = np.zeros((200, 300, 3), np.uint8)
    MaskPainter("abc", PALETTE).with_legend(picture, np.ones((200, 300), np.uint8))
    assert [bool((picture == colour).all(2).any()) for colour in PALETTE] == [False, True, False]
    assert not picture[30:].any()


@pytest.mark.parametrize(("name", "kind", "tolerance"), [("vue d'été.png", "PNG", 0), ("道.JPG", "JPEG", 3)])
def test_picture_format_follows_the_extension(tmp_path, name, kind, tolerance):
    rgb = np.full((8, 8, 3), (200, 100, 20), dtype=np.uint8)
    write_picture(tmp_path / name, rgb)
    with Image.open(tmp_path / name) as picture:
        assert picture.format == kind
        np.testing.assert_allclose(np.asarray(picture, dtype=int), rgb, atol=tolerance)
    assert len(list(tmp_path.iterdir())) == 1


def test_unknown_picture_extension_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"one of \.png"):
        write_picture(tmp_path / "a.txt", GREY)


@pytest.mark.parametrize("values", [(0, 1, 2), (7, 255, 0)])
def test_mask_holds_the_dataset_numbering_and_shows_class_colours(tmp_path, values):
    write_mask(tmp_path / "été.png", LABELS, values, PALETTE)
    with Image.open(tmp_path / "été.png") as mask:
        assert mask.mode == "P"
        np.testing.assert_array_equal(mask, np.array(values)[LABELS])
        np.testing.assert_array_equal(mask.convert("RGB"), np.array(PALETTE)[LABELS])


def test_mask_with_large_values_is_16_bit_grey(tmp_path):
    write_mask(tmp_path / "mask.png", LABELS, [1, 256, 65535], PALETTE)
    with Image.open(tmp_path / "mask.png") as mask:
        assert mask.mode == "I;16"
        assert np.asarray(mask).tolist() == [[1, 256, 65535], [65535, 65535, 1]]


@pytest.mark.parametrize(
    ("label", "values", "words"),
    [(3, [0, 1, 2], "label 3"), (-1, [0, 1, 2], "label -1"), (0, [0, 1, 65536], "mask value 65536")],
)
def test_mask_never_wraps_a_value(tmp_path, label, values, words):
    with pytest.raises(InputError, match=words):
        write_mask(tmp_path / "mask.png", np.array([[label]]), values, PALETTE)
    assert not list(tmp_path.iterdir())
