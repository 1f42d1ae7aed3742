"""Imported detectors compute what mmdetection's and mmrotate's do: detections, assignment and losses."""

from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from benchmarks.peers import mmrotate
from benchmarks.peers.mmcv_ext import extension
from surefoot import create_model, load, ops
from surefoot._tasks.inputs import Normalizer
from surefoot.compat._weights.detectors import _RTMDET_NAMES, _renamed
from tests.cli.program import no_report, surefoot  # noqa: F401
from tests.compat.test_import_weights import CPU, imported, save
from tests.models.test_rotated_parity import SMALL, KernelsOnTheCpu, assert_same_rectangles

pytestmark = [
    pytest.mark.skipif(not find_spec("mmrotate"), reason="needs benchmarks/peers/requirements.txt"),
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("no_report", "kernels"),
]
CONFIGS = {
    "rtmdet": "mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py",
    "rtmdet_rotated": "mmrotate::rotated_rtmdet/rotated_rtmdet_tiny-3x-dota.py",
    "oriented_rcnn": "mmrotate::oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota.py",
}
HEAD = {"bbox_head.num_classes": 3, "test_cfg.score_thr": 0.05, "test_cfg.max_per_img": 1000}
CHANGES = {"rtmdet": HEAD, "rtmdet_rotated": HEAD | {"bbox_head.exp_on_reg": True}, "oriented_rcnn": SMALL}
BOXES = torch.tensor([[30, 22, 50, 19, 0.3], [71, 41, 41, 22, 1.3], [37, 27, 40, 30, -0.7]]).repeat(2, 1, 1)
LABELS = torch.tensor([[0, 2, 1], [1, -1, -1]])


@pytest.fixture
def kernels(monkeypatch):
    before = dict(vars(extension()))
    mmrotate.use_kernels(SimpleNamespace(_native=KernelsOnTheCpu()))
    mmrotate.load()
    monkeypatch.setattr(
        import_module("mmrotate.models.losses.rotated_iou_loss"),
        "diff_iou_rotated_2d",
        lambda a, b: ops.box_iou_rotated(a[0], b[0], aligned=True)[None],
    )
    yield
    vars(extension()).clear()
    vars(extension()).update(before)


@torch.no_grad()
def lively(name, pictures):
    """A peer whose outputs vary from place to place, with its config and its input for these pictures."""
    torch.manual_seed(0)
    peer, config = mmrotate.shipped(CONFIGS[name], CHANGES[name])
    inputs = peer.data_preprocessor({"inputs": list(pictures.flip(3).permute(0, 3, 1, 2))})["inputs"]
    peer.eval()
    for norm in (one for one in peer.modules() if isinstance(one, torch.nn.modules.batchnorm._BatchNorm)):
        norm.train().momentum = 1
        norm.weight.uniform_(0.2, 0.5), norm.bias.normal_(0, 0.3)
    if name == "oriented_rcnn":
        peer.extract_feat(inputs)
        peer.roi_head.bbox_head.fc_cls.weight.mul_(4)  # At 20, float32's rounding alone moves scores by 1e-4.
        peer.rpn_head.rpn_reg.weight.mul_(0.2)  # Or boxes are thousands of pixels long.
    else:
        peer(inputs)
        for regress, classify in zip(peer.bbox_head.rtm_reg, peer.bbox_head.rtm_cls, strict=True):
            regress.bias.add_(0.2 if peer.bbox_head.exp_on_reg else 1.5), classify.bias.sub_(2.9)
    return peer.eval(), config, inputs


