"""Lists, threads, probabilities, videos, bad files and a used `--out`, in every task."""

import json
import os
import re
import shutil
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import surefoot
from surefoot._engine import inference
from surefoot._engine.terminal import Terminal
from surefoot._stored import load_tensors, save_tensors
from surefoot._tasks import image_results, lidar
from surefoot.data import Sample
from surefoot.data._io import video
from tests.cli import program
from tests.released.make import INPUTS

FOLDERS = {
    "segmentation": "images/train",
    "rotated": "train/images",
    "lidar": "training/velodyne",
    "points": "clouds/train",
}
EVERY_TASK = pytest.mark.parametrize("task", FOLDERS)
RECORD = ".surefoot-predict"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Beside each task's `run` is `other.safetensors`, with other weights and classes."""
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).parents[1] / "released/format-2.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    for task in FOLDERS:
        _, header, tensors = load_tensors(folder / task / "run/model.safetensors", "model")
        header["classes"] = [f"other-{name}" for name in header["classes"]]
        tensors = {
            key: value * 1.01 if value.ndim > 1 and value.is_floating_point() else value
            for key, value in tensors.items()
        }
        save_tensors(folder / task / "other.safetensors", "model", header, tensors)
    return folder


def load(stored, task, device="cpu", **settings):
    keep_all = {"score_threshold": 0} if task in ("rotated", "lidar") else {}
    return surefoot.load(stored / task / "run", device=device, **keep_all, **settings)


def variants(stored, task):
    """Two of one size, a smaller one, and the first again."""
    sample = INPUTS[task](stored / task / "data")
    return [sample, sample[::-1], sample[: len(sample) * 2 // 3], sample]


def inputs(stored, task):
    return sorted((stored / task / "data" / FOLDERS[task]).iterdir())


def predict(run, out, *words):
    return program.surefoot("predict", run, *words, "--out", out, "--device", "cpu")


def results_in(folder):
    return {str(name): content for name, content in program.contents(folder).items() if str(name) != RECORD}


def packed(archive):
    with zipfile.ZipFile(archive) as file:
        return {name: file.read(name) for name in file.namelist()}


def assert_alike(found, expected):
    if isinstance(found, np.ndarray):
        assert found.shape == expected.shape and (found == expected).mean() > 0.999
    else:  # Rounding may swap boxes of nearly one score.
        torch.testing.assert_close(found.scores[:5], expected.scores[:5], rtol=0, atol=1e-3)
        assert (found.boxes - expected.boxes[0]).abs().amax(1).min() < 0.05


@EVERY_TASK
def test_a_list_gives_what_its_samples_give_alone(task, stored, device, monkeypatch):
    monkeypatch.setitem(lidar._SCANS_A_BATCH, "cpu", 4)
    model, samples, sizes = (
        load(stored, task, device, batch_size=3, precision="float32"),
        variants(stored, task),
        [],
    )
    alone = [model.predict(sample) for sample in samples]
    network = model._task.network
    if task == "lidar":  # Its samples share a graph, whose replay would not be counted.
        network.graphs.clear()

    def counting(given, *others, **options):
        sizes.append(1 if task == "points" else len(given))
        return network(given, *others, **options)

    model._task.network = counting
    for found, expected in zip(model.predict(samples), alone, strict=True):
        assert_alike(found, expected)
    assert sizes == {"lidar": [3, 1], "points": [1] * len(sizes)}.get(task, [2, 1, 1])
    assert model.predict([]) == []


@EVERY_TASK
def test_threads_share_a_model_and_keep_their_results(task, stored, device):
    model, samples, start = load(stored, task, device), variants(stored, task), threading.Barrier(4)

    def work(sample):
        start.wait()
        return model.predict(sample)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, samples))
    for one, sample in zip(found, samples, strict=True):
        assert_alike(one, model.predict(sample))


