"""Samples from lists and torch Datasets, and formats from outside, get the same checks as files."""

import json
import multiprocessing
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from surefoot import InputError, ops
from surefoot.data import Dataset, Sample, _registry, open_dataset, register_format
from tests.cli.program import surefoot
from tests.data import trees
from tests.data.rotated.trees import SIZE, labelled

CLASSES = ["sky", "road"]
IMAGE = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
MASK = np.eye(6, 8, dtype=np.uint8)
BOXES = {"image": IMAGE, "boxes": [[4, 3, 4, 2, 0.3]], "labels": [1]}


def checked(samples, task="segmentation", classes=CLASSES, **options):
    dataset = Dataset(samples if isinstance(samples, dict) else {"train": samples}, classes)
    dataset.task = task
    return _registry.checked(dataset, **options)


class Made(torch.utils.data.Dataset):
    """`make` is told how many fetches came before."""

    def __init__(self, make, length=3):
        self.make, self.length, self.fetches = make, length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.fetches += 1
        return self.make(self.fetches - 1)


def rolled(count):
    mask = np.roll(MASK, count, axis=1)
    return mask * 200, mask


def with_boxes(count):
    return BOXES


GOOD = {
    "pair": (IMAGE, MASK),
    "list": [IMAGE, MASK.tolist()],
    "dict": {"image": IMAGE, "mask": MASK, "anything else": 1},
    "functions": Sample(lambda: IMAGE, lambda: MASK),
    "tensors": (torch.from_numpy(IMAGE).permute(2, 0, 1), torch.from_numpy(MASK).long()[None]),
    "floats": (IMAGE, torch.from_numpy(MASK).bfloat16()[..., None]),
    "bool": (IMAGE, MASK > 0),
    "pillow": (Image.fromarray(IMAGE).convert("RGBA"), Image.fromarray(MASK > 0)),
    "views": (IMAGE[::-1].copy()[::-1], np.asfortranarray(MASK)),
}


@pytest.mark.parametrize("form", GOOD)
def test_every_form_of_a_sample_reads_alike(form):
    dataset = checked([GOOD[form]])
    assert (dataset.report.findings, dataset.report.class_pixels) == ((), {"train": (42, 6)})
    for sample in (dataset.split("train")[0], dataset._conform(GOOD[form], "the transform")):
        np.testing.assert_array_equal(sample.image, IMAGE, strict=True)
        np.testing.assert_array_equal(sample.mask, MASK, strict=True)


def test_grey_and_palette_images_become_rgb():
    picture = trees.paletted([0, 1], [(9, 8, 7), (1, 2, 3)])
    grey, coloured = checked([(MASK[None], MASK), (picture, picture)]).split("train")
    assert (grey.image.shape, grey.image[0, 0].tolist()) == ((6, 8, 3), [1, 1, 1])
    assert (coloured.image[0].tolist(), coloured.mask[0].tolist()) == ([[9, 8, 7], [1, 2, 3]], [0, 1])


@pytest.mark.parametrize(
    ("count", "read"), [(2, [1, 255, 255]), (255, [1, 255, 255]), (256, [1, 255, 65535])]
)
def test_255_is_unlabelled_unless_it_is_a_class(count, read):
    names = [f"c{index}" for index in range(count)]
    dataset = checked([(IMAGE[:1, :3], np.array([[1, 255, -1]]))], classes=names)
    sample = dataset.split("train")[0]
    assert (sample.mask.tolist(), dataset.ignore_index) == ([read], read[-1])
    assert dataset._conform(sample.replace(), "the transform").mask.tolist() == [read]


