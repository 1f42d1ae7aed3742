"""Scans and labelled clouds from users' code and plugins' formats are treated as those in files are."""

import json
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from unittest.mock import patch

import numpy as np
import pytest
import torch

from surefoot import InputError
from surefoot._demo.lidar import POINT_RANGE, generate_streets
from surefoot.data import Dataset, Sample, _lidar, _points, _registry, open_dataset, register_format
from surefoot.data._inputs import find_frames, find_inputs, read_input, result_file
from surefoot.data._io.cache import Cache
from surefoot.data._lidar.geometry import points_of_boxes
from surefoot.data._points.photos import Cropping, PhotoChoice
from surefoot.data._points.store import Store
from surefoot.data._points.voxels import Preparation
from surefoot.data.transforms import Compose, GroundTruthSampling, RandomFlipRotateScale
from surefoot.data.transforms._points import Augmentation, ObjectDatabase, training_scene
from tests.data.lidar.trees import CAR_BOX, cloud, kitti_frame
from tests.data.points.fixtures import disk, prepare, sequences, windows, yards  # noqa: F401

CAR = {"points": cloud(), "boxes": [CAR_BOX], "labels": [0]}
WALL = {"points": cloud()[:, :3], "labels": np.arange(40) % 3 - 1}
TASKS = {"lidar": (_lidar, CAR), "points": (_points, WALL)}


class Made(torch.utils.data.Dataset):
    def __init__(self, make, count):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


def checked(task, samples, classes=("a", "b"), **splits):
    return TASKS[task][0].check(Dataset({"train": samples, **splits}, classes))


def statistics(dataset):
    found = json.loads(json.dumps(dataset.report.to_json(), allow_nan=False))
    return {key: value for key, value in found.items() if key not in ("format", "root", "cached")}


def as_tensors(samples, index):
    one = samples[index]
    arrays = {key: getattr(one, key) for key in ("points", "boxes", "labels")}
    tensors = {key: torch.tensor(value) for key, value in arrays.items() if value is not None}
    return tensors | {"views": list(one.views)}


def as_users(dataset):
    splits = {name: Made(partial(as_tensors, part), len(part)) for name, part in dataset.splits.items()}
    return Dataset(splits, dataset.classes)


def rng(seed=0):
    return np.random.default_rng(seed)


@pytest.fixture(scope="module")
def streets(tmp_path_factory):
    generate_streets(folder := tmp_path_factory.mktemp("streets"), train=4, val=1)
    return open_dataset(folder)


def test_scans_in_memory_are_checked_and_trained_on_as_their_files_are(streets, tmp_path):
    own = _lidar.check(as_users(streets))
    assert statistics(own) == statistics(streets)
    assert (own.task, own.root, own.split("val")[0].name) == ("lidar", None, "val[0]")
    scenes = []
    for dataset in (streets, own):
        database = ObjectDatabase.build(frames := dataset.split("trainval"), tmp_path)
        scenes.append(training_scene(frames[0], rng(), Augmentation(POINT_RANGE, (9, 9, 9)), database))
    np.testing.assert_equal(*scenes)


def test_clouds_and_views_in_memory_are_checked_and_prepared_as_their_files_are(yards):  # noqa: F811
    files = open_dataset(yards)
    own = _points.check(as_users(files))
    assert statistics(own) == statistics(files)
    made = [prepare(dataset.split("val")[1], dataset.table) for dataset in (files, own)]
    np.testing.assert_equal(*((vars(one.voxels), one.views) for one in made))
    crops = [
        Cropping((32, 64), 0.5, 4)(scene.photos, views.of(np.arange(len(voxels)))[0], *views[1:3], rng())
        for scene, voxels, views in made
    ]
    np.testing.assert_equal(*crops)
    bare = _points.check(own, choice=None)
    assert (bare.report.images["val"], _points.check(bare).report.images["val"]) == (0, 6)


def test_built_in_formats_declare_their_defaults(streets, windows, sequences, tmp_path):  # noqa: F811
    kitti = {"classes": ("Car", "Pedestrian", "Cyclist"), "point_range": (0, -39.68, -3, 69.12, 39.68, 1)}
    assert streets.defaults == kitti
    high = "Car 0 0 0 300 170 600 280 1.5 1.6 4 -2 -0.5 9 0"  # It stands at the sensor's height.
    kitti_frame(tmp_path, labels=high, points=cloud(centre=(10, 2, 0.75)))
    assert open_dataset(tmp_path).defaults == {"classes": ("Car",)}
    assert open_dataset(windows).defaults == {"radius": "cylinder", "colour": False}
    assert open_dataset(sequences).defaults == {"radius": None, "max_range": 50}