def test_predict_follows_changes_to_the_module(stored):
    model, image = load(stored, "segmentation"), variants(stored, "segmentation")[0]
    module, first = model.module, model.predict(image)
    weights = {name: value.clone() for name, value in module.state_dict().items()}
    for label in (0, 1):
        module.head.classifier.bias.data[label] += 1000 * (1 + label)
        assert (model.predict(image) == label).all()
    module.load_state_dict(weights)
    assert (model.predict(image) == first).all()
    for norm in (layer for layer in module.modules() if hasattr(layer, "eps")):
        norm.eps = 1e3
    assert (model.predict(image) != first).any()


@pytest.mark.parametrize(
    "settings", [{}, {"short_side": 40}, {"inference": "sliding", "window": 32}], ids=str
)
def test_a_segmenters_probabilities_go_with_its_labels(settings, stored, device):
    model, images = load(stored, "segmentation", device, **settings), variants(stored, "segmentation")
    for labels, soft in zip(model.predict(images), model.predict(images, probabilities=True), strict=True):
        assert (soft.shape, soft.dtype) == ((len(model.classes), *labels.shape), np.float32)
        np.testing.assert_allclose(soft.sum(0), 1, atol=1e-5)
        np.testing.assert_allclose(np.take_along_axis(soft, labels[None], 0)[0], soft.max(0), atol=1e-5)


def test_probabilities_are_the_softmax_of_the_enlarged_logits(stored):
    model, image = load(stored, "segmentation", size_multiple=1), variants(stored, "segmentation")[0]
    pixels = (torch.tensor(image) - torch.tensor([123.675, 116.28, 103.53])) / torch.tensor(
        [58.395, 57.12, 57.375]
    )
    logits = model.module(pixels.permute(2, 0, 1)[None]).logits.detach()
    expected = torch.nn.functional.interpolate(logits, image.shape[:2], mode="bilinear")[0].softmax(0)
    np.testing.assert_allclose(model.predict(image, probabilities=True), expected, atol=1e-4)


def test_points_have_probabilities_unless_they_are_not_finite(stored):
    model, points = load(stored, "points", votes=2), variants(stored, "points")[0].copy()
    points[3] = np.nan
    labels, soft = model.predict(points), model.predict(points, probabilities=True)
    assert soft.shape == (len(points), len(model.classes))
    np.testing.assert_allclose(soft.sum(1), labels >= 0, atol=1e-5)
    assert (soft.argmax(1) == labels)[labels >= 0].all()
    assert model.predict(points[:0], probabilities=True).shape == (0, len(model.classes))


def test_a_detector_has_no_probabilities(stored):
    with pytest.raises(surefoot.InputError, match="is a detector"):
        load(stored, "rotated").predict(variants(stored, "rotated")[0], probabilities=True)


@pytest.mark.parametrize(
    ("task", "labels", "axis"), [("segmentation", "masks", 0), ("points", "predictions", 1)]
)
def test_probabilities_are_written(task, labels, axis, stored, tmp_path):
    predict(stored / task / "run", tmp_path, inputs(stored, task)[0], "probabilities=true").succeeded()
    (soft,), (hard,) = ((tmp_path / name).rglob("0000.*") for name in ("probabilities", labels))
    soft, hard = np.load(soft), np.load(hard) if task == "points" else np.array(Image.open(hard))
    assert soft.dtype == np.float16 and (soft.argmax(axis) == hard).mean() > 0.99


@EVERY_TASK
def test_pictures_can_be_left_out(task, stored, tmp_path):
    for _ in range(2):
        done = predict(stored / task / "run", tmp_path, *inputs(stored, task), "pictures=false").succeeded()
    assert f"for {len(inputs(stored, task))} " in done.out and " a second)" in done.out
    folders = {path.name for path in tmp_path.iterdir() if path.is_dir()}
    assert folders == {{"segmentation": "masks", "points": "predictions"}.get(task, "detections")}


def test_the_objects_are_counted(stored, tmp_path):
    done = predict(
        stored / "rotated/run", tmp_path, *inputs(stored, "rotated"), "score_threshold=0"
    ).succeeded()
    names = [
        one["class"] for path in tmp_path.glob("detections/*") for one in program.read_json(path)["objects"]
    ]
    assert f": {len(names):,} objects (" in done.out and f"{names.count(names[0]):,} {names[0]}" in done.out


# Bad files.


