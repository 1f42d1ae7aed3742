import tracemalloc

import cv2
import numpy as np
import pytest

from surefoot import InputError
from surefoot.data._io.images import PAD_COLOUR
from surefoot.data.transforms._masks import random_crop

IGNORE = 255


def crop(image, labels, seed=0, size=(32, 48), scale=(1, 1), flip=False, ignore_index=IGNORE, **options):
    outputs = {"out_image": np.full((*size, 3), 7, np.uint8), "out_labels": np.full(size, 77, labels.dtype)}
    rng = np.random.default_rng(seed)
    arguments = {"size": size, "scale": scale, "flip": flip, "ignore_index": ignore_index}
    random_crop(image, labels, rng, **arguments, **(outputs | options))
    return outputs["out_image"], outputs["out_labels"]


def coordinates(height, width):
    """An image whose red and green are each pixel's row and column, and labels that hold both."""
    rows, columns = np.indices((height, width))
    image = np.stack([rows, columns, np.zeros_like(rows)], axis=-1).astype(np.uint8)
    return image, (256 * rows + columns).astype(np.uint16)


def test_unit_scale_copies_a_window_from_anywhere_mirrored_half_of_the_time():
    image, labels = coordinates(34, 50)
    seen = []
    for seed in range(300):
        out_image, out_labels = crop(image, labels, seed, flip=True)
        top, left = divmod(int(out_labels.min()), 256)
        step = 1 if out_labels[0, 0] < out_labels[0, 1] else -1
        assert np.array_equal(out_image, image[top : top + 32, left : left + 48][:, ::step])
        assert np.array_equal(out_labels, labels[top : top + 32, left : left + 48][:, ::step])
        seen.append((top, left, step))
    assert len(set(seen)) == 3 * 3 * 2
    assert abs(np.mean([step for *_, step in seen])) < 0.2


@pytest.mark.parametrize("factor", [0.07, 0.2, 0.37, 0.5, 0.81, 1.3, 2, 3.7])
def test_labels_lie_under_the_image_at_the_asked_scale(factor):
    image, labels = coordinates(201, 255)
    for seed in range(6):
        out_image, out_labels = crop(
            image, labels, seed, scale=(factor, factor), flip=True, ignore_index=65535
        )
        inside = out_labels != 65535
        for channel, position in enumerate(np.divmod(out_labels[inside].astype(int), 256)):
            offset = out_image[inside][:, channel] - position
            assert np.abs(offset).max() <= (1 if factor >= 0.5 else 2)  # each 2 x 2 average rounds up
        row = out_labels[inside.any(axis=1)][0][inside.any(axis=0)].astype(int) % 256
        assert (np.ptp(row) + max(1, 1 / factor)) / len(row) == pytest.approx(1 / factor, rel=0.06)


@pytest.mark.parametrize("factor", [0.23, 0.6, 1.7])
def test_a_class_boundary_is_where_the_image_edge_is(factor):
    labels = np.kron(np.random.default_rng(0).integers(0, 2, (20, 20)), np.ones((23, 23))).astype(np.uint8)
    image = np.repeat(labels[..., None] * 255, 3, axis=-1)
    for seed in range(10):
        out_image, out_labels = crop(image, labels, seed, scale=(factor, factor), flip=True)
        assert (out_image[out_labels == 1] > 48).all() and (out_image[out_labels == 0] < 207).all()
        assert np.mean((out_image[..., 0] > 127) != out_labels) < 0.03


@pytest.mark.parametrize("factor", [0.1, 0.2, 1 / 3])
def test_strong_reductions_do_not_alias(factor):
    stripes = np.zeros((600, 600, 3), np.uint8)
    stripes[:, ::2] = 254
    out_image, _ = crop(stripes, np.zeros((600, 600), np.uint8), scale=(factor, factor))
    assert (out_image == 127).all()


def test_a_small_image_is_whole_and_padded():
    image = np.random.default_rng(0).integers(0, 256, (10, 12, 3), np.uint8)
    out_image, out_labels = crop(image, np.ones((10, 12), np.uint8), scale=(2, 2))
    assert np.array_equal(out_image[out_labels == 1].reshape(20, 24, 3), cv2.resize(image, (24, 20)))
    assert (out_labels[out_labels != 1] == IGNORE).all() and (out_image[out_labels != 1] == PAD_COLOUR).all()


def test_every_pixel_is_written_whatever_the_sizes():
    rng = np.random.default_rng(0)
    for seed in range(500):
        shape, size = rng.choice([1, 2, 3, 8, 31, 64], (2, 2)).tolist()
        factor = float(np.exp(rng.uniform(-4, 3)))
        image, labels = np.full((*shape, 3), 200, np.uint8), np.ones(shape, np.uint8)
        out_image, out_labels = crop(
            image, labels, seed, size, (factor, factor), True, max_class_fraction=0.7
        )
        assert (out_labels == 1).any() and np.isin(out_labels, [1, IGNORE]).all()
        assert (np.abs(out_image - np.where(out_labels[..., None] == 1, 200, PAD_COLOUR)) <= 1).all()


