import json
import resource
import shutil
from functools import partial

import numpy as np
import pytest
from PIL import Image

from tests.cli.program import contents, read_json, surefoot, surefoot_process, train
from tests.data.trees import cityscapes, flat, pair, save

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def run(streets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(streets, folder, steps=40, batch_size=4, crop=64, lr=0.01).succeeded()
    return folder


def scores(run, data, *words):
    return json.loads(surefoot("eval", run, "--data", data, "--json", "--device=cpu", *words).succeeded().out)


def predict(run, out, *words):
    return surefoot("predict", run, *words, "--out", out, "--device=cpu")


def pixels(folder):
    return np.concatenate([np.array(Image.open(path)).ravel() for path in sorted(folder.glob("*.png"))])


def noise(path, height=20, width=30):
    return save(path, np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def test_eval_gives_the_score_at_the_end_of_training(run, streets):
    final = read_json(run / "scores.json")["val"]
    for given in (run, run / "model.safetensors", run / "checkpoint-00000040.safetensors"):
        assert scores(given, streets) == final
    assert f"{final['miou']:.2f}" in surefoot("eval", run, "--data", streets, "--device=cpu").out


@pytest.mark.parametrize(
    ("split", "settings"),
    [
        ("val", []),
        ("train", []),
        ("val", ["inference=sliding", "window=48", "overlap=0.5"]),
        ("val", ["short-side=96"]),
    ],
)
def test_eval_agrees_with_the_masks_that_predict_writes(split, settings, run, streets, tmp_path):
    predict(run, tmp_path, streets / "images" / split, *settings).succeeded()
    truth, found = pixels(streets / "masks" / split), pixels(tmp_path / "masks")
    truth, found = truth[truth != 255], found[truth != 255]
    assert len(np.unique(found)) > 1
    ious = [
        ((truth == value) & (found == value)).sum() / ((truth == value) | (found == value)).sum()
        for value in np.union1d(truth, found)
    ]
    reported = scores(run, streets, "--split", split, *settings)
    # Images are scored in batches and predicted singly, which may round a tie the other way.
    assert reported["miou"] == pytest.approx(100 * np.mean(ious), abs=0.01)
    assert reported["pixel_accuracy"] == pytest.approx(100 * np.mean(truth == found), abs=0.01)
    assert (reported == scores(run, streets)) == (split == "val" and not settings)


def test_eval_keeps_the_short_side_of_training(streets, tmp_path):
    train(streets, tmp_path, steps=15, lr=0.01, short_side=128).succeeded()
    final = read_json(tmp_path / "scores.json")["val"]
    assert scores(tmp_path, streets) == scores(tmp_path, streets, "short_side=Auto") == final
    assert scores(tmp_path, streets, "short_side=none") != final


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["--split", "test"], "has no labelled split 'test'"),
        (["inferense=sliding"], "Did you mean 'inference'?"),
        (["lr=1"], "lr can be set only in training"),
        (["--device", "tpu"], "unknown device"),
        (["--device", "cuda:99"], "there is no cuda:99"),
    ],
)
def test_eval_names_a_bad_argument(words, phrase, run, streets):
    assert not surefoot("eval", run, "--data", streets, "--json", *words).failed(phrase).out


def test_eval_refuses_other_classes(run, streets, tmp_path):
    fewer = flat(tmp_path / "fewer", [0, 1], [0, 1], classes="a\nb")
    surefoot("eval", run, "--data", fewer, "--split", "train").failed("has 2 classes, but the model has")
    swapped = shutil.copytree(streets, tmp_path / "swapped")
    first, second, *rest = (streets / "classes.txt").read_text().split()
    (swapped / "classes.txt").write_text("\n".join([second, first, *rest]))
    surefoot("eval", run, "--data", swapped).failed(f"class 0 is '{second}', but the model's is '{first}'")


def test_eval_does_not_pass_over_an_image_without_its_mask(run, streets, tmp_path):
    data = shutil.copytree(streets, tmp_path / "data")
    (data / "masks/val/0001.png").unlink()
    surefoot("eval", run, "--data", data).failed("0001.png")


