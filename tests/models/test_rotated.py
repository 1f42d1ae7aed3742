"""What both rotated detectors promise."""

import json
import math

import pytest
import torch
from torch.testing import assert_close

from surefoot import InputError, create_model, deferred_checks, list_models, ops
from surefoot.models import RotatedDetector
from tests.models.syncs import NoSyncs

MODELS = ["oriented_rcnn", "rotated_faster_rcnn"]
TINY = {"backbone": "test_resnet", "width": 16, "head_width": 64, "proposals": 40, "samples": 32}
every_model = pytest.mark.parametrize("name", MODELS)


def tiny(name="oriented_rcnn", classes=3, **options):
    torch.manual_seed(0)
    return create_model(name, classes, **TINY | options)


def scene(batch=2, height=64, width=96, device="cpu"):
    """The last image of several is empty."""
    images = torch.randn(batch, 3, height, width, generator=torch.Generator().manual_seed(0))
    boxes = torch.tensor([[24.0, 22, 34, 12, 0.5], [66, 40, 14, 30, -0.2], [0, 0, 0, 0, 0]]).repeat(
        batch, 1, 1
    )
    labels = torch.tensor([0, 2, -1]).repeat(batch, 1)
    labels[max(batch - 1, 1) :] = -1
    return images.to(device), boxes.to(device), labels.to(device)


def seeded_losses(model, *batch):
    torch.manual_seed(0)
    return model(*batch)


def test_the_default_models_have_the_published_size():
    assert list_models("rotated") == [*MODELS, "rtmdet_rotated"]
    with torch.device("meta"):
        sizes = [sum(each.numel() for each in create_model(name, 15).parameters()) for name in MODELS]
    assert [round(size / 1e6, 1) for size in sizes] == [41.4, 41.4]


@every_model
def test_it_learns_one_image(name):
    model, (images, boxes, labels) = tiny(name), scene(1)
    optimizer = torch.optim.Adam(model.parameters(), 4e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    for _ in range(100):
        model(images, boxes, labels)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    (found,) = model(images, score_threshold=0.5).per_sample()
    order = found.labels.argsort()
    assert found.labels[order].tolist() == [0, 2]
    assert ops.box_iou_rotated(found.boxes[order], boxes[0, :2], aligned=True).min() > 0.6


@every_model
@pytest.mark.parametrize("objects", [3, 0])
@pytest.mark.parametrize("bf16", [False, True])
def test_every_parameter_gets_a_finite_gradient(name, objects, bf16, device):
    model, (images, boxes, labels) = tiny(name).to(device), scene(device=device)
    with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
        losses = model(images, boxes[:, :objects], labels[:, :objects])
    total = losses.pop("loss")
    total.backward()
    assert list(losses) == ["objectness", "proposal_box", "class", "box"]
    assert_close(total, sum(losses.values()))
    assert total.dtype == torch.float32 and (losses["proposal_box"] > 0) == (objects > 0)
    assert all(each.grad is not None and each.grad.isfinite().all() for each in model.parameters())


@every_model
def test_nothing_waits_for_the_gpu_or_loops_over_images_or_classes(name):
    def operators(batch, classes):
        model, inputs = tiny(name, classes, freeze=True), scene(batch)
        with NoSyncs() as watch:
            model(*inputs)["loss"].backward()
            model.eval()(inputs[0])
        return [operator for operator, _ in watch.calls]

    assert operators(2, 3) == operators(5, 7)


@every_model
def test_what_padding_holds_changes_nothing(name):
    model, (images, boxes, labels) = tiny(name), scene()
    spoiled = boxes.masked_fill(labels[..., None] < 0, math.nan)
    assert seeded_losses(model, images, spoiled, labels.int()) == seeded_losses(model, images, boxes, labels)


@every_model
def test_how_a_rectangle_is_spelt_changes_nothing(name):
    model, (images, boxes, labels) = tiny(name), scene()
    turned = boxes[..., [0, 1, 3, 2, 4]] + torch.tensor([0, 0, 0, 0, -1.5 * math.pi])
    assert_close(seeded_losses(model, images, turned, labels), seeded_losses(model, images, boxes, labels))


@every_model
@pytest.mark.parametrize(
    "box", [[20, 20, 0, 0, 0], [20, 20, 30, 0, 1], [20, 20, 1e4, 0.01, 0], [-900, 20, 9, 9, 0]]
)
def test_awkward_boxes_give_finite_gradients(name, box):
    model, (images, boxes, labels) = tiny(name), scene(1)
    boxes[0, 0] = torch.tensor(box)
    model(images, boxes, labels)["loss"].backward()
    assert all(each.grad.isfinite().all() for each in model.parameters())


@every_model
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 33, 7), (0, 32, 32)])
def test_images_of_any_size(name, shape):
    model, batch = tiny(name), scene(*shape)
    assert model(*batch)["loss"].isfinite()
    assert len(model.eval()(batch[0]).per_sample()) == shape[0]