BAD = [
    (IMAGE, r"of type ndarray, but must be .* or an \(image, mask\) pair"),
    ((IMAGE, MASK, "a"), "of type tuple of 3"),
    ({"image": IMAGE, "masks": MASK}, "has no mask"),
    ((IMAGE > 0, MASK), "is bool"),
    ((IMAGE[None], MASK), r"shape \(1, 6, 8, 3\), but must be numbers of shape \(H, W, bands\)"),
    ((IMAGE, MASK.T), "(?s)size is 6x8, but its image is 8x6.*swapped"),
    ((IMAGE, IMAGE), r"mask is uint8 of shape \(6, 8, 3\)"),
    ((IMAGE, MASK * 7), r"(?s)value 7 .*not in the label map.*With 2 classes"),
    ((IMAGE, MASK / 255), "(?s)row 0, column 0 is not a whole number.*ToTensor"),
    ((IMAGE, MASK * np.int64(-100)), "value -100 at row 0"),
    ((IMAGE, MASK * np.int64(65537)), "value 65537 at row 0"),
    ((IMAGE, [[0], [0, 1]]), "cannot be made an array"),
    (Sample(lambda: None, MASK), "returned None"),
    (Sample(lambda: {}["key"], MASK), "raised KeyError: 'key'"),
]
BAD_BOXES = [
    ((IMAGE, MASK), "must be a surefoot.data.Sample or a dict, with image, boxes, labels"),
    ({"image": IMAGE, "labels": []}, "has no boxes"),
    (BOXES | {"image": IMAGE > 0}, "is bool"),
    (BOXES | {"boxes": [[1, 1, 4, 4]]}, r"shape \(1, 4\), but must be numbers of shape \(N, 5\)"),
    (BOXES | {"boxes": [[1, 1, 4, np.nan, 0]]}, "box 0 is .* must be finite"),
    (BOXES | {"boxes": [[1, 1, 4, -2, 0]]}, "negative side"),
    (BOXES | {"labels": [2]}, "label of box 0 is 2, but must be a whole number from 0 to 1"),
    (BOXES | {"labels": [-1]}, "label of box 0 is -1"),
    (BOXES | {"labels": [0.5]}, "label of box 0 is 0.5"),
    (BOXES | {"labels": ["sky"]}, r"whole numbers of shape \(1,\), one for each box"),
    (BOXES | {"labels": [0, 1]}, r"labels are int64 of shape \(2,\)"),
]


@pytest.mark.parametrize(
    ("task", "sample", "message"),
    [*(("segmentation", *case) for case in BAD), *(("rotated", *case) for case in BAD_BOXES)],
)
def test_a_bad_sample_is_named_by_the_check_and_after_a_transform(task, sample, message):
    dataset = checked([BOXES | {"mask": MASK}, sample], task)
    with pytest.raises(InputError, match=message) as in_check:
        dataset.report.raise_for_errors()
    with pytest.raises(InputError, match=message) as after:
        dataset._conform(sample, "the transform")
    assert (in_check.value.source, after.value.source) == ("train[1]", "the transform")


@pytest.mark.parametrize(
    ("splits", "classes", "message"),
    [
        ([(IMAGE, MASK)], CLASSES, "must be a dict by name"),
        ({"train": iter([])}, CLASSES, "not a sequence of samples"),
        ({"train": "folder"}, CLASSES, "not a sequence of samples"),
        ({"train": torch.utils.data.DataLoader([1])}, CLASSES, "is a DataLoader"),
        ({"train": torch.utils.data.Dataset()}, CLASSES, r"has no len\(\)"),
        ({"val": [], "valid": []}, CLASSES, "two splits are 'val'"),
        ({"train": []}, CLASSES, "holds no samples"),
        *(({}, classes, "must be a list of names") for classes in (2, "ab", [0, 1], {"a", "b"}, None)),
        ({"train": [(IMAGE, MASK)]}, ["a", "A"], "both named"),
        ({"train": [(IMAGE, MASK)]}, ["a"], "background is a class too"),
    ],
)
def test_bad_splits_and_classes(splits, classes, message):
    with pytest.raises(InputError, match=message):
        checked(Dataset(splits, classes).splits, classes=classes)


def test_likely_misreadings_are_pointed_out():
    assert "subtract 1" in checked([(IMAGE, MASK + 1)]).report.errors[0].hint
    assert any("mask > 0" in str(one) for one in checked([(IMAGE, MASK * 255)]).report.warnings)
    normalised = BOXES | {"boxes": [[0.5, 0.5, 0.2, 0.1, 0]]}
    assert "as if normalised" in checked([normalised], "rotated").report.errors[0].problem
    stray = BOXES | {"boxes": [[4, 3, 4, 2, 0], [90, 3, 4, 2, 0]], "labels": [0, 1], "name": "pier"}
    dataset = checked([stray], "rotated")
    assert str(dataset.report.warnings[0]).startswith("pier: box 1: the 'road' box is outside")
    assert dataset.split("train")[0].labels.tolist() == [0]


