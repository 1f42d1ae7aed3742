"""`surefoot.load`, on the stored runs of each task, agrees with the commands."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import surefoot
from surefoot._stored import load_tensors, save_tensors
from surefoot.data._points.dataset import read_cloud
from tests.cli import program
from tests.data.points.fixtures import checked
from tests.released.make import INPUTS


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).parents[1] / "released/format-1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def test_an_array_a_tensor_and_a_picture_give_the_mask_of_their_file(stored, tmp_path, device):
    model, data = surefoot.load(stored / "segmentation/run", device=device), stored / "segmentation/data"
    assert model.predict_files(data / "images/val", out=tmp_path) == 1
    image, mask = INPUTS["segmentation"](data), np.array(Image.open(min((tmp_path / "masks").iterdir())))
    for given in (
        image,
        image.transpose(2, 0, 1),
        torch.tensor(image, device=device),
        Image.fromarray(image).convert("RGBA"),
    ):
        assert np.array_equal(model.predict(given), mask)
    for mode in ("YCbCr", "HSV", "1"):
        picture = Image.fromarray(image).convert(mode)
        assert np.array_equal(model.predict(picture), model.predict(np.array(picture.convert("RGB"))))
    assert model.predict(image[::-1, :, 0]).shape == mask.shape


def test_scores_are_those_of_the_command(stored):
    run, data = stored / "segmentation/run", stored / "segmentation/data"
    printed = program.surefoot("eval", run, "--data", data, "--json", "--device", "cpu", "short_side=32").out
    assert surefoot.load(str(run), device="cpu", short_side=32).evaluate(str(data)) == json.loads(printed)


@pytest.mark.parametrize(("task", "width"), [("rotated", 5), ("lidar", 7)])
def test_detections_have_no_batch_axis(stored, task, width, device):
    model = surefoot.load(stored / task / "run", device=device, min_score=0)
    boxes, scores, labels = model.predict(INPUTS[task](stored / task / "data"))
    assert boxes.shape == (len(scores), width) and 0 <= labels.min() <= labels.max() < len(model.classes)
    assert torch.equal(scores, scores.sort(descending=True).values)


def test_views_in_memory_give_the_labels_of_their_files(stored, tmp_path):
    model, data = surefoot.load(stored / "points/run", device="cpu"), stored / "points/data"
    (scene,) = checked(data, choice=model._task.choice).split("val")
    model.predict_files(scene.source, out=tmp_path)
    views, points = list(scene.views), read_cloud(scene.source).points
    labels = model.predict(points, views)
    assert (labels == np.load(min(tmp_path.rglob("*.npy")))).mean() > 0.999
    assert (labels != model.predict(points, None)).any()
    assert np.array_equal(labels, model.predict(points, iter(views)))
    assert model.predict(points[:0], views).shape == (0,)
    with pytest.raises(surefoot.InputError, match=r"image of views\[0\].*camera's size"):
        model.predict(points, [(views[0][0], views[0][1][1:])])


@pytest.mark.parametrize(
    ("task", "arguments", "message"),
    [
        ("segmentation", [np.zeros((8, 8, 3))], "float64, but must be uint8"),
        ("segmentation", [np.zeros((8, 8, 4), np.uint8)], "drops alpha"),
        ("rotated", ["photo.jpg"], "use predict_files"),
        ("lidar", [np.zeros((9, 5))], r"\(N, 3 or 4\)"),
        ("lidar", [np.zeros((9, 4)), [None]], "takes no views"),
        ("segmentation", [Image.new("I;16", (8, 8))], "uint16, but must be uint8"),
        ("segmentation", [np.zeros((8, 8), np.uint8)] * 2, "takes no views"),
        ("points", [np.zeros((9, 3)), 1], r"a list of \(camera, image\) pairs"),
        ("points", [np.zeros((9, 4))], r"\(N, 3\): x, y, z"),
        ("points", [np.zeros((9, 3)), [None]], "a pair of a structures.Camera and its image"),
    ],
)
def test_mistakes_are_named(stored, task, arguments, message):
    with pytest.raises(surefoot.InputError, match=message):
        surefoot.load(stored / task / "run", device="cpu").predict(*arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: surefoot.load(None), "run is NoneType, but must be a path"),
        (lambda: surefoot.load("run/run.json"), "is neither a run's folder nor its weights"),
        (lambda: surefoot.load("~draft"), "~draft: does not exist"),
        (lambda: surefoot.load("run").predict_files(["data"], out="out"), "Spread a list out"),
        (lambda: surefoot.load("run").predict_files("run/run.json", out="out"), "Give an image in one"),
        (lambda: surefoot.load("run").evaluate("data", None), "no .*split"),
        (
            lambda: surefoot.load("run").evaluate("../lidar/data"),
            "as 'kitti', which is for centerpoint, pointpillars",
        ),
        (
            lambda: surefoot.train("pointpillars", "../rotated/data", "new"),
            "which is for oriented_rcnn",
        ),
        (
            lambda: surefoot.train("pointpillars", "../lidar/data", "new", pretrained="resnet18"),
            "no backbone",
        ),
        (lambda: surefoot.train("fast_scnn", "data", "new", pretrained="rnu"), "rnu: does not exist"),
        (lambda: surefoot.train(torch.nn.ReLU, "data", "new"), "model is the class ReLU.*\n.*register_model"),
        (lambda: surefoot.train("fast_scnn", "data", "run", overwrite="false"), "must be True or False"),
    ],
)
def test_mistaken_arguments_are_named(stored, monkeypatch, call, message):
    monkeypatch.chdir(stored / "segmentation")
    with pytest.raises(surefoot.InputError, match=message):
        call()


def test_the_commands_name_a_run_or_a_dataset_of_the_wrong_kind(stored, tmp_path):
    run = stored / "points/run"
    program.surefoot("eval", run, "--data", stored / "lidar/data").failed(
        "which is for centerpoint, pointpillars"
    )
    for own in (run, run / "model.safetensors"):
        program.surefoot("import-weights", "pspnet", own, "--out", tmp_path).failed("needs no importing")


def test_a_tilde_is_the_home_folder(stored, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(stored))
    monkeypatch.chdir(tmp_path)
    run, images = "~/segmentation/run", "~/segmentation/data/images/val"
    program.surefoot("predict", run, images, "--out=~/by_command").succeeded()
    surefoot.load(run).predict_files(images, out="~/by_python")
    assert program.contents(stored / "by_command") == program.contents(stored / "by_python") != {}
    assert not any(tmp_path.iterdir())


def test_settings_may_be_numpy_or_torch_numbers(stored):
    given = {
        "short_side": np.int64(32),
        "window": (np.int32(8), torch.tensor(16)),
        "overlap": np.float32(0.5),
    }
    settings = surefoot.load(stored / "segmentation/run", **given)._task.settings
    assert (settings.short_side, settings.window, settings.overlap) == (32, (8, 16), 0.5)


def rewritten(run, folder, change):
    stored = load_tensors(run / "model.safetensors", "model")
    change(stored.header)
    save_tensors(folder / "model.safetensors", "model", stored.header, stored.tensors)
    return folder


def test_a_setting_newer_than_the_run_keeps_its_default(stored, tmp_path):
    run = rewritten(stored / "lidar/run", tmp_path, lambda header: header["settings"].pop("nms_iou"))
    assert surefoot.load(run, device="cpu")._task.settings.nms_threshold == 0.01


def test_a_missing_key_of_the_task_is_named(stored, tmp_path):
    run = rewritten(stored / "rotated/run", tmp_path, lambda header: header.pop("mean"))
    with pytest.raises(surefoot.InputError, match=r"model\.safetensors: is damaged: it has no 'mean'"):
        surefoot.load(run, device="cpu")


def test_a_run_finds_its_own_data(streets, tmp_path, no_report):
    surefoot.train("fast_scnn", streets, tmp_path, steps=1, batch_size=2, crop=32, device="cpu")
    scores = surefoot.train("fast_scnn", None, tmp_path, resume=True, steps=2, device="cpu")
    assert surefoot.load(tmp_path, device="cpu").evaluate() == scores
    with pytest.raises(surefoot.InputError, match="data"):
        surefoot.train("fast_scnn", None, tmp_path / "new")