def test_a_checked_dataset_takes_another_choice_of_images(sequences):  # noqa: F811
    usual = open_dataset(sequences)
    other = _points.check(usual, choice=PhotoChoice(frame_step=1), only="val")
    assert [len(one.split("train")[0].views) for one in (usual, other)] == [2, 3]
    assert other.report.findings == usual.report.findings
    scan = other.split("trainval")[-1]
    assert (scan.points.shape, scan.labels.max() < 19) == ((len(scan.labels), 4), True)


def test_some_of_a_datasets_frames_keep_their_cameras(streets):
    some = _lidar.check(Dataset({"train": streets.split("train")[:2]}, streets.classes))
    assert [frame.image.shape[:2] == frame.camera.size for frame in some.split("train")] == [True, True]


@pytest.mark.parametrize("task", TASKS)
def test_arrays_paths_and_functions_give_the_same_sample(task, tmp_path):
    good = TASKS[task][1]
    paths = {key: tmp_path / f"{key}.npy" for key in ("points", "labels")}
    for key, path in paths.items():
        np.save(path, good[key])
    functions = {key: partial(np.load, path) for key, path in paths.items()}
    dataset = checked(task, [good, Sample(**good | paths, name="b"), good | functions], val=[good])
    assert dataset.report.ok
    assert [one.name for one in dataset.split("trainval")] == ["train[0]", "b", "train[2]"]
    for one in pickle.loads(pickle.dumps(dataset)).split("train"):
        assert isinstance(one, Sample)
        np.testing.assert_equal((one.points, one.labels), (good["points"], good["labels"]))


def test_intensity_and_colour_are_known_by_the_width(tmp_path):
    rows = np.column_stack([cloud(), np.full((40, 3), 51)])
    for columns, attributes in [(range(7), ("intensity", "colour")), ([0, 1, 2, 4, 5, 6], ("colour",))]:
        np.save(path := tmp_path / "a.npy", rows[:, columns])
        dataset = checked("points", [WALL | {"points": rows[:, columns]}, WALL | {"points": path}])
        assert dataset.report.attributes == attributes
        for scene in dataset.split("train"):
            np.testing.assert_allclose(scene.points, rows[:, columns], rtol=1e-6)


BAD = [
    ("lidar", {"points": np.zeros((9, 5))}, r"shape \(9, 5\), but must be numbers of shape \(N, 3 or 4\)"),
    ("lidar", {"points": None}, "has no points"),
    ("lidar", {"points": lambda: 1 / 0}, "raised ZeroDivisionError"),
    ("lidar", {"boxes": None}, "boxes"),
    ("lidar", {"boxes": [CAR_BOX[:5]]}, r"must be numbers of shape \(N, 7\)"),
    ("lidar", {"boxes": [[*CAR_BOX[:6], np.nan]]}, "box 0 .* must be finite"),
    ("lidar", {"boxes": [[*CAR_BOX[:6], 90]]}, "must be in radians"),
    ("lidar", {"boxes": [[1, 2, 3, 0, 1, 1, 0]]}, "above zero"),
    ("lidar", {"labels": [2]}, "label of box 0 is 2, but must be a whole number from -1 to 1"),
    ("lidar", {"labels": ["a"]}, "must be whole numbers"),
    ("lidar", {"labels": [0, 0]}, r"shape \(1,\), one for each box"),
    ("lidar", {"difficult": [True]}, "cannot be marked as difficult"),
    ("points", {"points": np.zeros((40, 5))}, r"\(N, 3 or 4 or 6 or 7\)"),
    ("points", {"labels": None}, "labels"),
    ("points", {"labels": np.zeros(39)}, r"shape \(40,\), one for each point"),
    ("points", {"labels": np.full(40, 0.5)}, "label of point 0 is 0.5"),
    ("points", {"labels": np.full(40, 255)}, "label of point 0 is 255"),
]