@pytest.mark.parametrize("background", [0, IGNORE])
def test_windows_of_one_class_or_none_are_avoided(background):
    labels = np.full((32, 200), background, np.uint8)
    labels[:16, 130:], labels[16:, 130:] = 1, 2
    image = np.zeros((32, 200, 3), np.uint8)

    def uniform_crops(share):
        return sum(
            (crop(image, labels, seed, max_class_fraction=share)[1] == background).all() for seed in range(60)
        )

    assert uniform_crops(1.0) > 20
    assert uniform_crops(0.75) <= 1


def test_read_only_maps_give_the_same_crop_without_being_copied(tmp_path):
    rng = np.random.default_rng(0)
    arrays = rng.integers(0, 256, (1000, 1500, 3), np.uint8), rng.integers(0, 900, (1000, 1500), np.uint16)
    maps = []
    for name, array in zip(("image.npy", "labels.npy"), arrays, strict=True):
        np.save(tmp_path / name, array)
        maps.append(np.load(tmp_path / name, mmap_mode="r"))
    options = {"scale": (0.2, 2), "flip": True, "max_class_fraction": 0.75}
    expected = [crop(*arrays, seed, **options) for seed in range(10)]
    tracemalloc.start()
    actual = [crop(*maps, seed, **options) for seed in range(10)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_equal(actual, expected)
    assert peak < 500_000


@pytest.mark.parametrize(
    ("options", "argument"),
    [
        ({"scale": (2, 1)}, "scale"),
        ({"scale": (0, 1)}, "scale"),
        ({"image": np.zeros((8, 9, 3), np.uint8)}, "image"),
        ({"out_image": np.zeros((32, 48, 3), np.float32)}, "out_image"),
        ({"out_labels": np.zeros((32, 48), np.uint8)}, "out_labels"),
    ],
)
def test_bad_arguments_are_named(options, argument):
    image, labels = coordinates(8, 8)
    with pytest.raises(InputError) as caught:
        crop(**{"image": image, "labels": labels} | options)
    assert caught.value.argument == argument


@pytest.mark.parametrize(
    ("options", "views"),
    [({"vertical_flip": True}, 2), ({"vertical_flip": True, "flip": True}, 4), ({"rotate90": True}, 4)],
)
def test_flips_and_right_angles_copy_whole_pixels(options, views):
    image, labels = coordinates(51, 50)
    steps = set()
    for seed in range(40):
        out_image, out_labels = crop(image, labels, seed, ignore_index=65535, **options)
        assert np.array_equal(out_image, image[np.divmod(out_labels, 256)])
        (down,), (across,) = (np.unique(np.diff(out_labels.astype(int), axis=axis)) for axis in (0, 1))
        steps.add((down, across))
    assert len(steps) == views


@pytest.mark.parametrize("factor", [0.3, 1, 2.5])
def test_labels_are_rotated_with_the_image_and_within_the_limit(factor):
    image, labels = coordinates(201, 255)
    angles = []
    for seed in range(30):
        options = {"scale": (factor, factor), "max_rotation": 0.5, "ignore_index": 65535}
        out_image, out_labels = crop(image, labels, seed, **options)
        inside = cv2.erode((out_labels != 65535).astype(np.uint8), np.ones((5, 5)), borderValue=0) > 0
        places = np.stack(np.divmod(out_labels[inside].astype(int), 256), 1)
        offsets = out_image[inside][:, :2] - places
        assert np.abs(offsets).max() <= 1 and np.abs(offsets.mean(0)).max() < 0.2
        linear = np.linalg.lstsq(np.c_[np.argwhere(inside), np.ones(len(places))], places)[0]
        assert np.hypot(*linear[0]) == pytest.approx(1 / factor, rel=0.02)
        angles.append(np.arctan2(linear[0, 1], linear[0, 0]))
    assert -0.51 < min(angles) < -0.3 and 0.3 < max(angles) < 0.51


def test_a_small_image_is_never_rotated_out_of_the_crop():
    image, labels = coordinates(3, 3)
    for seed in range(60):
        assert (crop(image, labels, seed, max_rotation=3.14, ignore_index=65535)[1] != 65535).any()


@pytest.mark.parametrize("options", [{}, {"max_rotation": 3.14, "rotate90": True, "max_class_fraction": 0.5}])
def test_crops_seek_a_rare_class(options):
    image, labels = np.zeros((300, 400, 3), np.uint8), np.zeros((300, 400), np.uint8)
    labels[:3, -3:], labels[100:, :200] = 1, IGNORE

    def found(**more):
        return np.mean([(crop(image, labels, seed, **options, **more)[1] == 1).any() for seed in range(50)])

    assert found() < 0.1 and 0.3 < found(rare_class_sampling=0.5) < 0.7 and found(rare_class_sampling=1) == 1
    assert found(rare_class_sampling=1, class_pixels=[10, 10**6]) < 0.1
    assert (crop(image, np.full_like(labels, IGNORE), rare_class_sampling=1)[1] == IGNORE).all()
