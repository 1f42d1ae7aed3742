"""SECOND and CenterPoint by themselves, and the velocities of all three detectors."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import surefoot
from surefoot import create_model, deferred_checks, ops
from surefoot.errors import InputError
from surefoot.models import DatasetStatistics
from surefoot.models._families.centerpoint import NUSCENES_GROUPS
from surefoot.models._spec import model_spec
from tests.cli.program import history, no_report  # noqa: F401
from tests.models.pillars import RANGE, gradients, scene
from tests.tasks.lidar import scans  # noqa: F401

KINDS = {
    "pointpillars": ("pointpillars", {"pillar_size": 0.4, "depths": (0, 0, 0)}),
    "second": ("second", {"voxel_size": 0.1, "depths": (0, 0)}),
    "voxels": ("centerpoint", {"encoder": "voxels", "depths": (0, 0), "groups": (2, 1)}),
    "pillars": ("centerpoint", {"encoder": "pillars", "depths": (0, 0, 0), "iou_aware": False}),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def tiny(kind, **changes):
    torch.manual_seed(0)
    name, options = KINDS[kind]
    return create_model(name, 3, **{"point_range": RANGE, "width": 8, "velocity": True} | options | changes)


def moving(device="cpu"):
    points, boxes, labels = scene(device=device)
    return points[:, ::3], torch.cat([boxes, boxes[..., :2] / 4], -1), labels


@every_kind
def test_frames_with_no_points_or_no_objects_train(kind):
    model, (points, boxes, labels) = tiny(kind), moving()
    for batch in (points[:, :0], boxes, labels), (points * math.nan, boxes[:, :0], labels[:, :0]):
        losses, found = gradients(model, *batch)
        assert all(one.isfinite().all() for one in (*losses.values(), *found.values(), *model.buffers()))
    assert model.eval()(points[:, :0], score_threshold=1).labels.max() == -1


@every_kind
def test_padding_and_unknown_velocities_are_not_learnt(kind):
    model, (points, boxes, labels) = tiny(kind), moving()
    known = model(points, boxes, labels)
    boxes[labels < 0] = math.nan
    assert_close(model(torch.cat([points, points * math.nan], 1), boxes, labels), known)
    boxes[..., 7:] = math.nan
    losses, found = gradients(model, points, boxes, labels)
    assert losses["box"] < known["box"] and all(one.isfinite().all() for one in found.values())
    boxes[1, 2, 3] = -1
    with pytest.raises(InputError, match=r"boxes\[1, 2, 3\]"):
        model(points, boxes, labels)


@pytest.mark.parametrize("kind", ["pointpillars", "voxels"])
def test_the_head_learns_boxes_with_their_headings_and_velocities(kind):
    model = tiny(kind, momentum=1, width=16)
    boxes = torch.tensor(
        [[[3.3, -2, -1, 3.9, 1.6, 1.5, 2.9, 2, -1], [9.1, 2.5, -0.8, 4, 1.7, 1.6, -1.4, 0, 1]]]
    )
    maps = torch.randn_like(model.backbone(model.encoder(torch.zeros(1, 1, 4))))
    targets, head = model.head._checked(kind, 1, boxes, torch.tensor([[2, 2]])), model.head
    optimizer = torch.optim.Adam(head.parameters(), betas=(0.8, 0.9))
    for rate in np.linspace(0.03, 0, 70):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        head._losses(head(maps), *targets)["loss"].backward()
        optimizer.step()
    limits = {"score_threshold": 0.3, "nms_threshold": 0.1, "max_detections": 2, "candidates": 20}
    found = head.eval().detect(head(maps), **limits)
    assert found.labels.tolist() == [[2, 2]]
    ordered = found.boxes[0, found.boxes[0, :, 0].argsort()].detach()
    assert ops.box_iou_3d(ordered[:, :7], boxes[0, :, :7], aligned=True).min() > 0.7
    assert_close(ordered[:, 6:], boxes[0, :, 6:], rtol=0, atol=0.3)


@pytest.mark.parametrize(
    ("kind", "options", "phrase"),
    [
        ("voxels", {"groups": (1, 1)}, "add up to 3"),
        ("voxels", {"encoder": "pillar"}, "'voxels' or 'pillars'"),
        ("voxels", {"depths": (1, 1, 1)}, "2 counts"),
        ("pillars", {"voxel_size": (0.2, 0.2, 0.2)}, "one number"),
        ("second", {"voxel_size": (0.1, 0.2, 0.1)}, "same along x and y"),
        ("second", {"voxel_size": 1e-4}, "same unit"),
    ],
)
def test_bad_options_are_named(kind, options, phrase):
    with pytest.raises(InputError, match=phrase):
        tiny(kind, **options)


def test_fitting_spends_the_layers_of_voxels_where_the_objects_are():
    boxes, fit = np.array([[9, 0, -1, 4, 2, 2, 0.0]]), model_spec("centerpoint").fit
    own = {"boxes": boxes, "labels": np.array([0]), "point_range": (0, -20, -9, 50, 20, 30)}
    options = fit({}, DatasetStatistics(sum(NUSCENES_GROUPS, ()), **own))
    assert options["point_range"][2::3] == [-3, 1] and options["groups"] == [1, 2, 2, 1, 2, 2]

    before = tiny("voxels", voxel_size=(0.1, 0.1, 0.07))
    options = fit(
        {"point_range": (0, 0, 0, 8, 8, 9)}, DatasetStatistics(("Car",), **own, inherited=before.options)
    )
    after = create_model("centerpoint", 1, **before.options | options)
    assert after.encoder.out_channels == before.encoder.out_channels == 64


@pytest.mark.usefixtures("no_report")
def test_a_run_resumes_with_more_headroom(scans, tmp_path, capsys):  # noqa: F811
    settings = {"point_range": RANGE, "voxel_size": 0.2, "width": 4, "depths": (0, 0), "batch_size": 1}
    surefoot.train("second", scans, tmp_path, steps=1, workers=0, train_split="trainval", **settings)
    with pytest.raises(InputError, match=r'options {"max_points": 5}, not {"max_points": 6}'):
        surefoot.train("second", scans, tmp_path, resume=True, steps=2, headroom=8, max_points=6)
    surefoot.train("second", scans, tmp_path, resume=True, steps=2, headroom=8)
    assert "model.headroom from 1 to 8" in capsys.readouterr().err


@pytest.mark.gpu
@every_kind
def test_a_gpu_agrees_with_the_cpu_and_is_never_waited_for(kind):
    model, batch = tiny(kind, momentum=1), moving("cuda")
    expected, wanted = gradients(model, *moving())
    wanted = {name: one.clone() for name, one in wanted.items()}
    detected = model.eval()(moving()[0], score_threshold=0, max_detections=5)
    model.train().to("cuda", memory_format=torch.channels_last)
    with torch.backends.cudnn.flags(True, allow_tf32=False), deferred_checks():
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            try:
                losses, found = gradients(model.train(), *batch)
                detections = model.eval()(batch[0], score_threshold=0, max_detections=5)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert_close(losses, expected, rtol=1e-3, atol=1e-4, check_device=False)
    for name, one in wanted.items():
        assert (found[name].cpu() - one).norm() <= 0.05 * one.norm() + 1e-5, name
    assert_close(detections.scores, detected.scores, rtol=0, atol=1e-3, check_device=False)


@pytest.mark.gpu
def test_scattered_points_outgrow_a_graph_and_are_still_predicted_on(scans, tmp_path):  # noqa: F811
    settings = {"point_range": (0, -40, -3, 80, 40, 1), "voxel_size": 0.05, "width": 8, "depths": (0, 0)}
    surefoot.train("second", scans, tmp_path, steps=4, eval_every=0, workers=0, **settings)
    points = (np.random.default_rng(0).random((30_000, 4)) * (80, 80, 4, 1) + (0, -40, -3, 0)).astype("f4")
    tight, roomy = (surefoot.load(tmp_path, headroom=each, score_threshold=0) for each in (1, 8))
    for _ in range(3):  # Eagerly, capturing and replaying.
        assert_close(tight.predict(points).scores[:5], roomy.predict(points).scores[:5], rtol=0.05, atol=0)
    with pytest.raises(InputError, match=r"model\.headroom"), deferred_checks():
        tight.module([torch.from_numpy(points).cuda()])


@pytest.mark.gpu
@every_kind
def test_graphs_train_and_predict_as_eager_calls_do(kind, scans, tmp_path):  # noqa: F811
    name, options = KINDS[kind]
    settings = options | {"point_range": RANGE, "width": 16, "steps": 6, "lr": 1e-5, "batch_size": 2}
    settings |= {"log_every": 1, "eval_every": 0, "workers": 0, "pictures": False, "score_threshold": 0}
    for graph in (True, False):
        surefoot.train(name, scans, tmp_path / str(graph), cuda_graph=graph, **settings)
    for key in ("train/loss", "train/gradient_norm"):
        graphed, eager = (
            [row[key] for row in history(tmp_path / str(one)) if key in row] for one in (True, False)
        )
        assert len(graphed) == 6 and graphed == pytest.approx(eager, rel=0.05)
    graphed, eager = (surefoot.load(tmp_path / "True", cuda_graph=one) for one in (True, False))
    for points in (*scene(4)[0].numpy(), np.zeros((0, 4), "f4")):
        assert_close(graphed.predict(points).scores[:5], eager.predict(points).scores[:5], rtol=0.01, atol=0)
