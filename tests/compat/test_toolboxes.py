"""The real toolboxes, unmodified, under `surefoot run --drop-in`."""

import json
import math
import shutil
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.data.trees import ade20k
from tests.guard.scripts import RUN, python, write

pytestmark = pytest.mark.skipif(not find_spec("mmdet3d"), reason="needs benchmarks/peers/requirements.txt")

HERE = Path(__file__).parent
ON_GPU_ONLY = {"sigmoid_focal_loss_forward", "sigmoid_focal_loss_backward"}  # mmdet has its own for the CPU.
ROTATED = {"box_iou_rotated", "nms_rotated", "roi_align_rotated_forward", "roi_align_rotated_backward"}
OPERATORS = {
    "icnet": set(),
    "retinanet": {"nms", *ON_GPU_ONLY},
    "mask_rcnn": {"nms", "roi_align_forward", "roi_align_backward"},
    "pointpillars": {"hard_voxelize_forward", "nms_rotated", *ON_GPU_ONLY},
    "oriented_rcnn": {"nms", *ROTATED},
}


@cache
def outcome(device):
    return python(HERE, *RUN, "--drop-in", "shipped_configs.py", device)


def reports(device):
    lines = outcome(device).succeeded().out.splitlines()
    return {key: value for line in lines if line.startswith("{") for key, value in json.loads(line).items()}


@pytest.mark.parametrize("model", OPERATORS)
def test_a_shipped_config_takes_a_step_and_predicts(model, device):
    report = reports(device)[model]
    assert 0 < report["loss"] < math.inf and 0 < report["moved"] < 1
    assert min(report["predicted"].values()) > 0
    assert set(report["operators"]) == OPERATORS[model] - (ON_GPU_ONLY if device.type == "cpu" else set())


def test_mmengine_loads_its_own_checkpoints_and_mmcv_keeps_its_version(device):
    assert (reports(device)["logs"], reports(device)["mmcv"]) == ({"mean": 2}, "2.2.0")


@pytest.fixture
def ade(device, sample_data, tmp_path):
    """The real sample on a GPU, with label 150 written in."""
    root = tmp_path / "ADEChallengeData2016"
    if device.type == "cuda":
        shutil.copytree(sample_data("ade20k") / root.name, root, copy_function=shutil.copyfile)
    else:
        ade20k(root, mask=range(8))
    for path in root.glob("annotations/*/*.png"):
        mask = np.array(Image.open(path))
        mask[:, ::2] = 150
        Image.fromarray(mask).save(path)
    return root


def test_icnet_on_ade20k_names_label_150_and_the_option(ade, device, tmp_path):
    config = f"""
        _base_ = "mmseg::icnet/icnet_r18-d8_4xb2-80k_cityscapes-832x832.py"
        model = dict(
            data_preprocessor=dict(size=(96, 96)),
            decode_head=dict(num_classes=150),
            auxiliary_head=[dict(head, num_classes=150) for head in _base_.model.auxiliary_head],
        )
        train_dataloader = dict(num_workers=0, persistent_workers=False, dataset=dict(
            type="ADE20KDataset", data_root={str(ade)!r}, reduce_zero_label=False,
            data_prefix=dict(img_path="images/training", seg_map_path="annotations/training"),
            pipeline=[
                dict(type="LoadImageFromFile"), dict(type="LoadAnnotations"),
                dict(type="Resize", scale=(96, 96)), dict(type="PackSegInputs"),
            ],
        ))
        train_cfg = dict(max_iters=2)
        val_cfg = val_dataloader = val_evaluator = None
    """
    write(tmp_path / "icnet.py", config)
    script = Path(find_spec("mmseg").origin).parent / ".mim" / "tools" / "train.py"
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {}
    result = python(tmp_path, *RUN, "--drop-in", script, "icnet.py", **hidden)
    assert result.code != 0 and "device-side assert" not in result.err
    assert "is 150, but 150 classes allow 0..149" in result.err, result.err
    assert "reduce_zero_label=True" in result.err