@every_model
def test_detections_are_ordered_apart_and_padded(name, device):
    model, images = tiny(name).to(device).eval(), scene(device=device)[0]
    found = model(images, score_threshold=0.2, nms_threshold=0.3, max_detections=100)
    padding = found.labels < 0
    assert found.boxes.shape == (2, 100, 5) and padding.any() and not found.boxes.requires_grad
    assert not found.scores[padding].any() and not found.boxes[padding].any()
    for boxes, scores, labels in found.per_sample():
        assert len(scores) > 3 and scores.min() > 0.2 and (scores.diff() <= 0).all() and labels.min() >= 0
        assert (boxes[:, 2] >= boxes[:, 3]).all() and boxes[:, 4].abs().max() <= math.pi / 2
        assert (ops.box_iou_rotated(boxes, boxes) * (labels[:, None] == labels)).triu(1).max() <= 0.3
    assert_close(
        model(images, score_threshold=0.2, nms_threshold=0.3, max_detections=2).scores, found.scores[:, :2]
    )
    assert (model(images, score_threshold=1).labels == -1).all()
    assert (
        model(images, score_threshold=0, nms_threshold=1, max_detections=999).labels >= 0
    ).sum() == 2 * 40 * 3


def test_a_larger_image_gets_more_proposals():
    model = tiny()
    assert [model._count("proposals", torch.empty(0, 3, 1024, width)) for width in (64, 1024, 3072)] == [
        40,
        40,
        120,
    ]


@every_model
def test_options_rebuild_it(name):
    model, images = tiny(name, freeze=True, anchor_size=12.5).eval(), scene()[0]
    rebuilt = create_model(name, 3, **json.loads(json.dumps(model.options))).eval()
    rebuilt.load_state_dict(model.state_dict())
    assert isinstance(rebuilt, RotatedDetector)
    assert_close(rebuilt(images), model(images), rtol=0, atol=0)


def changed(tensor, position, value):
    tensor[position] = value
    return tensor


@every_model
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, b, c: (x, b, changed(c, (0, 1), 3)), r"labels\[0, 1\] is 3, but 3 classes allow 0\.\.2"),
        (lambda x, b, c: (x, changed(b, (0, 1, 2), -4), c), r"\[0, 1, 2\] is -4, but the w of row 1"),
        (lambda x, b, c: (x, changed(b, (0, 0, 4), math.nan), c), r"\[0, 0, 4\] is nan"),
        (lambda x, b, c: (x, b[..., :4], c), r"boxes has shape \(2, 3, 4\)"),
        (lambda x, b, c: (x, list(b), c), "boxes is list"),
        (lambda x, b, c: (x, b, c[:1]), r"labels has shape \(1, 3\)"),
        (lambda x, b, c: (x, b), "boxes and labels go together"),
        (lambda x, b, c: (x.byte(),), "images is torch.uint8"),
        (lambda x, b, c: (x[0],), r"must have shape \(B, 3, H, W\)"),
        (lambda x, b, c: (x[:, :, :0],), "at least 1 x 1"),
        (lambda x, b, c: (x.to("meta"),), "images is on meta"),
    ],
)
def test_bad_input_is_named(name, spoil, message):
    with pytest.raises(InputError, match=message):
        tiny(name)(*spoil(*scene()))


def test_a_bad_label_is_harmless_until_a_deferred_check_names_it(device):
    model, (images, boxes, labels) = tiny().to(device), scene(device=device)
    with pytest.raises(InputError, match=r"labels\[0, 0\] is 900"), deferred_checks():
        loss = model(images, boxes, changed(labels, (0, 0), 900))["loss"]
    assert loss.isfinite()


@pytest.mark.parametrize("limit", [{"score_threshold": 50}, {"nms_threshold": None}, {"max_detections": -1}])
def test_bad_limits_are_named(limit):
    with pytest.raises(InputError, match=f"{next(iter(limit))} is"):
        tiny()(scene()[0], **limit)


@pytest.mark.parametrize(
    "option", [{"width": 0}, {"samples": 3}, {"proposals": True}, {"anchor_size": math.nan}]
)
def test_bad_options_are_named(option):
    with pytest.raises(InputError, match=f"{next(iter(option))} is"):
        tiny(**option)


@pytest.mark.parametrize("part", ["proposer.predict", "head.classify"])
def test_diverged_weights_show_in_the_loss_and_stop_detection(part):
    model = tiny()
    torch.nn.init.constant_(model.get_submodule(part).weight, math.nan)
    assert model(*scene())["loss"].isnan()
    with pytest.raises(InputError, match="diverged"):
        model.eval()(scene()[0])


@pytest.mark.gpu
@every_model
def test_a_cuda_graph_replays_a_step_on_new_inputs(name):
    # With every anchor and proposal sampled, the losses do not depend on the generator.
    model, batch = tiny(name, freeze=True, samples=100_000).cuda(), scene(device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), deferred_checks():
        model(*batch)["loss"].backward()
        model.zero_grad()
        with torch.cuda.graph(graph, stream=stream):
            replayed = model(*batch)["loss"]
            replayed.backward()
        batch[1][..., :2] += 5
        graph.replay()
        assert_close(replayed, model(*batch)["loss"], rtol=1e-3, atol=0)
        assert model.proposer.conv.weight.grad.abs().sum() > 0


@pytest.mark.gpu
@every_model
def test_a_gpu_gives_the_losses_of_the_cpu(name):
    model = tiny(name, freeze=True, samples=100_000)
    expected = model(*scene())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        losses = model.cuda()(*scene(device="cuda"))
    # A proposal that ties by rounding may differ, and move the mean a little.
    assert_close(losses, expected, rtol=0.05, atol=0.01, check_device=False)