@pytest.mark.parametrize(("task", "change", "message"), BAD)
def test_a_bad_sample_is_named_whether_a_dataset_or_a_transform_gives_it(task, change, message):
    good = TASKS[task][1]
    dataset = checked(task, [good, good | change])
    with pytest.raises(InputError, match=rf"^train\[1\]: .*{message}"):
        dataset.report.raise_for_errors()
    with pytest.raises(InputError, match=f"^the transform: .*{message}"):
        dataset._conform(good | change, "the transform")


@pytest.mark.parametrize("task", TASKS)
def test_what_a_transform_returns(task):
    good = TASKS[task][1]
    dataset = checked(task, [good])
    made = dataset._conform(dataset.split("train")[0].replace(), "t")
    np.testing.assert_equal((made.points, made.labels), (good["points"], good["labels"]))
    assert task == "points" or made.box_points.tolist() == [40]
    with pytest.raises(InputError, match=r"t: point 0 .* must be finite"):
        dataset._conform(good | {"points": good["points"] * np.nan}, "t")
    with pytest.raises(InputError, match="t: is of type NoneType"):
        dataset._conform(None, "t")


def test_bad_views_are_named(yards):  # noqa: F811
    camera, image = open_dataset(yards).split("val")[0].views[0]
    for views, message in [([(camera, image[1:])], "its camera's size"), ([image], "must be a pair")]:
        with pytest.raises(InputError, match=rf"train\[0\]: .*views\[0\].*{message}"):
            checked("points", [WALL | {"views": views}]).report.raise_for_errors()


@pytest.mark.parametrize("task", TASKS)
def test_random_augmentation_inside_a_dataset_is_refused(task):
    good, noise = TASKS[task][1], rng()
    dataset = checked(task, Made(lambda _: good | {"points": good["points"] + noise.random() / 9}, 1))
    with pytest.raises(InputError, match=r"(?s)train\[0\]: has changed.*transform="):
        _ = dataset.split("train")[0].points


def test_a_view_that_changes_is_refused(yards):  # noqa: F811
    (camera, image), noise = open_dataset(yards).split("val")[0].views[0], rng()
    dataset = checked("points", Made(lambda _: WALL | {"views": [(camera, noise.permutation(image))]}, 1))
    with pytest.raises(InputError, match="transform="):
        dataset.split("train")[0].photos[0].read()


@pytest.mark.parametrize("task", TASKS)
def test_samples_are_fetched_one_at_a_time_and_let_go(task):
    good, alive, busy = TASKS[task][1], [], threading.Lock()

    def make(_):
        assert busy.acquire(blocking=False)
        time.sleep(0.002)
        alive.append(weakref.ref(points := good["points"].copy()))
        busy.release()
        return good | {"points": points}

    samples = checked(task, Made(make, 8)).split("train")
    assert (len(alive), any(one() is not None for one in alive)) == (8, False)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda one: len(one.points), samples)) == [40] * 8
    child = get_context("fork").Process(target=lambda: samples[0].points)
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_no_cache_serves_other_content(disk, yards, tmp_path):  # noqa: F811
    for seed in (0, 1):
        frames = checked("lidar", [CAR | {"points": cloud(seed=seed)}]).split("train")
        np.testing.assert_array_equal(ObjectDatabase.build(frames, tmp_path).points, cloud(seed=seed))
    camera, image = open_dataset(yards).split("val")[0].views[0]
    masked = replace(camera, mask=torch.zeros(camera.size, dtype=torch.bool))
    changes = [{}, {"points": cloud(seed=1)[:, :3]}, {"labels": np.zeros(40)}]
    changes += [{"views": [(one, image)]} for one in (camera, masked)]
    for again in (False, True):
        for change in changes:
            dataset = checked("points", [WALL | change])
            (scene,) = dataset.split("train")
            entry = Store(Cache(tmp_path, "voxels"), Preparation(0.15, (), 20.0, dataset.table)).entry(scene)
            assert entry.is_ready() == again
            entry.open()


