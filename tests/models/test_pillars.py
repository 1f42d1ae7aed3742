import json
import math

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from surefoot import InputError, create_model, deferred_checks, list_models, ops
from surefoot.models.layers._coders import DeltaXYZWLHRCoder
from tests.models.pillars import gradients, scene, tiny
from tests.models.syncs import NoSyncs
from tests.ranks import run_on_ranks

CAR = (3.9, 1.6, 1.56, -1)


def test_it_has_the_published_size():
    assert list_models("lidar") == ["centerpoint", "pointpillars", "second"]
    sizes = [sum(map(torch.numel, create_model("pointpillars", count).parameters())) for count in (1, 3)]
    assert sizes == [4_814_868, 4_834_888]


def test_its_options_rebuild_it():
    model = tiny(2, anchors=[CAR, (1, 1, 2, 0)], point_range=(-3, 0, -2, 4.1, 3.3, 2), point_width=3).eval()
    assert [row[4:] for row in model.options["anchors"]] == [[0.6, 0.45], [0.5, 0.35]]
    rebuilt = create_model("pointpillars", 2, **json.loads(json.dumps(model.options))).eval()
    rebuilt.load_state_dict(model.state_dict())
    points = scene()[0][..., :3]
    assert_close(rebuilt(points, score_threshold=0), model(points, score_threshold=0))


def test_it_learns_a_scene(device):
    model, (points, _, _) = tiny(1, momentum=0.2, pillar_size=0.32).to(device), scene(1, device=device)
    boxes = torch.tensor([[[3, -2, -1, 4.2, 1.7, 1.5, 0.3], [9, 2, -0.8, 3.5, 1.5, 1.7, -2]]], device=device)
    corners = ops.box_corners(boxes[0, :, [0, 1, 3, 4, 6]])
    points[0, :200, :2] = (torch.rand(100, 4, device=device).mul(8).softmax(1) @ corners).flatten(0, 1)
    points[0, :200, 2] = -1
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for step in range(80):
        optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / 80)
        gradients(model, points, boxes, boxes.new_zeros(1, 2).long())
        optimizer.step()
    found = model.eval()(points).boxes[0, :2]
    found = found[found[:, 0].argsort()]
    assert ops.box_iou_3d(found, boxes[0], aligned=True).min() > 0.7
    assert_close(found[:, 6], boxes[0, :, 6], rtol=0, atol=0.2)


def test_nothing_waits_for_the_gpu_or_loops_over_clouds_or_classes():
    def operators(batch, classes):
        model, inputs = tiny(classes, anchors=[CAR] * classes), scene(batch, classes)
        with NoSyncs() as watch:
            model(*inputs)["loss"].backward()
            model.eval()(inputs[0])
        return [operator for operator, _ in watch.calls]

    assert operators(2, 2) == operators(5, 7)


def test_no_tensor_is_made_on_another_device():
    model, batch = tiny().to("meta"), scene(device="meta")
    assert model(*batch)["loss"].is_meta and model.eval()(batch[0]).boxes.is_meta


def test_padding_changes_no_loss_gradient_or_statistic():
    (points, boxes, labels), models = scene(), (tiny(), tiny())
    clouds = [cloud[cloud.isfinite().all(1)] for cloud in points]
    more = [torch.cat([torch.full_like(tensor, fill), tensor], 1) for tensor, fill in
            ((points, math.nan), (boxes, math.nan), (labels, -1))]  # fmt: skip
    assert_close(
        gradients(models[0], *more), gradients(models[1], clouds, boxes, labels), rtol=1e-4, atol=1e-4
    )
    assert_close(models[0].state_dict(), models[1].state_dict())


@pytest.mark.parametrize(
    ("clouds", "length", "objects"), [(2, 0, 6), (2, 1, 6), (2, 500, 0), (1, 0, 0), (0, 9, 2)]
)
def test_empty_input_trains_every_parameter(clouds, length, objects, device):
    model, (points, boxes, labels) = tiny().to(device), (tensor[:clouds] for tensor in scene(device=device))
    losses, found = gradients(model, points[:, :length], boxes[:, :objects], labels[:, :objects])
    assert all(value.isfinite().all() for value in [*losses.values(), *found.values(), *model.buffers()])
    assert [len(each.scores) for each in model.eval()(points[:, :length]).per_sample()] == [0] * clouds


@pytest.mark.parametrize(
    "box", [[4, 0, 0, 4, 1.6, 0, 0], [4, 0, 0, 0, 0, 0, 0], [3e38] * 7, [-900, 0, 0, 4, 2, 2, 0]]
)
def test_awkward_boxes_give_finite_gradients(box):
    points, boxes, labels = scene()
    boxes[0, 0], labels[0, 0] = torch.tensor(box), 2
    losses, found = gradients(tiny(), points, boxes, labels)
    assert all(value.isfinite().all() for value in [*losses.values(), *found.values()])


def test_boxes_stay_in_float32_under_half_precision(device):
    model, batch = tiny().to(device), scene(device=device)
    expected, anchors = model(*batch), model.head.anchors.xs()
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(gradients(model, *batch)[0], expected, rtol=0.05, atol=0)
    assert_close(model.bfloat16()(*batch), expected, rtol=0.05, atol=0)
    assert torch.equal(model.head.anchors.xs(), anchors)
    assert model.eval()(batch[0].double()).boxes.dtype == torch.float32