@EVERY_TASK
def test_a_bad_file_stops_nothing_else(task, stored, tmp_path):
    data = shutil.copytree(stored / task / "data", tmp_path / "data")
    bad, *good = sorted((data / FOLDERS[task]).iterdir())
    predict(stored / task / "run", tmp_path / "clean", *good).succeeded()
    bad.write_bytes(bad.read_bytes()[:101])
    (stray := tmp_path / "notes.txt").write_text("not a sample")
    done = predict(stored / task / "run", tmp_path / "out", bad, stray, *good).failed(
        "2 of the inputs", bad, stray
    )
    assert f"for {len(good)} " in done.out
    assert results_in(tmp_path / "out") == results_in(tmp_path / "clean") != {}
    listed = program.read_json(tmp_path / "out" / RECORD)["failures"]
    assert [one["file"] for one in listed] == [str(bad), str(stray)]
    with pytest.raises(surefoot.InputError, match="2 of the inputs") as caught:
        load(stored, task).predict_files(bad, stray, out=tmp_path / "none")
    assert caught.value.value == [str(bad), str(stray)]


@pytest.mark.parametrize(
    ("task", "damaged"),
    [
        ("lidar", "training/calib/000000.txt"),
        ("lidar", "training/image_2/000000.png"),
        ("points", "cameras/train/0000.txt"),
        ("points", "images/train/0000/pinhole.png"),
    ],
)
def test_a_bad_camera_fails_only_its_own_cloud(task, damaged, stored, tmp_path):
    data = shutil.copytree(stored / task / "data", tmp_path / "data")
    (data / damaged).write_text("nonsense")
    done = predict(stored / task / "run", tmp_path / "out", data / FOLDERS[task], "pictures=false")
    assert f"for {len(inputs(stored, task)) - 1} " in done.failed("1 of the inputs", Path(damaged).name).out


def test_a_sample_that_the_model_refuses_does_not_fail_its_batch(stored, tmp_path):
    def refuse_black(_, given):
        if (given[0].flatten(1).amax(1) < 0).any():
            raise surefoot.InputError("too dark", source="an_operator")

    for name, level in zip("abc", (255, 0, 255), strict=True):
        Image.new("L", (32, 32), level).save(tmp_path / f"{name}.png")
    model = load(stored, "segmentation", batch_size=3)
    model.module.register_forward_pre_hook(refuse_black)
    with pytest.raises(surefoot.InputError, match=r"b\.png: an_operator: too dark"):
        model.predict_files(tmp_path, out=tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out/masks").iterdir()) == ["a.png", "c.png"]


def test_a_name_that_cannot_be_written_stops_nothing_else(stored, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "out/overlays/b.jpg").mkdir(parents=True)
    for name in ("a" * 250, "b", "c"):
        shutil.copy(inputs(stored, "rotated")[0], tmp_path / f"in/{name}.png")
    done = predict(stored / "rotated/run", tmp_path / "out", tmp_path / "in")
    assert "for 1 image" in done.failed("a.png: its result", "too long", "b.png: its result").out
    assert (tmp_path / "out/overlays/c.jpg").exists() and list(tmp_path.glob("out/Task1_*"))


def test_a_link_that_loops_is_named(stored, tmp_path):
    (out := tmp_path / "loop").symlink_to(out)
    predict(stored / "segmentation/run", out, inputs(stored, "segmentation")[0]).failed(out)


# A folder that was used before.


@pytest.mark.parametrize("task", ["segmentation", "points"])
def test_results_among_a_datasets_files_are_no_inputs(task, stored, tmp_path):
    folder = shutil.copytree(stored / task / "data", tmp_path / "data") / FOLDERS[task]
    model = load(stored, task)
    assert [model.predict_files(folder, out=folder) for _ in range(2)] == [2, 2]


def test_task1_files_that_lose_images_say_so(stored, tmp_path):
    first, second = inputs(stored, "rotated")
    assert not predict(stored / "rotated/run", tmp_path, first).succeeded().err
    assert "holds 1 more" in predict(stored / "rotated/run", tmp_path, second).succeeded().err
    assert not predict(stored / "rotated/run", tmp_path, first, second).succeeded().err


def test_odd_files_are_packed_too(stored, tmp_path):
    out, (first, second) = tmp_path / "out", inputs(stored, "segmentation")
    odd = shutil.copy(first, tmp_path / os.fsdecode(b"\xff.png"))
    predict(stored / "segmentation/other.safetensors", out, first, odd, "pictures=false").succeeded()
    os.utime(linked := (out / "masks" / first.name).rename(tmp_path / "kept.png"), (0, 0))
    (out / "masks" / first.name).symlink_to("../../kept.png")
    predict(stored / "segmentation/run", out, second).succeeded()
    names = ["masks/0000.png", r"masks/\udcff.png"]
    assert packed(out / "earlier-results-1.zip") == dict.fromkeys(names, linked.read_bytes())


@EVERY_TASK
@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "of the first release"])
def test_another_models_results_are_moved_aside(task, recorded, stored, tmp_path):
    out, (first, second, *_) = tmp_path / "out", inputs(stored, task)
    predict(stored / task / "other.safetensors", out, first, second).succeeded()
    old = results_in(out)
    if not recorded:
        (out / RECORD).unlink()
    # With no record, a `detections` folder casts doubt on the masks.
    names = [
        "notes.txt",
        "pictures/mine.jpg",
        "camera/mine.jpg",
        *["detections/mine.json"] * (task != "segmentation"),
    ]
    for name in (mine := dict.fromkeys(names, b"{}")):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(mine[name])

    assert "earlier-results-1.zip" in predict(stored / task / "run", out, second).succeeded().err
    predict(stored / task / "run", tmp_path / "clean", second).succeeded()
    new = results_in(tmp_path / "clean")
    kept = {name: content for name, content in old.items() if name not in new or not recorded}
    assert packed(out / "earlier-results-1.zip") == kept != {}
    (out / "earlier-results-1.zip").unlink()
    assert results_in(out) == mine | new