@pytest.mark.parametrize("name", CONFIGS)
def test_an_imported_detector_is_the_same_function(name, tmp_path, monkeypatch):
    pictures = torch.randint(256, (2, 64, 96, 3), generator=torch.manual_seed(1), dtype=torch.uint8)
    peer, config, inputs = lively(name, pictures)
    stored = imported(name, save(tmp_path / "a.pth", peer, config, classes=tuple("abc")))
    assert stored.header["settings"]["long_side"] == (640 if name == "rtmdet" else None)
    trained = load(stored.path, device=CPU, long_side=None)
    assert len(trained.predict(pictures[0].numpy()).scores) > 5
    model, images = trained.module, Normalizer(CPU, stored.header["mean"], stored.header["std"])(pictures)
    boxes = ops.convert_boxes(BOXES, "surefoot", "xyxy") if name == "rtmdet" else BOXES
    samples = mmrotate.batch(inputs, boxes, LABELS)

    coder = (peer.roi_head if name == "oriented_rcnn" else peer).bbox_head.bbox_coder
    # Given the image's shape, it would clip boxes before NMS.
    monkeypatch.setattr(coder, "decode", lambda *given, max_shape, decode=coder.decode: decode(*given))
    with torch.no_grad():
        for found, sample in zip(model(images).per_sample(), peer.predict(inputs, samples), strict=True):
            expected = sample.pred_instances
            assert len(expected) > 5
            assert_close(found.labels, expected.labels)
            assert_close(found.scores, expected.scores, rtol=0, atol=1e-4)
            if name == "rtmdet":
                assert_close(found.boxes, expected.bboxes, rtol=1e-4, atol=1e-4)
            else:
                assert_same_rectangles(found.boxes, expected.bboxes)
                wanted = ops.convert_boxes(expected.bboxes, "surefoot", "le90")
                assert_close(found.boxes[:, :4], wanted[:, :4], rtol=1e-4, atol=1e-3)
    if name == "oriented_rcnn":
        return

    losses = model.requires_grad_()(images, boxes, LABELS)
    total, expected = peer.parse_losses(peer.loss(inputs, mmrotate.batch(inputs, boxes, LABELS)))
    assert_close(losses["class"], expected["loss_cls"], rtol=1e-4, atol=0)
    assert_close(losses["box"], expected["loss_bbox"], rtol=1e-4, atol=0)
    (gradient,) = torch.autograd.grad(losses["loss"], model.neck.reduce_layers[0].conv.weight)
    (wanted,) = torch.autograd.grad(total, peer.neck.reduce_layers[0].conv.weight)
    assert_close(gradient, wanted, rtol=0, atol=1e-3 * wanted.abs().max().item())

    other = "rtmdet" if name == "rtmdet_rotated" else "rtmdet_rotated"
    surefoot("import-weights", other, tmp_path / "a.pth", "--out", tmp_path / "b").failed("does not fit")


def test_bare_coco_weights_get_the_published_settings_unless_their_levels_differ(tmp_path):
    tensors = mmrotate.shipped(CONFIGS["rtmdet"], {})[0].state_dict()
    torch.save(tensors, tmp_path / "a.pth")
    names = ",".join(import_module("mmdet.datasets").CocoDataset.METAINFO["classes"])
    header = imported("rtmdet", tmp_path / "a.pth", "--classes", names).header
    ids = header["class_ids"]["coco"]
    assert (len(ids), ids[header["classes"].index("stop sign")], ids[-1]) == (80, 13, 90)
    assert (header["options"]["exp_on_reg"], list(header["mean"])) == (False, [123.675, 116.28, 103.53])

    key = "bbox_head.cls_convs.1.0.conv.weight"
    tensors[key] = tensors[key] + 1
    torch.save(tensors, tmp_path / "b.pth")
    surefoot("import-weights", "rtmdet", tmp_path / "b.pth", "--out", tmp_path / "b").failed("share_conv")


@pytest.mark.parametrize("size", ["s", "m", "l", "x"])
def test_each_size_has_the_published_tensors(size):
    with torch.device("meta"):
        peer, _ = mmrotate.shipped(CONFIGS["rtmdet"].replace("tiny", size), {})
        ours = create_model("rtmdet", 80, size=size)
    shapes = ({key: one.shape for key, one in model.state_dict().items()} for model in (peer, ours))
    assert _renamed(_RTMDET_NAMES, next(shapes)) == next(shapes)
