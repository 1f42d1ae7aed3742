"""mmdetection3d's own LiDAR detectors, built from the configs in its wheel, over mmcv-lite.

Needs the packages in ``requirements.txt`` beside this file, and `use_kernels` before it runs on a GPU.
"""

import re
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.peers import mmrotate
from benchmarks.peers.mmcv import Mmcv
from benchmarks.peers.mmcv_ext import extension
from surefoot.compat._mmcv.nms import nms_rotated
from surefoot.compat._mmcv.voxels import hard_voxelize_forward
from surefoot.compat._weights.mmdet3d_names import PREFIXES, converted, rename

_CONFIGS = {1: "car", 3: "3class"}


def load() -> Any:
    """The package, with its models registered."""
    extension()
    import_module("mmdet3d.models")
    return import_module("mmdet3d")


def shipped(name: str) -> Any:
    """A whole config."""
    from mmengine import Config

    return Config.fromfile(Path(load().__file__).parent / ".mim" / "configs" / name)


def config(num_classes: int, bounds: Sequence[float] | None = None, side: float = 0.16) -> Any:
    """Its KITTI model for cars, or for three classes, on KITTI's range or within `bounds`."""
    model = shipped(
        f"pointpillars/pointpillars_hv_secfpn_8xb6-160e_kitti-3d-{_CONFIGS[num_classes]}.py"
    ).model
    if bounds:
        for part in (model.voxel_encoder, model.data_preprocessor.voxel_layer):
            part.update(point_cloud_range=bounds, voxel_size=(side, side, 4))
        model.middle_encoder.output_shape = [
            round((bounds[axis + 3] - bounds[axis]) / side) for axis in (1, 0)
        ]
        for limits in model.bbox_head.anchor_generator.ranges:
            limits[:2], limits[3:5] = bounds[:2], bounds[3:5]
    return model


def build(model_config: Any, weights: Mapping[str, Tensor] | None = None) -> nn.Module:
    """The detector, holding the `weights` of Surefoot's if they are given."""
    from mmdet3d.registry import MODELS
    from mmengine import DefaultScope

    with DefaultScope.overwrite_default_scope("mmdet3d"):
        model = MODELS.build(model_config)
    if weights is not None:
        model.load_state_dict(translated(weights))
    return model


def translated(ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Its names for the tensors of our PointPillars. Its head's layers are 1 x 1 convolutions."""
    return {
        key.replace(own, theirs, 1): tensor[..., None, None] if re.match(r"head.*weight", key) else tensor
        for key, tensor in ours.items()
        for theirs, own in PREFIXES.items()
        if key.startswith(own)
    }


def take_weights(peer: nn.Module, ours: nn.Module) -> None:
    """Undo the importer: it is run on the values' places, which tells where each of ours belongs."""
    theirs, own = peer.state_dict(), ours.state_dict()
    sizes = [tensor.numel() for tensor in theirs.values()]
    values = torch.zeros(sum(sizes))
    parts = zip(theirs.items(), torch.arange(len(values)).split(sizes), strict=True)
    places = {key: part.view(tensor.shape) for (key, tensor), part in parts}
    plain = [name for name, layer in peer.named_modules() if "deblocks" in name and type(layer) is nn.Conv2d]
    transposed = rename({f"{name}.weight": 0 for name in plain if peer.get_submodule(name).stride == (1, 1)})
    for key, place in converted(places, own, transposed).items():
        values[place] = own[key].float().cpu()
    for tensor, part in zip(theirs.values(), values.split(sizes), strict=True):
        tensor.copy_(part.view(tensor.shape))


def batch(clouds: Sequence[Tensor], boxes: Tensor, labels: Tensor) -> dict[str, Any]:
    """What ``model.train_step`` and ``model.test_step`` take, from padded boxes with `z` at the centre."""
    from mmdet3d.structures import Det3DDataSample, LiDARInstance3DBoxes
    from mmengine.structures import InstanceData

    samples = [
        Det3DDataSample(
            gt_instances_3d=InstanceData(
                bboxes_3d=LiDARInstance3DBoxes(own[classes >= 0], own.shape[1], origin=(0.5, 0.5, 0.5)),
                labels_3d=classes[classes >= 0],
            ),
            metainfo={"box_type_3d": LiDARInstance3DBoxes},
        )
        for own, classes in zip(boxes, labels, strict=True)
    ]
    return {"inputs": {"points": list(clouds)}, "data_samples": samples}


def use_our_operators() -> None:
    """For voxels and NMS, in place of mmcv's kernels."""
    vars(extension()).update(hard_voxelize_forward=hard_voxelize_forward, nms_rotated=nms_rotated)


def use_kernels(mmcv: Mmcv) -> None:
    """Put the CUDA kernels behind mmcv's own Python functions."""
    native = mmcv._native

    def voxelize(
        points: Tensor, size: Tensor, bounds: Tensor, voxels: Tensor, cells: Tensor, counts: Tensor,
        found: Tensor, *, max_points: int, max_voxels: int, NDim: int, deterministic: bool,
    ) -> None:  # fmt: skip
        kernel = native.voxelize if deterministic else native.voxelize_in_any_order
        grid = size.tolist(), bounds.tolist()
        found.fill_(kernel(points, voxels, cells, counts, *grid, max_points, max_voxels, NDim))

    mmrotate.use_kernels(mmcv)  # For rotated NMS.
    vars(extension()).update(
        hard_voxelize_forward=voxelize,
        sigmoid_focal_loss_forward=lambda *tensors, gamma, alpha: native.focal(*tensors, gamma, alpha),
        sigmoid_focal_loss_backward=lambda *tensors, gamma, alpha: native.focal_backward(
            *tensors, gamma, alpha
        ),
    )