def test_results_that_are_all_replaced_leave_nothing_behind(stored, tmp_path):
    for run in ("other.safetensors", "run"):
        done = predict(stored / "segmentation" / run, tmp_path, *inputs(stored, "segmentation")).succeeded()
    assert sorted(path.name for path in tmp_path.iterdir()) == [RECORD, "masks", "overlays"] and not done.err


def test_one_models_results_add_up(stored, tmp_path):
    for image in inputs(stored, "segmentation"):
        predict(stored / "segmentation/run", tmp_path, image).succeeded()
    assert len(list(tmp_path.glob("masks/*"))) == 2


def test_a_model_of_another_task_moves_them_too(stored, tmp_path):
    first, second = inputs(stored, "rotated")
    for task, image in [("segmentation", first), ("rotated", second), ("segmentation", first)]:
        predict(stored / task / "run", tmp_path, image).succeeded()
        assert [path.stem for path in tmp_path.glob("overlays/*")] == [image.stem]
    assert not list(tmp_path.glob("Task1_*")) and not (tmp_path / "detections").exists()


def test_a_detectors_pictures_do_not_make_labels_look_like_results(stored, tmp_path):
    data = shutil.copytree(stored / "segmentation/data", tmp_path / "data")
    predict(stored / "rotated/run", data, data / "images").succeeded()
    predict(stored / "segmentation/run", data, data / "images").failed("did not write")
    assert program.contents(data / "masks") == program.contents(stored / "segmentation/data/masks")


def test_labels_beside_the_users_own_overlays_are_never_lost(stored, tmp_path):
    data, run = shutil.copytree(stored / "segmentation/data", tmp_path / "data"), stored / "segmentation/run"
    labels = {f"masks/{name}": content for name, content in results_in(data / "masks").items()}
    (data / "overlays/val").mkdir(parents=True)
    predict(run, data, data / "images").failed("did not write")
    (data / "overlays/val/0000.jpg").write_bytes(b"mine")  # Now it looks just like a folder of results.
    predict(run, data, data / "images").succeeded()
    assert packed(data / "earlier-results-1.zip") == labels | {"overlays/val/0000.jpg": b"mine"}


