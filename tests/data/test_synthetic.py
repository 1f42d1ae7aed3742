import cv2
import numpy as np
import pytest
from PIL import Image

from surefoot._demo.segmentation import generate_streets


def read(folder):
    return np.stack([np.asarray(Image.open(path)) for path in sorted(folder.glob("*.png"))])


@pytest.fixture(scope="module")
def streets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streets")
    generate_streets(folder, train=32, val=12)
    return folder


def test_both_splits_have_paired_files_and_plenty_of_every_class(streets):
    classes = (streets / "classes.txt").read_text().splitlines()
    assert classes == ["road", "pavement", "building", "tree", "sky", "car", "person"]
    for split, count in (("train", 32), ("val", 12)):
        images, masks = streets / "images" / split, streets / "masks" / split
        assert {path.name for path in images.iterdir()} == {path.name for path in masks.iterdir()}
        assert read(images).shape == (count, 128, 192, 3) and read(masks).shape == (count, 128, 192)
        shares = np.bincount(read(masks).ravel()) / (count * 128 * 192)
        assert len(shares) == len(classes) and shares.min() > 0.015


def test_pictures_follow_from_the_seed_and_never_repeat(streets, tmp_path):
    generate_streets(tmp_path / "same", train=2, val=1)
    generate_streets(tmp_path / "other", train=2, val=1, seed=1)
    for path in (tmp_path / "same").rglob("*.png"):
        assert path.read_bytes() == (streets / path.relative_to(tmp_path / "same")).read_bytes()
    pictures = [
        path.read_bytes() for root in (streets, tmp_path / "other") for path in root.glob("images/*/*")
    ]
    assert len(set(pictures)) == 32 + 12 + 3


@pytest.mark.parametrize("size", [(33, 47), (96, 32), (32, 256)])
def test_any_size(size, tmp_path):
    generate_streets(tmp_path, train=2, val=0, size=size)
    assert read(tmp_path / "images/train").shape == (2, *size, 3)
    assert read(tmp_path / "masks/train").shape == (2, *size)


def test_every_class_survives_an_eighth_of_the_resolution(streets):
    masks = read(streets / "masks/train")
    one_hot = np.eye(masks.max() + 1, dtype=np.float32)
    coarse = (cv2.resize(one_hot[mask], (24, 16), interpolation=cv2.INTER_AREA) for mask in masks)
    restored = np.stack([cv2.resize(shares, (192, 128)).argmax(-1) for shares in coarse])
    for label in range(len(one_hot)):
        assert ((restored == label) & (masks == label)).sum() > 0.7 * (
            (restored == label) | (masks == label)
        ).sum()


def test_colour_alone_does_not_give_the_class(streets):
    def colours(split):
        return (read(streets / "images" / split) // 32).reshape(-1, 3) @ np.array([64, 8, 1])

    votes = np.zeros((512, 7), int)
    np.add.at(votes, (colours("train"), read(streets / "masks/train").ravel()), 1)
    assert np.mean(votes.argmax(1)[colours("val")] == read(streets / "masks/val").ravel()) < 0.7