def test_predict_takes_files_and_folders_of_any_size(run, tmp_path):
    sizes = {"dot": (1, 1), "deep/é 1.5": (3, 211), "deep/dot": (65, 33)}
    for name, size in sizes.items():
        noise(tmp_path / f"in/{name}.PNG", *size)
    single = noise(tmp_path / "lr=1.jpg", 31, 17)
    out = tmp_path / "in/results"
    for _ in range(2):  # The second call must not take the first's results for inputs.
        assert "4 images" in predict(run, out, tmp_path / "in", single, single).succeeded().out
    for name, size in {**sizes, "lr=1": (31, 17)}.items():
        assert Image.open(out / f"masks/{name}.png").size == size[::-1]
        assert Image.open(out / f"overlays/{name}.jpg").size == size[::-1]


def test_predict_refuses_names_that_clash(run, tmp_path):
    first, second, third = (noise(tmp_path / name) for name in ("a/x.png", "b/x.png", "b/x.jpg"))
    predict(run, tmp_path / "out", first, second).failed(first, second)
    predict(run, tmp_path / "out", tmp_path / "b").failed(second, third)
    assert not (tmp_path / "out").exists()


def test_predict_names_a_bad_input(run, tmp_path):
    out = tmp_path / "out"
    predict(run, out, tmp_path / "absent.png").failed("absent.png: does not exist")
    predict(run, out, tmp_path).failed("holds no image")
    predict(run, out, "inference=sliding").failed("at least one image")
    (tmp_path / "page.png").write_text("<html>")
    predict(run, out, tmp_path / "page.png").failed("page.png")
    predict(run, tmp_path / "page.png", noise(tmp_path / "good.png")).failed("page.png")


def test_predict_never_replaces_a_datasets_labels(run, streets, tmp_path):
    data = shutil.copytree(streets, tmp_path / "data")
    predict(run, data, data / "images").failed("holds masks that `surefoot predict` did not write")
    assert contents(data) == contents(streets)


def test_predict_on_a_full_disk_says_so(run, tmp_path):
    words = ["predict", run, noise(tmp_path / "a.png", 200, 200), "--out", tmp_path / "out", "--device=cpu"]
    fill = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (2000, 2000))
    surefoot_process(list(map(str, words)), fill).failed("cannot be written")


def test_masks_come_in_the_datasets_own_numbering(tmp_path):
    data = cityscapes(tmp_path / "data")
    train(data, tmp_path / "run").succeeded()
    predict(tmp_path / "run", tmp_path / "out", data / "leftImg8bit/val/lindau").succeeded()
    found = pixels(tmp_path / "out/masks")
    label_ids = [7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33]
    assert set(found) <= set(label_ids)
    # Its own predictions, as labels, score full marks.
    (mask,) = (tmp_path / "out/masks").iterdir()
    shutil.copyfile(mask, next(data.glob("gtFine/val/*/*labelIds.png")))
    assert scores(tmp_path / "run", data)["miou"] == 100


def test_more_than_255_classes(tmp_path):
    data, run, out = tmp_path / "data", tmp_path / "run", tmp_path / "out"
    for split in ("train", "val"):
        mask = np.full((32, 32), 299, np.uint16)
        mask[0, :3] = 0, 255, 65535
        pair(data / f"images/{split}/a.png", data / f"masks/{split}/a.png", mask)
    (data / "classes.txt").write_text("\n".join(f"class{index}" for index in range(300)))
    train(data, run, steps=20, lr=0.02, class_weights="none", decoded_cache=tmp_path / "cache").succeeded()
    per_class = scores(run, data)["per_class"]
    labelled = {name for name, row in per_class.items() if row["accuracy"] is not None}
    assert labelled == {"class0", "class255", "class299"}
    predict(run, out, data / "images/val").succeeded()
    assert np.median(pixels(out / "masks")) == 299