def statistics(dataset):
    report = json.loads(json.dumps(dataset.report.to_json()))
    return {
        key: value for key, value in report.items() if key not in ("root", "format", "findings", "cached")
    }


def test_samples_have_the_statistics_of_their_files(tmp_path):
    for root in (trees.camvid(tmp_path / "masks"), labelled(tmp_path / "boxes")):
        files = open_dataset(root)
        in_memory = {split: [one.replace() for one in part] for split, part in files.splits.items()}
        for splits in (in_memory, files.splits):
            assert statistics(checked(splits, files.task, files.classes)) == statistics(files)


def test_boxes_keep_their_corners_and_follow_a_models_classes():
    boxes = torch.tensor([[4, 3, 2, 4, 0.3]], dtype=torch.float64)
    empty = {"image": IMAGE, "boxes": [], "labels": []}
    dataset = checked([BOXES | {"boxes": boxes, "difficult": [1]}, empty], "rotated")._with_classes(["Road"])
    sample, nothing = dataset.split("train")
    np.testing.assert_allclose(sample.polygons, ops.box_corners(boxes))
    np.testing.assert_allclose(sample.boxes, [[4, 3, 4, 2, 0.3 - np.pi / 2]], atol=1e-6)
    assert (sample.labels.tolist(), sample.difficult.tolist(), nothing.boxes.shape) == ([0], [True], (0, 5))
    assert dataset._conform(sample.replace(boxes=[], labels=[]), "the transform").difficult.shape == (0,)


def test_a_random_image_and_mask_are_fetched_together_and_only_when_indexed(tmp_path):
    train, val = Made(rolled), Made(lambda count: Sample(IMAGE, MASK, name=f"v{count}"))
    dataset = checked({"train": train, "val": val})
    both = dataset._cached(tmp_path).split("trainval")[1::2]
    assert _registry.checked(dataset) is dataset
    assert [dataset._name("trainval", index) for index in (2, 4)] == ["train[2]", "v1"]
    assert (len(both), train.fetches, val.fetches) == (3, 3, 3)
    sample = both[0]
    np.testing.assert_array_equal(sample.image[..., 0], sample.mask * 200)
    assert (sample.replace().name, train.fetches, list(tmp_path.iterdir())) == ("train[1]", 4, [])


@pytest.mark.parametrize("task", ["segmentation", "rotated"])
def test_only_one_split_is_fetched(task):
    train = Made(rolled)
    dataset = checked({"train": train, "val": [BOXES | {"mask": MASK}]}, task, only="validation")
    assert (train.fetches, dataset.report.images, dataset.report.errors) == (0, {"val": 1}, ())


