"""What a LiDAR detector is given, and where its boxes end up: columns, origins and the camera's view."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import surefoot
from surefoot import InputError
from surefoot._stored import load_json, load_tensors, save_tensors
from surefoot.data import open_dataset
from surefoot.structures import Detections
from tests.cli.program import surefoot as command
from tests.data.lidar.test_doubts import CARS, kitti_lines, lines, street
from tests.data.lidar.trees import kitti_frame, plain_frame, problems, write
from tests.tasks.demos import scores

UTM = np.array([32_724_700.0, 5_649_400.0, 275.0])
CAR = CARS[0]
PLAN = {"task": "lidar", "steps": 1, "batch_size": 1, "workers": 0, "device": "cpu"}


class Beacon(nn.Module):
    """Finds a car at the point whose last value is greatest, and keeps what it was last given."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, points, boxes=None, labels=None, **_):
        if boxes is not None:
            self.batch = points[0][points[0, :, 0].isfinite()], boxes[labels >= 0]
            return self.weight * 1
        best = points[0].index_select(0, points[0, :, -1].nan_to_num(-9).argmax(0, keepdim=True))
        box = torch.cat([best[:, :3], torch.tensor(CAR[None, 3:], dtype=torch.float32)], 1)
        return Detections(box[None], best[None, :, -1].sigmoid(), torch.zeros(1, 1, dtype=torch.int64))


def marked(box=CAR, others=CARS):
    """A street, whose only intensity is at the centre of `box`."""
    return np.vstack([street(others), [*box[:3], 1]])


def marked_at(place):
    return marked() + np.append(place, 0)


def trained(data, out, **settings):
    model = Beacon()
    surefoot.train(model, data, out, **PLAN | settings)
    return model, surefoot.load(out, Beacon(), device="cpu")


def exported(run, path, points):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    session = runtime.InferenceSession(run.export(path))
    assert len(session.run(None, {"points": points[:0]})) == 3
    return session.run(None, {"points": points})


def on_map(root):
    for split, shift in (("train", UTM), ("val", np.add(UTM, (9000.123, -4000.456, 80)))):
        plain_frame(root / split, labels=lines([CAR + np.pad(shift, (0, 4))]), points=marked_at(shift))
    return root


def test_map_coordinates_keep_their_millimetres(tmp_path):
    (frame,) = open_dataset(on_map(tmp_path / "data")).split("train")
    np.testing.assert_allclose([frame.boxes[0, :3], frame.points[-1, :3]] - UTM, [CAR[:3]] * 2, atol=1e-6)
    model, run = trained(tmp_path / "data", tmp_path / "run", max_rotation=0, scale=(1, 1))
    points, boxes = model.batch
    np.testing.assert_allclose(points[points[:, 3] == 1, :3], boxes[:, :3], atol=1e-4)
    assert (points.dtype, points.abs().max() < 60, run.evaluate()["ap70"]) == (torch.float32, True, 100)

    elsewhere = marked_at(UTM + 70_000.789)
    np.save(tmp_path / "new.npy", elsewhere := np.vstack([[np.nan] * 4, [0] * 4, elsewhere]))
    run.predict_files(tmp_path / "new.npy", out=tmp_path / "out")
    (written,) = load_json(tmp_path / "out/detections/new.json", "detections")["objects"]
    from_file = exported(run, tmp_path / "model.onnx", elsewhere)[0][0]
    for box in (run.predict(elsewhere).boxes[0].numpy(), written["box"], from_file):
        np.testing.assert_allclose(box[:3], elsewhere[-1, :3], rtol=0, atol=1e-4)


def test_a_range_on_the_map_fixes_the_origin(tmp_path):
    bounds = np.add(UTM, [(-60, -60, -5), (60, 60, 5)]).ravel()
    _, run = trained(on_map(tmp_path / "data"), tmp_path / "run", point_range=bounds)
    settings = load_json(tmp_path / "run/run.json", "run")["settings"]
    assert (settings["origin"], settings["point_range"]) == (UTM.tolist(), [-60, -60, -5, 60, 60, 5])
    np.testing.assert_allclose(run.predict(marked_at(UTM)).boxes[0, :3].numpy() - UTM, CAR[:3], atol=1e-4)


def test_rounded_map_coordinates_get_a_warning(tmp_path):
    plain_frame(tmp_path, labels=lines([CAR + np.pad(UTM, (0, 4))]), points=marked_at(UTM).astype("f4"))
    assert "float32, which has rounded them to 2 m" in problems(tmp_path, "warning")[0]


def test_columns_and_features_are_those_of_the_run(tmp_path):
    x, y, z, mark = marked().T
    table = np.column_stack([1000 * mark + 7, x, y, z, np.full_like(x, 0.5)]).astype("f4")
    write(tmp_path / "data/points/a.bin", table.tobytes())
    write(tmp_path / "data/labels/a.txt", lines([CAR]))
    columns = ("echo", "x", "y", "z", "reflectance")
    with pytest.raises(
        InputError, match=r"a\.bin: has no 'ring', which the model takes; it has x, y, z, echo"
    ):
        trained(tmp_path / "data", tmp_path / "run", columns=columns, features=["ring"])
    model, run = trained(tmp_path / "data", tmp_path / "run", columns=columns, features=["intensity", "echo"])
    points, _ = model.batch
    assert (points.shape[1], points[:, 3].unique().tolist(), points[:, 4].median().abs() < 1) == (
        5,
        [0.5],
        True,
    )

    assert run.evaluate(split="train")["ap70"] == 100
    run.predict_files(tmp_path / "data/points", out=tmp_path / "out")
    (written,) = load_json(tmp_path / "out/detections/a.json", "detections")["objects"]
    for box in (run.predict(table).boxes[0], written["box"], exported(run, tmp_path / "a.onnx", table)[0][0]):
        np.testing.assert_allclose(box, CAR, atol=1e-5)
    with pytest.raises(InputError, match="echo x y z intensity"):
        run.predict(table[:, 1:])