def test_torchs_own_sync_batch_norm_may_stand_in():
    assert_close(torch.nn.SyncBatchNorm.convert_sync_batchnorm(tiny())(*scene()), tiny()(*scene()))


def test_boxes_survive_encoding():
    boxes, anchors = scene(objects=200)[1], tiny().head.anchors.boxes(torch.arange(200) * 7)
    coder = DeltaXYZWLHRCoder()
    decoded = coder.decode(coder.encode(boxes, anchors), anchors, coder.direction_bins(boxes))
    boxes[..., 6] = (boxes[..., 6] + math.pi) % math.tau - math.pi
    assert_close(decoded, boxes)


def test_the_limits_on_detections():
    model, points = tiny().eval(), scene()[0]
    everything = {"score_threshold": 0, "nms_threshold": 1}
    assert (model(points, **everything).labels >= 0).sum(1).tolist() == [50, 50]
    assert model(points, **everything, candidates=7, max_detections=None).labels.sum(1).tolist() == [21, 21]


def _step_on_a_share(rank, device):
    model = DistributedDataParallel(tiny().to(device))
    points, boxes, labels = (tensor[2 * rank : 2 * rank + 2] for tensor in _uneven_scene(device))
    losses, found = gradients(model, points, boxes, labels)
    return losses["loss"].detach(), list(found.values()), model.module.state_dict()


def _uneven_scene(device):
    points, boxes, labels = scene(4, device=device)
    points[2:], labels[3] = math.nan, -1  # The second rank has no points at all.
    return points, boxes, labels


def test_two_ranks_train_as_one():
    model, shares = tiny(), run_on_ranks(_step_on_a_share, 2)
    losses, found = gradients(model, *_uneven_scene("cpu"))
    assert_close((shares[0][0] + shares[1][0]) / 2, losses["loss"])
    for _, *state in shares:
        assert_close(state, [list(found.values()), model.state_dict()], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        (2, {}, "none for 2\n.*anchors="),
        (2, {"anchors": [CAR]}, "anchors is 1 long, but must be 2 long"),
        (4, {"anchors": CAR}, r"anchors\[0\] is 3.9, but must be \(dx, dy, dz, z\)"),
        (1, {"anchors": [(1, 0, 1, 0)]}, "sides above 0"),
        (1, {"anchors": [(*CAR, 0.3, 0.5)]}, "negative <= positive"),
        (1, {"point_range": (0, 70, -40, 40, -3, 1)}, "y_min below y_max"),
        (1, {"pillar_size": math.nan}, "pillar_size is nan"),
        (1, {"point_range": (0, 0, 0, 70000, 80000, 4000)}, "437,500 x 500,000.*same unit"),
        (1, {"point_width": 2}, "point_width is 2, but must be a whole number of at least 3"),
        (1, {"depths": (3, 5)}, "3 counts"),
        (1, {"depths": (3, 5, "5")}, r"depths\[2\] is '5'"),
        (1, {"momentum": 0}, "momentum is 0"),
    ],
)
def test_bad_options_are_named(classes, options, message):
    with pytest.raises(InputError, match=message):
        tiny(classes, **options)


def test_bad_input_is_named_and_the_model_goes_on(device):
    model, (points, boxes, labels) = tiny().to(device), scene(device=device)
    inverted = boxes.clone()
    inverted[1, 2, 4] = -1
    for arguments, keywords, message in [
        ((points[0],), {}, r"points has shape \(660, 4\), but must have shape \(B, P, 4\)"),
        ((points[..., :3],), {}, r"must have shape \(B, P, 4\)"),
        ((points.to("meta"),), {}, "points is on meta, but model is on"),
        ((points, boxes), {}, "boxes and labels go together"),
        ((points, boxes[..., :5], labels), {}, r"must have shape \(2, G, 7\)"),
        ((points, boxes, labels.where(labels < 0, 3)), {}, r"labels\[0, 0\] is 3"),
        ((points, inverted, labels), {}, r"pointpillars: boxes\[1, 2, 4\] is -1, but the dy"),
        ((points,), {"candidates": 0}, "candidates is 0"),
        ((points,), {"score_threshold": 10}, "score_threshold is 10"),
    ]:
        with pytest.raises(InputError, match=message):
            model(*arguments, **keywords)
    with pytest.raises(InputError, match=r"boxes\[0, 0, 0\] is nan"), deferred_checks():
        losses, _ = gradients(model, points, boxes * math.nan, labels)
    assert losses["loss"].isfinite()


def test_diverged_weights_do_not_pass_for_an_empty_scene():
    model = tiny().eval()
    model.head.classify.weight.data[0] = math.nan
    with pytest.raises(InputError, match="diverged"):
        model(scene()[0])


@pytest.mark.gpu
def test_a_gpu_gives_the_losses_of_the_cpu():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        losses = tiny().cuda()(*scene(device="cuda"))
    assert_close(losses, tiny()(*scene()), rtol=1e-3, atol=0, check_device=False)


@pytest.mark.gpu
def test_a_cuda_graph_replays_a_step_on_new_inputs():
    model, batch = tiny().cuda(), scene(objects=80, device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), deferred_checks():
        gradients(model, *batch)
        model.zero_grad()
        with torch.cuda.graph(graph, stream=stream):
            replayed, found = gradients(model, *batch)
        batch[0][..., :2] += 1
        batch[1][..., :2] += 1
        graph.replay()
        assert_close(replayed, model(*batch), rtol=1e-3, atol=0)
        assert found["encoder.linear.weight"].abs().sum() > 0