def test_an_interruption_leaves_no_mixture(stored, tmp_path, monkeypatch, capsys):
    def stop(*_):
        raise KeyboardInterrupt

    images = inputs(stored, "rotated")
    predict(stored / "rotated/other.safetensors", tmp_path, *images).succeeded()
    old = results_in(tmp_path)
    monkeypatch.setattr(image_results, "write_picture", stop)
    with pytest.raises(KeyboardInterrupt):
        load(stored, "rotated").predict_files(*images, out=tmp_path)
    assert results_in(tmp_path / ".earlier-results/1") == old and not list(tmp_path.glob("Task1_*"))
    assert all(b"other-" not in path.read_bytes() for path in tmp_path.glob("detections/*"))
    assert ".earlier-results" in capsys.readouterr().err

    monkeypatch.undo()
    load(stored, "rotated").predict_files(images[0], out=tmp_path)
    kept = {name: content for name, content in old.items() if not (tmp_path / name).exists()}
    assert packed(tmp_path / "earlier-results-1.zip") == kept != {}
    assert not (tmp_path / ".earlier-results").exists()


# Videos.


def film(path, frames, rate=12):
    """Without loss."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), rate, frames[0].shape[1::-1])
    for frame in frames:
        file.write(np.ascontiguousarray(frame[..., ::-1]))
    file.release()
    return path


@pytest.fixture
def frames(stored):
    image = variants(stored, "segmentation")[0]
    return [np.roll(image, 9 * step, axis=1) for step in range(7)]


def test_each_frame_of_a_video_gets_its_mask(stored, frames, tmp_path):
    film(tmp_path / "in/day 1/é%03d.avi", frames), film(tmp_path / "in/b.mkv", frames[:2])
    model = load(stored, "segmentation", batch_size=1)
    assert model.predict_files(tmp_path / "in", out=tmp_path / "in/out") == 9
    assert model.predict_files(tmp_path / "in", out=tmp_path / "in/out") == 9
    masks = sorted((tmp_path / "in/out/masks/day 1/é%03d").iterdir())
    assert [path.name for path in masks] == [f"{number:06}.png" for number in range(7)]
    for path, frame in zip(masks, frames, strict=True):
        assert (np.array(Image.open(path)) == model.predict(frame)).all()

    shown = cv2.VideoCapture(str(tmp_path / "in/out/overlays/day 1/é%03d.mp4"), cv2.CAP_FFMPEG)
    assert (shown.get(cv2.CAP_PROP_FPS), shown.get(cv2.CAP_PROP_FRAME_COUNT)) == (12, 7)
    colours = [np.array(Image.open(path).convert("RGB")) for path in masks]
    expected = 0.4 * np.array(frames) + 0.6 * np.array(colours)
    for number in range(7):
        errors = np.abs(expected - shown.read()[1][..., ::-1]).mean((1, 2, 3))
        assert errors.argmin() == number and errors.min() < 8


def test_a_videos_detections_name_their_frames(stored, frames, tmp_path):
    clip = film(tmp_path / "clip.avi", frames[:2])
    load(stored, "rotated").predict_files(clip, out=tmp_path / "out")
    record = json.loads((tmp_path / "out/detections/clip/000001.json").read_text())
    assert (record["image"], record["frame"]) == (str(clip), 1)
    lines = [line for path in (tmp_path / "out").glob("Task1_*") for line in path.read_text().splitlines()]
    assert {line.split()[0] for line in lines} == {"clip/000000", "clip/000001"}
    predict(stored / "rotated/other.safetensors", tmp_path / "out", inputs(stored, "rotated")[0]).succeeded()
    assert "overlays/clip.mp4" in packed(tmp_path / "out/earlier-results-1.zip")


def test_a_damaged_video_is_named(stored, frames, tmp_path):
    whole, run = film(tmp_path / "whole.avi", frames).read_bytes(), stored / "segmentation/run"
    (tmp_path / "cut.avi").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "page.mp4").write_text("<html>")
    done = predict(run, tmp_path / "out", tmp_path)
    done.failed("page.mp4: is not a readable video", "cut.avi: ends after", "of the 7 frames")
    assert "whole.avi" not in done.err and len(list((tmp_path / "out/masks/whole").iterdir())) == 7


def test_a_video_that_is_damaged_in_the_middle_fails(stored, frames, tmp_path):
    file = cv2.VideoWriter(str(clip := tmp_path / "a.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 12, (32, 32))
    for frame in frames:
        file.write(frame[:32, :32].copy())
    file.release()
    content = bytearray(clip.read_bytes())
    start = [found.start() for found in re.finditer(b"\xff\xd8", content)][3]
    end = content.index(b"\xff\xd9", start)
    content[start:end] = bytes(end - start)
    clip.write_bytes(content)
    done = predict(stored / "segmentation/run", tmp_path / "out", clip).failed("a.avi: is damaged at frame 3")
    assert "for 3 images" in done.out


@pytest.mark.parametrize(("rate", "width", "written"), [(119.873, 33, 34), (25, 9000, 8190)])
def test_any_rate_and_size_can_be_encoded(rate, width, written, tmp_path):
    file = video.VideoWriter(tmp_path / "a.mp4", rate, frame := np.zeros((16, width, 3), np.uint8))
    file.write(frame)
    file.close()
    ((shown, found),) = video.read_video(tmp_path / "a.mp4", pytest.fail)
    assert shown.shape == (16, written, 3) and found == pytest.approx(rate, rel=1e-3)


def test_pictures_that_cannot_be_saved_cost_no_other_video_a_frame(stored, frames, tmp_path):
    clips = [film(tmp_path / f"{name}.avi", frames[:2]) for name in "abc"]
    for name in "ac":
        (tmp_path / f"out/overlays/{name}.mp4").mkdir(parents=True)
    done = predict(stored / "rotated/run", tmp_path / "out", *clips).failed("a.mp4", "c.mp4")
    assert "for 6 images" in done.out and list(tmp_path.glob("out/Task1_*"))
    assert len(list(video.read_video(tmp_path / "out/overlays/b.mp4", pytest.fail))) == 2


def test_every_rank_warns_of_its_own_videos(stored, frames, tmp_path, capsys):
    whole, model = film(tmp_path / "a.avi", frames).read_bytes(), load(stored, "segmentation")
    (tmp_path / "a.avi").write_bytes(whole[: len(whole) // 2])
    model._task.terminal = Terminal(quiet=True)
    model.predict_files(tmp_path / "a.avi", out=tmp_path / "out")
    assert "a.avi: ends after" in capsys.readouterr().err


def test_a_video_beside_images_must_be_named(stored, frames, tmp_path):
    clip, run = film(tmp_path / "in/clip.avi", frames[:2]), stored / "segmentation/run"
    (tmp_path / "in/clip").mkdir()
    Image.fromarray(frames[0]).save(tmp_path / "in/clip/000001.png")
    done = predict(run, tmp_path / "out", tmp_path / "in").succeeded()
    assert "for 1 image" in done.out and "left out unless they are named: clip.avi" in done.err
    predict(run, tmp_path / "out", tmp_path / "in", clip).failed("would replace that of a frame of")


# Memory.


@pytest.mark.parametrize("lazy", ["path", "dataset"])
def test_huge_images_are_decoded_one_at_a_time(lazy, stored, monkeypatch):
    """Each is decoded only once the model has finished with the one before."""
    model, data, events = load(stored, "segmentation", batch_size=1), stored / "segmentation/data", []
    files = data / "images/val/0000.png", data / "masks/val/0000.png"

    class Decoding:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            events.append("decoded")
            return [np.array(Image.open(path)) for path in files]

    monkeypatch.setattr(inference, "MOST_PIXELS_AHEAD", 1000)
    monkeypatch.setattr(model._task, "threads", 4)
    if lazy == "path":
        read = model._task.preprocess
        monkeypatch.setattr(
            model._task, "preprocess", lambda sample: events.append("decoded") or read(sample)
        )
    model.module.register_forward_hook(lambda *_: events.append("ran"))
    model.evaluate({"val": Decoding() if lazy == "dataset" else [Sample(*files)] * 4})
    assert events[-8:] == ["decoded", "ran"] * 4