def test_a_feature_that_float32_would_flatten_is_refused(tmp_path):
    points = marked()
    records = np.rec.fromarrays(
        [*points.T[:3], np.linspace(1.7e9, 1.7e9 + 0.1, len(points))], names="x,y,z,time"
    )
    plain_frame(tmp_path / "data", "a", lines([CAR]), records)
    with pytest.raises(InputError, match=r"time is about 1\.7e\+09, where float32 rounds"):
        trained(tmp_path / "data", tmp_path / "run", features="time")


def test_colours_have_one_scale_and_unused_columns_are_named(tmp_path, capsys):
    points = marked()
    fields = ["x", "y", "z", "ring", "red", "green", "blue"]
    for name, full in (("a", 255), ("b", 65535)):
        records = np.rec.fromarrays([*points.T, *[points[:, 3] * full] * 3], names=fields)
        plain_frame(tmp_path / "data", name, lines([CAR]), records)
    with pytest.raises(InputError, match="no scan has an intensity"):
        trained(tmp_path / "data", tmp_path / "run", features="intensity")
    _, run = trained(tmp_path / "data", tmp_path / "run", features="rgb")
    said = capsys.readouterr()
    assert "x, y, z, red, green, blue; not used, unless features= names them: ring" in said.out + said.err
    run.predict_files(tmp_path / "data/points", out=tmp_path / "out")
    a, b = (load_json(tmp_path / f"out/detections/{name}.json", "detections")["objects"] for name in "ab")
    assert a == b and a[0]["box"] == pytest.approx(CAR, abs=1e-5)


def test_objects_behind_the_camera_are_learnt_and_predicted_except_by_older_runs(tmp_path):
    behind, data = CAR * (-1, 1, 1, 1, 1, 1, 1), tmp_path / "data"
    cars = np.array([CAR, behind])
    kitti_frame(data, labels=kitti_lines(cars), points=marked(behind, cars).astype("f4"))
    kitti_frame(data, labels=None, scans="velodyne_reduced")
    assert problems(data, "warning") == [
        "data: 1 of 2 boxes lie outside the camera's view, so scans are not cropped to it"
    ]
    model, run = trained(data, tmp_path / "run", max_rotation=0)
    assert (len(model.batch[1]), run.evaluate(split="train")["ap70"]) == (2, 50)
    run.predict_files(data, out=tmp_path / "out")
    fields = (tmp_path / "out/000000.txt").read_text().split()
    assert [*map(float, fields[4:8]), float(fields[13])] == [0, 0, 0, 0, -13]

    path, header, tensors = load_tensors(tmp_path / "run/model.safetensors", "model")
    for name in ("columns", "features", "fov_only", "origin"):
        del header["settings"][name]
    save_tensors(path, "model", header, tensors)
    surefoot.load(path, Beacon(), device="cpu").predict_files(data, out=tmp_path / "old")
    assert json.loads((tmp_path / "old/detections/000000.json").read_text())["objects"][0]["box"][0] > 0


@pytest.mark.parametrize("image_box", ["0 0 0 0", "500 100 600 110"])
def test_labels_with_no_2d_boxes_are_scored_in_3d(tmp_path, image_box):
    for frame in range(8):
        text = kitti_lines(CARS * (1 - frame % 2 * 2, 1, 1, 1, 1, 1, 1))
        write(tmp_path / f"labels/{frame}.txt", text)
        write(tmp_path / f"results/{frame}.txt", text.replace("0 0 0 0 0 0 0", f"0 0 0 {image_box}"))
    done = command(
        "score", "kitti", "--labels", tmp_path / "labels", "--results", tmp_path / "results", "--json"
    )
    car = scores(done)["Car"]
    assert (car["3d"]["r40"], car["bev"]["r40"], car["2d"]["r40"]) == ([100] * 3, [100] * 3, [None] * 3)
    assert "48 of 48 labels have no 2D boxes" in done.err


def test_a_cropped_run_is_scored_on_what_its_camera_sees(tmp_path, capsys):
    cars = np.array([CAR, CAR * (-1, 1, 1, 1, 1, 1, 1)])
    labels = kitti_lines(cars).replace("0 0 0 0 0 0 0", "0 0 0 200 190 500 300", 1)
    kitti_frame(tmp_path / "data", labels=labels, points=marked(CAR, cars).astype("f4"))
    _, run = trained(tmp_path / "data", tmp_path / "run", fov_only=True)
    assert run.evaluate(split="train")["Car"]["2d"]["r11"][1] is not None
    assert "1 of 2 boxes lie outside the camera's view, to which this run crops" in capsys.readouterr().err