@pytest.fixture
def plugin(tmp_path):
    """Registers a format of text files for a task, and gives a folder of them."""

    def register(task):
        def read(root):
            splits = {}
            for path in sorted(root.glob("*/*.xyz")):
                truth = {} if path.parent.name == "test" else TASKS[task][1]
                sample = Sample(**truth | {"points": partial(np.loadtxt, path)}, name=f"../{path.stem}")
                splits.setdefault(path.parent.name, []).append(sample)
            return Dataset(splits, ["a", "b"], defaults={"epochs": 3})

        for split in ("train", "test"):
            (tmp_path / split).mkdir()
            np.savetxt(tmp_path / split / "0.xyz", cloud())
        register_format("xyz", task=task, recognise=lambda root: any(root.glob("train/*.xyz")), read=read)
        return tmp_path

    _registry.all_formats()
    with patch.dict(_registry._FORMATS):
        yield register


@pytest.mark.parametrize("task", TASKS)
def test_a_registered_format_is_opened_and_predicted_on(task, plugin):
    def found(path):
        if task == "lidar":
            return [(frame, frame.points) for frame in find_frames([path])]
        inputs = find_inputs([path], PhotoChoice(), skip=[], warn=print)
        return [(one.scene, read_input(one, PhotoChoice())[1].rows()) for one in inputs]

    dataset = open_dataset(root := plugin(task))
    assert (dataset.task, dataset.format, dataset.root, dataset.defaults) == (
        task,
        "xyz",
        root,
        {"epochs": 3},
    )
    assert "1 train, 1 unlabelled" in dataset.report.summary()
    assert [one.name for one, _ in found(root)] == ["test/0", "train/0"]
    for path in (root / "test", root / "test/0.xyz"):
        ((one, points),) = found(path)
        assert one.source == root / "test/0.xyz"
        np.testing.assert_array_equal(points, cloud())


def test_a_result_file_is_the_plain_one_unless_its_format_has_another(sequences, plugin, tmp_path):  # noqa: F811
    plugin("points")
    (scene,) = open_dataset(sequences).split("val")
    assert (
        result_file("semantickitti", tmp_path, scene)[0] == tmp_path / "sequences/08/predictions/000000.label"
    )
    for format in ("xyz", "not installed", None):
        assert result_file(format, tmp_path, scene) == (tmp_path / "predictions/08/000000.npy", np.int16)


def test_the_public_transforms_are_those_of_training(streets):
    frames = streets.split("train")
    transform = Compose([GroundTruthSampling(streets, (9, 5, 0)), RandomFlipRotateScale()])
    how = Augmentation((-99,) * 3 + (99,) * 3, (9, 5, 0))
    for seed, frame in enumerate(frames):
        made = transform(frame, rng(seed))
        points, boxes, labels = training_scene(frame, rng(seed), how, ObjectDatabase.build(frames, None))
        assert len(made.boxes) > len(frame.boxes)
        np.testing.assert_equal((made.boxes, made.labels), (boxes, labels))
        np.testing.assert_equal(np.sort(made.points, 0), np.sort(points, 0))
        assert all(map(len, points_of_boxes(made.points, made.boxes)))


def test_labelled_points_are_moved_without_their_attributes():
    rows = np.column_stack([cloud(), np.full((40, 3), 51.0)])
    moved = RandomFlipRotateScale(scale=(1, 1))(Sample(**WALL | {"points": rows}), rng())
    np.testing.assert_equal(
        (moved.points[:, 2:], moved.labels, moved.boxes), (rows[:, 2:], WALL["labels"], None)
    )
    np.testing.assert_allclose(np.hypot(*moved.points.T[:2]), np.hypot(*rows.T[:2]))
    assert not np.allclose(moved.points, rows)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: RandomFlipRotateScale(max_rotation=45), "max_rotation is 45, but must be .* radians"),
        (lambda _: RandomFlipRotateScale(scale=2), "scale is 2"),
        (lambda _: RandomFlipRotateScale()(Sample(), rng()), "has no points"),
        (lambda _: RandomFlipRotateScale()(Sample(**CAR | {"boxes": [[1] * 5]}), rng()), r"\(N, 7\)"),
        (lambda _: GroundTruthSampling([CAR]), "must be a surefoot.data.Dataset"),
        (lambda dataset: GroundTruthSampling(dataset, (1, 2)), "one for each of"),
        (lambda dataset: GroundTruthSampling(dataset, classes=["cars"]), "Did you mean 'Car'"),
    ],
)
def test_a_misused_transform_says_what_it_takes(streets, call, message):
    with pytest.raises(InputError, match=message):
        call(streets)
