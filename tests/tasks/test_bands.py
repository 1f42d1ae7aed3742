"""Training, scoring and predicting on images that are not 8-bit RGB."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import surefoot
from surefoot import InputError
from surefoot._stored import load_tensors, save_tensors
from surefoot.data import Dataset, Sample, open_dataset, read_image
from surefoot.data._registry import checked
from surefoot.models import create_model, register_model
from surefoot.models.layers import create_backbone
from tests.cli.program import history, read_json
from tests.data.rasters import noise, write_tiff
from tests.data.trees import save
from tests.tasks import exported, rotated

pytestmark = pytest.mark.usefixtures("no_report")

QUICK = {"batch_size": 2, "device": "cpu", "workers": 0}
CLASSES = ["land", "water"]
WATER = np.zeros((32, 32), np.uint8)
WATER[8:24, 8:24] = 1
MISSING = np.arange(32) < np.full((32, 1), 4)


def per_pixel(num_classes, *, in_channels=3):
    return nn.Conv2d(in_channels, num_classes, 1)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr("surefoot.models._spec._MODELS", dict(surefoot.models._spec._MODELS))
    register_model("per_pixel", per_pixel, task="segmentation", recipe={"lr": 0.2, "steps": 20})


def scene(seed):
    """Only the fifth band shows the water. Where there is no data, the labels are wrong."""
    pixels = np.random.default_rng(seed).integers(7700, 7720, (32, 32, 5)).astype("i2")
    pixels[..., 4] += 160 * WATER
    pixels[MISSING] = -9999
    return pixels


@pytest.fixture
def lakes(tmp_path):
    for seed, split in enumerate(["train", "train", "val"]):
        write_tiff(tmp_path / f"lakes/images/{split}/{seed}.tif", scene(seed), nodata=-9999)
        write_tiff(tmp_path / f"lakes/masks/{split}/{seed}.tif", WATER | MISSING)
    (tmp_path / "lakes/classes.txt").write_text("\n".join(CLASSES))
    return tmp_path / "lakes"


@pytest.mark.parametrize("way", ["whole", "cached", "windows"])
def test_a_fifth_band_is_learnt_and_nodata_is_ignored(lakes, tmp_path, monkeypatch, way, device):
    if way == "windows":
        monkeypatch.setattr("surefoot.data._bands.LARGE_PIXELS", 0)
        monkeypatch.setattr("surefoot.data._segmentation.dataset.LARGE_PIXELS", 0)
        monkeypatch.setattr("surefoot._tasks.large_rasters.MOST_VALUES_WHOLE", 0)
    options = {"device": device.type} | ({} if way == "whole" else {"decoded_cache": tmp_path / "cache"})
    assert surefoot.train("per_pixel", lakes, tmp_path / "run", **QUICK | options)["miou"] == 100
    assert any(one.stat().st_size > 20_000 for one in (tmp_path / "cache").rglob("*")) == (way == "cached")
    report = open_dataset(lakes).report
    assert (report.class_pixels["val"], report.ignored_pixels["val"]) == ((640, 256), 128)
    record, valid = read_json(tmp_path / "run/run.json"), np.concatenate([scene(n)[~MISSING] for n in (0, 1)])
    assert np.allclose(record["mean"], valid.mean(0)) and np.allclose(record["std"], valid.std(0))
    surefoot.load(tmp_path / "run", device=device.type).predict_files(lakes / "images/val", out=tmp_path)
    assert (np.array(Image.open(tmp_path / "masks/2.png")) == np.where(MISSING, 255, WATER)).all()
    assert np.array(Image.open(tmp_path / "overlays/2.jpg"))[:, :2].mean() < 20


def test_values_far_from_those_of_training_give_a_warning_and_do_not_overflow(tmp_path, device):
    image, options = (WATER / 100 + 5).astype("f4"), QUICK | {"device": device.type, "precision": "float16"}
    surefoot.train(
        "per_pixel", {"train": [(image, WATER)] * 2}, tmp_path, classes=CLASSES, steps=1, **options
    )
    model = surefoot.load(tmp_path, device=device.type)
    with pytest.warns(UserWarning, match="where band 1 had a mean of 5.00.*set nodata="):
        assert np.isfinite(model.predict(np.where(MISSING, -9999, image), probabilities=True)).all()


@pytest.mark.parametrize(("usual", "is_said"), [(900, True), (60_000, False)])
def test_the_greatest_value_may_be_nodata_unless_others_are_near_it(tmp_path, capsys, usual, is_said):
    pairs = [(np.where(MISSING, 65535, usual).astype("u2"), WATER)] * 2
    surefoot.train("per_pixel", {"train": pairs}, tmp_path, classes=CLASSES, steps=1, **QUICK)
    assert ("nodata=65535" in capsys.readouterr().err) == is_said


def test_a_saturated_fourth_band_is_not_taken_for_alpha(lakes, tmp_path):
    for seed, file in enumerate(sorted(lakes.glob("images/*/*.tif"))):
        pixels = noise(4, "u1", (32, 32), seed)
        pixels[: 24 * (seed == 2), :, 3] = 255
        write_tiff(file, pixels)
    assert "is read as the others' band 4" in open_dataset(lakes).report.warnings[0].problem
    surefoot.train("per_pixel", lakes, tmp_path / "run", steps=1, **QUICK)
    model = surefoot.load(tmp_path / "run")
    assert np.array_equal(*(model.predict(one, probabilities=True) for one in (Sample(file), pixels)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fast_scnn", "oriented_rcnn"])
def test_bands_train_in_a_graph_and_in_float16_as_they_do_without(name, tmp_path):
    image, small = np.tile(scene(0), (3, 3, 1)), rotated.SMALL if name == "oriented_rcnn" else {}
    truth = {"boxes": [[48, 48, 16, 16, 0]], "labels": [0]} if small else {"mask": np.tile(WATER, (3, 3))}
    data, losses = dict.fromkeys(["train", "val"], [Sample(image, **truth)] * 4), []
    plan = {"steps": 8, "log_every": 1, "optimizer": "sgd", "lr": 1e-6, "nodata": -9999, "classes": CLASSES}
    for graph, precision in (False, "float32"), (True, "float32"), (False, "float16"):
        run, options = tmp_path / f"{graph}{precision}", QUICK | small | plan | {"device": "cuda"}
        surefoot.train(name, data, run, cuda_graph=graph, precision=precision, **options)
        losses.append([row["train/loss"] for row in history(run) if "train/loss" in row])
    assert losses[1] == pytest.approx(losses[0], rel=0.1)
    assert np.isfinite(losses[2]).all() and losses[2][0] == pytest.approx(losses[0][0], rel=0.1)


@pytest.mark.filterwarnings("ignore:an image has values far")  # Its arrays do not declare their nodata.
def test_chosen_bands_are_kept_by_the_run(lakes, tmp_path):
    run = tmp_path / "run"
    surefoot.train("per_pixel", lakes, run, bands="5,1", **QUICK)
    model, file = surefoot.load(run), lakes / "images/val/2.tif"
    assert model.evaluate()["miou"] == 100
    for image in Sample(file), read_image(file, bands="all"), scene(2).transpose(2, 0, 1):
        assert (model.predict(image) == WATER)[~MISSING].all()
    masked = model.predict(np.ma.masked_equal(scene(2), -9999), probabilities=True)
    assert np.array_equal(masked, model.predict(Sample(file), probabilities=True))
    model.predict_files(file, out=tmp_path / "out")
    picture = np.array(Image.open(tmp_path / "out/overlays/2.jpg")).astype(int)
    assert picture[12:20, 12:20].mean() - picture[26:, 8:].mean() > 40

    two = write_tiff(tmp_path / "two.tif", scene(2)[..., [0, 4]], nodata=-9999)
    with pytest.raises(
        InputError, match=r"(?s)two.tif.*is 2 bands of int16, but the run takes bands 5,1 of 5"
    ):
        model.predict_files(two, out=tmp_path / "other")
    assert (surefoot.load(run, bands=(2, 1)).predict(Sample(two)) == WATER)[~MISSING].all()
    six = np.dstack([scene(2), scene(2)[..., 0]])
    assert (surefoot.load(run, bands=(5, 1)).predict(six) == WATER)[~MISSING].all()
    for image, problem in (
        (six, "6 bands"),
        (noise(5, "u1"), "5 bands of uint8"),
        (noise(5, "f4") / 3, "no value is above 1"),
    ):
        with pytest.raises(InputError, match=problem):
            model.predict(image)

    write_tiff(lakes / "images/train/0.tif", scene(0) + 50)
    surefoot.train("per_pixel", lakes, run, resume=True, steps=21, device="cpu")
    assert surefoot.load(run)._task.description["mean"] == model._task.description["mean"]
    surefoot.train(
        "per_pixel", lakes, tmp_path / "all", pretrained=run, bands="5,1,2,3", steps=1, lr=1e-9, **QUICK
    )
    before, after = (surefoot.load(one).module.weight for one in (run, tmp_path / "all"))
    assert after.shape[1] == 4 and torch.allclose(before.sum(1), after.sum(1), atol=1e-5)


def test_an_rgb_run_refuses_other_bands_and_an_old_one_reads_them_as_it_did(tmp_path):
    pairs, run = [(noise(3, "u1", (32, 32)), WATER)] * 2, tmp_path / "run"
    surefoot.train("per_pixel", {"train": pairs}, run, classes=CLASSES, steps=1, **QUICK)
    four = write_tiff(tmp_path / "four.tif", pixels := noise(4, "u1"))
    thermal = save(tmp_path / "thermal.png", scene(0)[4:, 4:, 4].astype("u2"))
    model = surefoot.load(run)
    expected = model.predict(pixels[..., :3], probabilities=True)
    for file, problem in (four, "(?s)4 bands of uint8.*bands=.1, 2, 3"), (thermal, "one grey"):
        with pytest.raises(InputError, match=problem):
            model.predict(Sample(file))
    assert np.array_equal(
        surefoot.load(run, bands="1,2,3").predict(Sample(four), probabilities=True), expected
    )

    stored = load_tensors(run / "model.safetensors", "model")
    del stored.header["settings"]["bands"]
    save_tensors(stored.path, "model", stored.header, stored.tensors)
    with pytest.warns(UserWarning, match="only the first 3"):
        assert np.array_equal(surefoot.load(run).predict(Sample(four), probabilities=True), expected)
    with pytest.warns(UserWarning, match="one flat grey"):
        surefoot.load(run).predict(Sample(thermal))


def test_an_orthophotos_clear_pixels_are_not_trained_on_or_scored(lakes, tmp_path):
    for file in lakes.glob("images/*/*.tif"):
        write_tiff(file, np.dstack([60 + 100 * WATER] * 3 + [~MISSING * np.uint8(255)]))
    assert surefoot.train("per_pixel", lakes, tmp_path / "run", **QUICK)["miou"] == 100
    assert "bands" not in read_json(tmp_path / "run/run.json")
    with pytest.raises(InputError, match="the run that is resumed takes"):
        surefoot.train("per_pixel", lakes, tmp_path / "run", resume=True, bands=(3, 2, 1), device="cpu")


def test_arrays_train_a_module_with_a_transform(tmp_path, capsys):
    pairs = [(scene(seed)[..., 4], WATER) for seed in range(2)]
    data, options = (
        {"train": pairs, "val": pairs},
        {"classes": CLASSES, "lr": 0.2, "overwrite": True, **QUICK},
    )

    def mirrored(image, mask):
        return image[::-1], mask[::-1]

    for channels in 1, 3:
        net = nn.Conv2d(channels, 2, 1)
        assert surefoot.train(net, data, tmp_path, mirrored, nodata=-9999, steps=20, **options)["miou"] == 100
    surefoot.train(net, data, tmp_path, lambda image, mask: (image.clip(0, 1), mask), steps=1, **options)
    said = " ".join("".join(capsys.readouterr()).split())
    assert said.count("set nodata=-9999") == said.count("the transform leaves no value above 1") == 1
    with pytest.raises(InputError, match=r"\(N, 5, H, W\)"):
        surefoot.train(net, {"train": [(scene(0), WATER)] * 2}, tmp_path, steps=1, **options)
    with pytest.raises(InputError, match="is 1 band of int16, so it has no band 2"):
        surefoot.train(net, data, tmp_path, bands=2, **options)


def test_a_detector_takes_any_bands(tmp_path, monkeypatch):
    samples = [
        Sample(np.tile(scene(n), (2, 2, 1)), boxes=[[16, 16, 16, 16, 0]], labels=[0]) for n in range(2)
    ]
    options = {"nodata": -9999, "resize": 0.75, "score_threshold": 0, "steps": 1, **QUICK, **rotated.SMALL}
    surefoot.train("oriented_rcnn", {"train": samples, "val": samples}, tmp_path, classes=["lake"], **options)
    model = surefoot.load(tmp_path)
    file = write_tiff(tmp_path / "a.tif", samples[0].image)
    assert model.predict(Sample(file)).scores.isfinite().all() and model.predict_files(
        file, out=tmp_path / "out"
    )
    assert torch.equal(model.predict(Sample(file)).boxes, model.predict(samples[0]).boxes)
    monkeypatch.setattr("surefoot._tasks.large_rasters.MOST_VALUES_WHOLE", 0)
    scored = Dataset({"val": [samples[0].replace(image=file)]}, ["lake"])
    scored.task = "rotated"
    loaded = model._task.preprocess(model._task.samples(checked(scored), "val")[0])
    assert loaded.resized is None and model._task.draw(loaded).panels["Errors"].dtype == np.uint8
    assert torch.allclose(model._task.predict(loaded).boxes, model.predict(samples[0]).boxes, atol=1e-3)


def test_an_exported_file_takes_the_chosen_bands_as_floats(lakes, tmp_path):
    exported.unlogged()
    surefoot.train("per_pixel", lakes, tmp_path / "run", bands="5,1", **QUICK)
    session = exported.opened(surefoot.load(tmp_path / "run").export(tmp_path / "a.onnx"))
    image = read_image(lakes / "images/val/2.tif", bands="all")
    (masks,) = session.run(None, {"images": image[None][..., [4, 0]]})
    assert exported.facts(session)["bands"] == [5, 1] and (masks[0] == WATER)[~MISSING].all()


@pytest.mark.parametrize("bands", [1, 2, 7])
def test_a_pretrained_first_layer_answers_grey_as_it_did_and_is_not_frozen(tmp_path, bands):
    save_file(timm.create_model("test_resnet").state_dict(), file := tmp_path / "a.safetensors")
    rgb, other = (create_backbone("test_resnet", file, freeze=True, in_channels=n) for n in (3, bands))
    grey = torch.randn(1, 1, 32, 32)
    assert torch.allclose(rgb(grey.repeat(1, 3, 1, 1))[0], other(grey.repeat(1, bands, 1, 1))[0], atol=1e-4)
    trained = [{name for name, one in net.named_parameters() if one.requires_grad} for net in (rgb, other)]
    assert trained[1] - trained[0] == {"body.conv1.0.weight"}


@pytest.mark.parametrize("name", ["fast_scnn", "bisenetv2", "icnet", "lraspp", "pspnet"])
def test_every_segmenter_takes_any_bands(name):
    model = create_model(
        name, 2, in_channels=5, **({"backbone": "resnet18"} if name == "pspnet" else {})
    ).eval()
    assert model(torch.zeros(1, 5, 32, 32)).logits.shape[1] == 2 and model.options["in_channels"] == 5
