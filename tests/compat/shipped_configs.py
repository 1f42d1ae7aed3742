"""A script: each toolbox's own model, from the config in its wheel, takes a training step and predicts.

It prints a line of JSON for each. Like a user's script, it knows nothing of Surefoot.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import mmcv
import mmcv._ext
import torch
from mmengine import Config, MessageHub, init_default_scope
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS
from mmengine.runner.checkpoint import CheckpointLoader, save_checkpoint
from mmengine.structures import InstanceData, PixelData

SIDE = 96
SIZES = dict.fromkeys(("ori_shape", "img_shape", "pad_shape"), (SIDE, SIDE)) | {"scale_factor": (1.0, 1.0)}
CALLS = Counter()


def count_calls(name, function):
    def counted(*arguments, **keywords):
        CALLS[name] += 1
        return function(*arguments, **keywords)

    setattr(mmcv._ext, name, counted)


def pictures(sample, count=1):
    images = torch.randint(256, (count, 3, SIDE, SIDE), dtype=torch.uint8)
    return {"inputs": list(images), "data_samples": [sample.clone() for _ in images]}


def streets():
    from mmseg.structures import SegDataSample

    mask = PixelData(data=torch.randint(19, (1, SIDE, SIDE)))
    return pictures(SegDataSample(gt_sem_seg=mask, metainfo=SIZES), 2)


def objects(**fields):
    from mmdet.structures import DetDataSample

    truth = InstanceData(labels=torch.tensor([1, 3]), **fields)
    return pictures(DetDataSample(gt_instances=truth, metainfo=SIZES))


def upright_objects():
    from mmdet.structures.mask import BitmapMasks

    masks = BitmapMasks((torch.rand(2, SIDE, SIDE) > 0.5).numpy(), SIDE, SIDE)
    return objects(bboxes=torch.tensor([[8.0, 8, 44, 40], [30, 26, 90, 92]]), masks=masks)


def rotated_objects():
    from mmrotate.structures import RotatedBoxes

    return objects(bboxes=RotatedBoxes(torch.tensor([[30, 30, 40, 24, 0.3], [60, 56, 50, 36, -0.8]])))


def scan():
    from mmdet3d.structures import Det3DDataSample, LiDARInstance3DBoxes

    truth = InstanceData(
        bboxes_3d=LiDARInstance3DBoxes([[12.0, 2, -1.7, 3.9, 1.6, 1.5, 0.1]]), labels_3d=torch.tensor([2])
    )
    sample = Det3DDataSample(gt_instances_3d=truth, metainfo={"box_type_3d": LiDARInstance3DBoxes})
    points = torch.rand(3000, 4) * torch.tensor([30, 20, 3, 1]) - torch.tensor([0, 10, 2.5, 0])
    return {"inputs": {"points": [points]}, "data_samples": [sample]}


# An untrained model is sure of nothing, so scores are not limited. Fewer proposals and pillars save time.
TWO_STAGES = {
    "backbone.init_cfg": None,
    "test_cfg.rcnn.score_thr": 0,
    "test_cfg.rcnn.max_per_img": 5,
    "test_cfg.rpn.max_per_img": 20,
    "train_cfg.rcnn.sampler.num": 16,
}
RANGE = [0, -10.24, -3, 20.48, 10.24, 1]
NEAR_THE_SENSOR = {
    "test_cfg.score_thr": 0,
    "data_preprocessor.voxel_layer.point_cloud_range": RANGE,
    "voxel_encoder.point_cloud_range": RANGE,
    "middle_encoder.output_shape": [128, 128],
    "bbox_head.anchor_generator.ranges": [[0, -10.24, z, 20.48, 10.24, z] for z in (-0.6, -0.6, -1.78)],
}
CASES = {
    "icnet": (
        "mmseg::icnet/icnet_r18-d8_4xb2-80k_cityscapes-832x832.py",
        streets,
        {"data_preprocessor.size": (SIDE, SIDE)},
    ),
    "retinanet": (
        "mmdet::retinanet/retinanet_r18_fpn_1x_coco.py",
        upright_objects,
        {"backbone.init_cfg": None, "test_cfg.score_thr": 0},
    ),
    "mask_rcnn": ("mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py", upright_objects, TWO_STAGES),
    "pointpillars": (
        "mmdet3d::pointpillars/pointpillars_hv_secfpn_8xb6-160e_kitti-3d-3class.py",
        scan,
        NEAR_THE_SENSOR,
    ),
    "oriented_rcnn": (
        "mmrotate::oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota.py",
        rotated_objects,
        TWO_STAGES,
    ),
}


def step_and_predict(base, make_batch, changes, device):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config.py")
        file.write_text(f"_base_ = {base!r}")
        config = Config.fromfile(file)
    config.merge_from_dict({f"model.{key}": value for key, value in changes.items()})
    init_default_scope(base.partition("::")[0])
    torch.manual_seed(0)
    model = revert_sync_batchnorm(MODELS.build(config.model)).to(device)
    last = [weight for weight in model.parameters() if weight.requires_grad][-1]
    before = last.detach().clone()
    losses = model.train().train_step(make_batch(), build_optim_wrapper(model, config.optim_wrapper))
    with torch.no_grad():
        result = model.eval().test_step(make_batch())[0]
    kinds = ("pred_sem_seg", "pred_pts_seg", "pred_instances_3d", "pred_instances")
    found = next(result.get(kind) for kind in kinds if kind in result)
    return {
        "loss": losses["loss"].item(),
        "moved": (last - before).abs().max().item(),
        "predicted": {name: len(value) for name, value in found.items()},
        "operators": sorted(CALLS),
    }


def logs_after_saving():
    hub = MessageHub.get_current_instance()
    for loss in (1.0, 3.0):
        hub.update_scalar("loss", loss)
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint({"message_hub": hub.state_dict()}, f"{folder}/last.pth")
        loaded = CheckpointLoader.load_checkpoint(f"{folder}/last.pth")
    return {"mean": loaded["message_hub"]["log_scalars"]["loss"].statistics("mean")}


if __name__ == "__main__":
    mmcv.__version__ = "2.2.0"  # Which pip installs unless told otherwise, and every toolbox refuses.
    for name, function in list(vars(mmcv._ext).items()):
        if not name.startswith("_"):
            count_calls(name, function)
    for name, case in CASES.items():
        CALLS.clear()
        print(json.dumps({name: step_and_predict(*case, sys.argv[1])}), flush=True)
    print(json.dumps({"logs": logs_after_saving(), "mmcv": mmcv.__version__}))
