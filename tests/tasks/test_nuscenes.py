"""nuScenes, on a generated tree, beside its devkit: reading, checking, sampling, result files and scores."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import surefoot
from benchmarks.nuscenes_tree import UNSEEN, generate
from surefoot import InputError
from surefoot._tasks.scan_batches import class_balanced
from surefoot.data import open_dataset
from surefoot.data._formats.nuscenes import val_scenes
from surefoot.data._lidar.dataset import Frame
from surefoot.data._lidar.nuscenes_json import parse
from surefoot.data.transforms import GroundTruthSampling, RandomFlipRotateScale
from surefoot.models import register_model
from surefoot.structures import Detections
from tests.cli.program import assert_same_weights, read_json
from tests.cli.program import surefoot as command
from tests.damage import check_parser
from tests.data.lidar.trees import problems
from tests.tasks.parts import training_of

pytestmark = pytest.mark.usefixtures("no_report", "forgets_added_models")
needs_devkit = pytest.mark.skipif(not find_spec("nuscenes"), reason="needs benchmarks/peers/requirements.txt")
MINI = "v1.0-mini"
PLAN = {"steps": 1, "batch_size": 2, "workers": 0, "device": "cpu", "pictures": False}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("nuscenes"), MINI, ["scene-0061", "scene-0103", "scene-0916"])


@pytest.fixture
def copy(root, tmp_path):
    return Path(shutil.copytree(root, tmp_path / "copy"))


@pytest.fixture(scope="module")
def devkit(root):
    from nuscenes import NuScenes

    return NuScenes(MINI, str(root), verbose=False)


def edit(root, table, change):
    path = root / MINI / f"{table}.json"
    records = read_json(path)
    change(records)
    path.write_text(json.dumps(records))


def oracle(root, run, noise=0.0, **settings):
    """A run that knows each frame by its first point, and gives its labels, with `noise`."""
    known = {frame.points[0, 0]: frame for frame in open_dataset(root).split("trainval")}

    class Oracle(nn.Module):
        def __init__(self, num_classes, velocity: bool = False):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(()))

        def forward(self, points, boxes=None, labels=None, **_):
            if boxes is not None:
                return self.weight * points.nan_to_num().mean()
            return [*map(self.found, points.numpy())]

        def found(self, points):
            frame = known.get(points[0, 0], next(iter(known.values())))
            rng, kept = np.random.default_rng(frame.row), (frame.labels >= 0) | (noise > 0)
            boxes = np.nan_to_num(frame.boxes[kept]) + rng.normal(0, noise, (kept.sum(), 9))
            boxes[:, 3:6] = np.abs(boxes[:, 3:6])
            fields = boxes, rng.uniform(0.2, 1, kept.sum()), frame.labels[kept].clip(0)
            return Detections(*map(torch.from_numpy, fields))

    register_model("oracle", Oracle, task="lidar")
    return surefoot.train("oracle", root, run, **PLAN | settings)


@needs_devkit
def test_splits_classes_and_attributes_are_the_devkits():
    from nuscenes.eval.detection.constants import ATTRIBUTE_NAMES
    from nuscenes.eval.detection.utils import category_to_detection_name
    from nuscenes.utils import splits
    from nuscenes.utils.color_map import get_colormap

    from surefoot.data._lidar.nuscenes import ATTRIBUTES, CATEGORIES

    assert (val_scenes("v1.0-trainval"), val_scenes(MINI)) == (set(splits.val), set(splits.mini_val))
    assert all((CATEGORIES.get(name) or None) == category_to_detection_name(name) for name in get_colormap())
    assert set(ATTRIBUTES) == {"", *ATTRIBUTE_NAMES}


@needs_devkit
def test_points_and_boxes_are_the_devkits(root, devkit):
    from nuscenes.eval.common.utils import quaternion_yaw
    from nuscenes.eval.detection.utils import category_to_detection_name
    from nuscenes.utils.data_classes import LidarPointCloud
    from pyquaternion import Quaternion

    dataset = open_dataset(root)
    assert not dataset.report.findings
    assert dataset.report.frames == {"train": 3, "val": 6}
    for frame, sample in zip(dataset.split("trainval"), devkit.sample, strict=True):
        cloud, lags = LidarPointCloud.from_file_multisweep(devkit, sample, "LIDAR_TOP", "LIDAR_TOP", 10)
        ours = frame.points
        # As in mmdetection3d, the key frame keeps the points on the vehicle itself.
        ours = ours[(ours[:, 4] > 0) | (np.abs(ours[:, :2]) >= 1).any(1)]
        np.testing.assert_allclose(ours, np.vstack([cloud.points, lags]).T, atol=1e-4)

        scan = devkit.get("sample_data", sample["data"]["LIDAR_TOP"])
        boxes = devkit.get_sample_data(scan["token"])[1]
        for box, own, label in zip(boxes, frame.boxes, frame.labels, strict=True):
            velocity = devkit.box_velocity(box.token)
            for table in ("ego_pose", "calibrated_sensor"):
                velocity = (
                    Quaternion(devkit.get(table, scan[f"{table}_token"])["rotation"]).rotation_matrix.T
                    @ velocity
                )
            true = [*box.center, *box.wlh[[1, 0, 2]], quaternion_yaw(box.orientation), *velocity[:2]]
            np.testing.assert_allclose(own, true, atol=1e-4)
            is_seen = devkit.get("sample_annotation", box.token)["num_lidar_pts"]
            assert [*dataset.classes, None][label] == (
                category_to_detection_name(box.name) if is_seen else None
            )
    assert np.isnan(dataset.split("train")[0].boxes[:, 7]).sum() == 1


@needs_devkit
@pytest.mark.parametrize("noise", [0, 0.5])
def test_scores_are_those_that_the_devkit_gives_the_result_file(noise, root, devkit, tmp_path):
    from nuscenes.eval.common.config import config_factory
    from nuscenes.eval.detection.evaluate import DetectionEval

    ours = oracle(root, tmp_path / "run", noise)
    assert surefoot.load(tmp_path / "run", device="cpu").predict_files(root, out=tmp_path) == 6
    results, config = str(tmp_path / "results_nusc.json"), config_factory("detection_cvpr_2019")
    theirs = DetectionEval(devkit, config, results, "mini_val", str(tmp_path), verbose=False).evaluate()[0]
    assert [ours["nds"], ours["map"]] == pytest.approx([100 * theirs.nd_score, 100 * theirs.mean_ap])
    errors = [ours[name] for name in ("mate", "mase", "maoe", "mave", "maae")]
    assert errors == pytest.approx([*theirs.tp_errors.values()])
    assert 20 < ours["nds"] < 80 if noise else ours["nds"] == pytest.approx(100, abs=1e-3)


@needs_devkit
def test_a_model_that_finds_nothing_or_few_classes_is_scored(root, tmp_path):
    register_model("blind", Blind, task="lidar")
    words = "train", "blind", "--data", root, "--out", tmp_path, "--device", "cpu", "steps=1", "workers=0"
    said = command(*words, "classes=pedestrian,truck").succeeded()
    assert "means over all ten classes" in said.err
    assert read_json(tmp_path / "run.json")["settings"]["ground_truth_sampling"] == [2, 3]
    assert surefoot.load(tmp_path, device="cpu").evaluate(root)["nds"] == 0


class Blind(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(1, 1)

    def forward(self, points, boxes=None, labels=None, **_):
        nothing = Detections(torch.empty(0, 7), torch.empty(0), torch.empty(0, dtype=torch.int64))
        return [nothing] * len(points) if boxes is None else self.bias.sum()


def test_without_the_devkit_scoring_is_by_iou(root, tmp_path, monkeypatch):
    monkeypatch.setattr("surefoot.metrics._nuscenes._MODULES", ("no_such_devkit",))
    assert oracle(root, tmp_path)["ap70"] == pytest.approx(100)
    with pytest.raises(InputError, match="pip install --no-deps nuscenes-devkit"):
        surefoot.load(tmp_path, device="cpu", metric="nuscenes").evaluate(root)


def test_batches_have_the_sweeps_with_their_time_lag(root):
    register_model("blind", Blind, task="lidar")
    for sweeps in (10, 3):
        data = training_of("blind", root, sweeps=sweeps, class_balanced_sampling=False).data
        points = data.batch([(2, np.random.default_rng(0))])["points"][0].nan_to_num()
        assert points[:, 4].unique().tolist() == pytest.approx(np.arange(sweeps) / 10)
        assert points[:, 3].max() == 255


def test_samples_go_to_transforms_and_to_predict(root, tmp_path):
    dataset, rng = open_dataset(root), np.random.default_rng(0)
    sample = dataset.split("val")[2]
    pasted = GroundTruthSampling(dataset)(sample, rng)
    assert (pasted.points.shape[1], pasted.boxes.shape[1]) == (5, 9)
    assert len(pasted.boxes) > len(sample.boxes)
    oracle(root, tmp_path, metric="iou", features="ring", sweeps=2, transform=RandomFlipRotateScale())
    found = surefoot.load(tmp_path, device="cpu").predict(sample)
    assert len(found.boxes) == (sample.labels >= 0).sum()


def test_each_class_chooses_as_many_frames():
    labels = [[0]] * 20 + [[0, 1, 1]] * 3 + [[2, -1], []]
    frames = [Frame("", Path(), labels=np.array(own, int), box_points=np.ones(len(own))) for own in labels]
    repeats = np.bincount(class_balanced(frames, 4), minlength=len(frames))
    assert [repeats[:20].sum(), *repeats[20:]] == [9, 3, 3, 3, 9, 0]
    assert repeats[:20].max() == 1
    assert class_balanced(frames[-1:], 4).tolist() == [0]


def test_a_balanced_run_resumes_exactly(copy, tmp_path):
    def drop_first_buses(records):
        for record in records[:20]:
            record["num_lidar_pts"] *= record["size"][1] != 11

    edit(copy, "sample_annotation", drop_first_buses)
    run, resumed = tmp_path / "run", tmp_path / "resumed"
    oracle(copy, run, steps=4, checkpoint_every=3, metric="iou")
    assert read_json(run / "run.json")["samples"] == 20
    shutil.copytree(run, resumed, ignore=shutil.ignore_patterns("model.*", "best.*", "checkpoint-*4.*"))
    surefoot.train("oracle", copy, resumed, resume=True, device="cpu")
    assert_same_weights(resumed, run)


def test_the_test_set_is_predicted_on_and_not_trained_on(root, copy, tmp_path):
    oracle(root, tmp_path / "run", metric="iou")
    generate(copy, "v1.0-test", ["scene-0077"])
    trained, out = surefoot.load(tmp_path / "run", device="cpu"), tmp_path / "out"
    out.mkdir()
    (out / "results_nusc.json").write_text("another toolbox's")
    assert trained.predict_files(copy / "v1.0-test", out=out) == 3
    tokens = [sample["token"] for sample in read_json(copy / "v1.0-test/sample.json")]
    assert [*read_json(out / "results_nusc.json")["results"]] == tokens
    assert (out / "earlier-results-1.zip").exists()
    assert trained.predict_files(max((copy / "samples/LIDAR_TOP").iterdir()), out=out) == 1
    assert len(read_json(out / "results_nusc.json")["results"]) == 1
    with pytest.raises(InputError, match=r"holds v1\.0-mini, v1\.0-test"):
        trained.predict_files(copy, out=out)
    with pytest.raises(InputError, match="test set, which has no labels"):
        open_dataset(copy / "v1.0-test")


def test_the_full_set_outranks_the_small_one_unless_that_is_named(copy):
    generate(copy, "v1.0-trainval", ["scene-0001", "scene-0553"], samples=1)
    assert open_dataset(copy).report.frames == {"train": 1, "val": 1}
    assert "v1.0-trainval is read, and not v1.0-mini" in problems(copy, "warning")[0]
    assert open_dataset(copy / MINI).report.frames == {"train": 3, "val": 6}


def test_the_check_names_what_a_download_lacks(copy):
    keys, sweeps = (sorted((copy / name / "LIDAR_TOP").iterdir()) for name in ("samples", "sweeps"))
    for path in keys[-3:]:
        path.unlink()
    assert problems(copy, "warning") == [
        "LIDAR_TOP: 1 of 3 scenes have no scans, and are left out: scene-0916"
    ]
    sweeps[7].unlink()
    keys[5].write_bytes(keys[5].read_bytes()[:-4])
    assert [text.partition(": ")[2][:25] for text in problems(copy, "error")] == [
        "is in the tables, but not",
        "is cut short: 7,696 bytes",
    ]
    shutil.rmtree(copy / "sweeps")
    assert "is used alone, since there is no sweeps/LIDAR_TOP" in problems(copy, "warning")[0]
    shutil.rmtree(copy / "samples")
    with pytest.raises(InputError, match="none of the scans that it lists is there"):
        open_dataset(copy)


def test_only_a_box_that_should_hold_points_is_said_to_be_empty(copy):
    assert not problems(copy, "warning")
    edit(copy, "sample_annotation", lambda records: records[UNSEEN].update(num_lidar_pts=50))
    (problem,) = problems(copy, "warning")
    assert problem.startswith(f"sample_annotation.json: object {UNSEEN + 1}: the 'car' box")


@pytest.mark.parametrize(
    ("table", "change", "message"),
    [
        ("sample_annotation", {"size": [1, 0, 1]}, r"annotation.json: .*\$\[0\]\.size\[1\]"),
        (
            "sample_annotation",
            {"instance_token": "lost"},
            "instance.json: has no record with the token 'lost'",
        ),
        ("sample_data", {"is_key_frame": False}, "has no key frame of LIDAR_TOP for the sample"),
        ("ego_pose", {"rotation": [0, 0, 0, 0]}, "ego_pose.json: .* is not a unit quaternion"),
        ("ego_pose", {"rotation": [0, 1, 0, 0]}, "the LiDAR is not upright"),
    ],
)
def test_a_bad_table_is_named(table, change, message, copy):
    edit(copy, table, lambda records: records[0].update(change))
    with pytest.raises(InputError, match=message):
        open_dataset(copy)


@pytest.mark.parametrize("table", ["sample_data", "sample_annotation", "calibrated_sensor"])
def test_a_damaged_table_is_read_or_named(table, tmp_path):
    path = generate(tmp_path, MINI, ["scene-0061"], samples=2, rate=1, ground=1) / MINI / f"{table}.json"

    def read(content):
        path.write_bytes(content)
        assert np.isfinite(parse(path.parent).poses).all()

    assert all(
        error.source.startswith(str(path.parent)) for error in check_parser(read, path.read_bytes(), 40)
    )