@pytest.mark.parametrize("change", [{"boxes": [[3, 3, 4, 2, 0.3]]}, {"labels": [0]}, {"image": IMAGE[:5]}])
def test_boxes_that_change_after_the_check_are_refused(change):
    changes = [{}, {"image": IMAGE // 2}, change]
    (sample,) = checked(Made(lambda count: BOXES | changes[count], 1), "rotated").split("train")
    np.testing.assert_array_equal(sample.image, IMAGE // 2)
    with pytest.raises(InputError, match=r"(?s)train\[0\]: .*transform="):
        sample.replace()


@pytest.mark.parametrize("task", ["segmentation", "rotated"])
def test_images_are_not_kept_and_never_fetched_by_two_threads(task):
    made, busy = [], threading.Lock()

    def make(count):
        assert busy.acquire(blocking=False)
        assert count >= 16 or sum(one() is not None for one in made) <= 1
        time.sleep(0.001)
        made.append(weakref.ref(image := IMAGE.copy()))
        busy.release()
        return BOXES | {"image": image, "mask": MASK}

    dataset = checked({"train": Made(make, 8), "val": Made(make, 8)}, task)
    assert dataset.report.ok and not any(one() is not None for one in made)
    with ThreadPoolExecutor(4) as pool:
        shapes = pool.map(lambda index: dataset.split("trainval")[index].image.shape, [0, 8, 1, 9] * 3)
        assert set(shapes) == {IMAGE.shape}


@pytest.mark.parametrize(("task", "make"), [("segmentation", rolled), ("rotated", with_boxes)])
def test_datasets_and_splits_pickle(task, make, tmp_path):
    dataset = checked({"train": Made(make), "val": Made(make)}, task)._cached(tmp_path)
    copy, samples = pickle.loads(pickle.dumps((dataset, dataset.split("trainval"))))
    assert (copy.report, samples[4].name, samples[4].image.shape) == (dataset.report, "val[1]", IMAGE.shape)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_worker_forked_during_a_fetch_can_fetch():
    inside, done = threading.Event(), threading.Event()

    def make(count):
        if count == 1:
            inside.set()
            done.wait(60)
        return IMAGE, MASK

    samples = checked(Made(make, 1)).split("train")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(samples.__getitem__, 0)
        inside.wait(60)
        worker = multiprocessing.get_context("fork").Process(
            target=samples.__getitem__, args=[0], daemon=True
        )
        worker.start()
        worker.join(30)
        done.set()
    assert worker.exitcode == 0


@pytest.fixture
def registry(monkeypatch, tmp_path):
    monkeypatch.setattr(_registry, "_FORMATS", {(one.task, one.name): one for one in _registry.all_formats()})
    monkeypatch.setenv("SUREFOOT_CACHE", str(tmp_path / "cache"))


def test_the_formats_are_tried_in_their_released_order():
    names = ["dota", "dota-v1.5", "dota-v2.0", "yolo", "coco", "ade20k", "cityscapes", "camvid", "folder"]
    order = [one.name for one in _registry.all_formats()]
    assert sorted(names, key=order.index) == names


@pytest.mark.parametrize("task", ["segmentation", "rotated"])
def test_a_registered_format_is_found_checked_and_cached(task, registry, tmp_path):
    def read(root):
        files = sorted(root.glob("shots/*.png"))
        samples = [BOXES | {"image": str(one), "mask": root / "masks" / one.name} for one in files]
        return Dataset({"training": samples}, CLASSES, defaults={"crop": (4, 4)})

    root = tmp_path / "data"
    trees.pair(root / "shots/a.png", root / "masks/a.png", np.eye(*SIZE, dtype=np.uint8))
    register_format(
        "Shots", task=task, recognise=lambda at: (at / "shots").is_dir(), read=read, folders=["Shots"]
    )
    dataset = open_dataset(root / "shots")
    assert (dataset.task, dataset.format, dataset.root, dataset.defaults) == (
        task,
        "shots",
        root,
        {"crop": (4, 4)},
    )
    assert "is part of the dataset" in dataset.report.warnings[0].problem
    assert (dataset.report.cached, dataset.split("train")[0].image.shape) == (False, (*SIZE, 3))
    report = json.loads(surefoot("check", root, "--json").succeeded().out)
    assert (report["format"], report["cached"], report["images"]) == ("shots", True, {"train": 1})
    (root / "shots/a.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"a\.png: is empty"):
        open_dataset(root, "SHOTS")


def test_bad_formats(registry, tmp_path):
    with pytest.raises(InputError, match="Did you mean 'rotated'"):
        register_format("a", task="rotate", recognise=Path.exists, read=list)
    with pytest.raises(InputError, match="`read` is 'file', but must be a function"):
        register_format("a", task="rotated", recognise=Path.exists, read="file")
    register_format("a", task="rotated", recognise=Path.exists, read=str)
    with pytest.raises(InputError, match="the format 'a': its `read` returned str"):
        open_dataset(tmp_path)


def test_formats_declare_their_defaults(tmp_path):
    assert open_dataset(trees.ade20k(tmp_path / "a")).defaults == {"crop": (512, 512), "short_side": 512}
    assert open_dataset(trees.cityscapes(tmp_path / "b")).defaults == {"crop": (512, 1024)}
