import albumentations as A
import numpy as np
import pytest
from torchvision.transforms import v2

from surefoot import InputError
from surefoot.data import Sample
from surefoot.data.transforms import ColorJitter, Compose, RandomRotatedCrop, RandomScaledCrop

IMAGE = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)


def rng(seed=0):
    return np.random.default_rng(seed)


def test_a_mask_stays_with_its_image_and_the_input_is_left_alone():
    sample = Sample(IMAGE.copy(), IMAGE[..., 0], name="a")
    crop = RandomScaledCrop((8, 12), scale=(1, 1))(sample, rng())
    np.testing.assert_array_equal(crop.image[..., 0], crop.mask, strict=True)
    augment = Compose([ColorJitter(0.5), RandomScaledCrop((8, 12))])
    first, again, other = (augment(sample, rng(seed)) for seed in (1, 1, 2))
    assert np.array_equal(first.image, again.image) and not np.array_equal(first.image, other.image)
    assert np.array_equal(sample.image, IMAGE) and (first.name, first.mask.shape) == ("a", (8, 12))


@pytest.mark.parametrize(
    ("value", "found"), [(np.uint8(3), [3, 255]), (True, [1, 255]), (255, [255, 65535]), (-1, [65535])]
)
def test_padding_is_never_a_class(value, found):
    crop = RandomScaledCrop((40, 40), scale=(1, 1))(Sample(IMAGE, np.full((24, 32), value)), rng())
    assert np.unique(crop.mask).tolist() == found


def test_labels_and_difficult_follow_their_boxes():
    image = np.zeros((40, 400, 3), np.uint8)
    image[15:25, 20:40], image[15:25, 350:370] = 50, 70
    boxes = [[30, 20, 20, 10, 0], [360, 20, 20, 10, 0]]
    sample, seen = Sample(image, boxes=boxes, labels=[5, 7], difficult=[False, True]), set()
    for seed in range(12):
        crop = RandomRotatedCrop((48, 48), rotate90=True, rotate_probability=0.5)(sample, rng(seed))
        ((x, y, *_),) = crop.boxes.astype(int)
        seen.add((crop.image[y, x, 0], *crop.labels, *crop.difficult))
    assert seen == {(50, 5, False), (70, 7, True)}


def foreign(library):
    """A step that mirrors, and one that leaves the pixels where they are."""
    if library == "albumentations":
        return A.HorizontalFlip(p=1), A.InvertImg(p=1)
    return v2.RandomHorizontalFlip(p=1), v2.RandomInvert(p=1)


@pytest.mark.parametrize("library", ["albumentations", "torchvision"])
def test_other_libraries_steps_move_the_mask_with_the_image(library):
    transform = Compose([*foreign(library), lambda sample: sample.replace(image=sample.image[:8])])
    made = transform(Sample(IMAGE, IMAGE[..., 0], name="a"), rng())
    np.testing.assert_equal(
        (made.image, made.mask, made.name), (255 - IMAGE[:8, ::-1], IMAGE[:, ::-1, 0], "a")
    )


def test_a_step_that_would_leave_the_labels_behind_is_refused():
    flip, invert = foreign("albumentations")
    boxes = Sample(IMAGE, boxes=[[9, 9, 4, 2, 0]], labels=[0])
    np.testing.assert_array_equal(Compose([invert])(boxes, rng()).image, 255 - IMAGE)
    for step, sample, message in [
        (flip, boxes, "HorizontalFlip, which would move the pixels but not the rotated boxes"),
        (foreign("torchvision")[0], boxes, "would not move the labels"),
        (invert, Sample(points=np.zeros((4, 3))), "the samples are clouds"),
        (flip, Sample(IMAGE), "it has no mask"),
    ]:
        with pytest.raises(InputError, match=message):
            Compose([Compose([step])])(sample, rng())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RandomScaledCrop(32), r"size is 32, but must be \(height, width\)"),
        (lambda: RandomScaledCrop((8, 8), scale=(2, 1)), "0 < low <= high"),
        (lambda: RandomRotatedCrop((8, 8), rotate_probability=90), "from 0 to 1"),
        (lambda: ColorJitter(2), "strength is 2"),
        (lambda: Compose(ColorJitter()), "a list of callables"),
        (lambda: Compose([lambda sample, rng: None])(Sample(IMAGE), rng()), "returned NoneType"),
        (lambda: ColorJitter()(IMAGE, rng()), "was given ndarray"),
        (lambda: ColorJitter()(Sample(IMAGE > 0), rng()), "is bool"),
        (lambda: RandomScaledCrop((8, 8))(Sample(IMAGE), rng()), "it has no mask"),
        (
            lambda: RandomScaledCrop((8, 8))(Sample(IMAGE, IMAGE[1:, :, 0], name="a"), rng()),
            "a: the mask's size",
        ),
        (lambda: RandomRotatedCrop((8, 8))(Sample(IMAGE, boxes=[[1, 2]], labels=[0]), rng()), r"\(N, 5\)"),
    ],
)
def test_bad_arguments_and_samples(call, message):
    with pytest.raises(InputError, match=message):
        call()
