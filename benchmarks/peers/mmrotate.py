"""mmrotate's and mmdetection's own detectors, built from the configs in their wheels, over mmcv-lite.

Needs the packages in ``requirements.txt`` beside this file, and `use_kernels` before it runs.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from benchmarks.peers.mmcv import Mmcv
from benchmarks.peers.mmcv_ext import extension
from surefoot.compat._openmmlab.versions import as_mmrotate_expects, with_old_sequence
from surefoot.ops import polygons_to_boxes

_CONFIG = "oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota.py"
_NAMES = {
    r"backbone\.body": "backbone",
    r"pyramid\.lateral\.(\d)": r"neck.lateral_convs.\1.conv",
    r"pyramid\.output\.(\d)": r"neck.fpn_convs.\1.conv",
    r"proposer\.conv": "rpn_head.rpn_conv",
    r"head\.first": "roi_head.bbox_head.shared_fcs.0",
    r"head\.second": "roi_head.bbox_head.shared_fcs.1",
    r"head\.classify": "roi_head.bbox_head.fc_cls",
    r"head\.regress": "roi_head.bbox_head.fc_reg",
}


def load() -> Any:
    """The package, with its models registered."""
    extension()
    with as_mmrotate_expects():
        import mmrotate
    with with_old_sequence():
        import_module("mmrotate.utils").register_all_modules()
    return mmrotate


def build(weights: Mapping[str, Tensor], changes: Mapping[str, Any] | None = None) -> nn.Module:
    """The detector, holding the `weights` of Surefoot's. `changes` go by their dotted names in its config."""
    root = Path(load().__file__).parent
    from mmengine import Config
    from mmrotate.registry import MODELS

    config = Config.fromfile(root / ".mim" / "configs" / _CONFIG)
    config.merge_from_dict({f"model.{key}": value for key, value in (changes or {}).items()})
    model = MODELS.build(config.model)
    model.load_state_dict(_translated(weights))
    return model


def shipped(name: str, changes: Mapping[str, Any]) -> tuple[nn.Module, Any]:
    """A model and its config, such as "mmdet::rtmdet/rtmdet_s_8xb32-300e_coco.py", with random weights."""
    load()
    from mmengine import Config, DefaultScope
    from mmengine.model import revert_sync_batchnorm
    from mmengine.registry import MODELS

    package, path = name.split("::")
    config = Config.fromfile(Path(import_module(package).__path__[0], ".mim", "configs", path))
    config.merge_from_dict({f"model.{key}": value for key, value in changes.items()})
    import_module(f"{package}.models")
    with DefaultScope.overwrite_default_scope(package):
        return revert_sync_batchnorm(MODELS.build(config.model)), config


def batch(images: Tensor, boxes: Tensor, labels: Tensor) -> list[Any]:
    """The samples for ``model.loss(images, samples)`` and ``model.predict``, from padded boxes."""
    load()
    from mmdet.structures import DetDataSample
    from mmengine.structures import InstanceData
    from mmrotate.structures import RotatedBoxes

    kind = RotatedBoxes if boxes.shape[-1] == 5 else Tensor.clone
    sizes = dict.fromkeys(("ori_shape", "img_shape", "pad_shape"), tuple(images.shape[2:]))
    return [
        DetDataSample(
            gt_instances=InstanceData(bboxes=kind(own[classes >= 0]), labels=classes[classes >= 0]),
            metainfo=sizes | {"scale_factor": (1.0, 1.0)},
        )
        for own, classes in zip(boxes, labels, strict=True)
    ]


def use_kernels(mmcv: Mmcv) -> None:
    """Put the CUDA kernels behind mmcv's own Python functions."""
    native = mmcv._native

    def settings(maps: Tensor, rois: Tensor, given: dict[str, Any]) -> tuple[Any, ...]:
        sampling = (given[name] for name in ("spatial_scale", "sampling_ratio", "aligned", "clockwise"))
        return *sampling, *maps.shape[1:], len(rois), given["pooled_height"], given["pooled_width"]

    def pool(maps: Tensor, rois: Tensor, pooled: Tensor, **given: Any) -> None:
        native.pool(maps, rois, *settings(maps, rois, given), pooled)

    def pool_backward(incoming: Tensor, rois: Tensor, gradient: Tensor, **given: Any) -> None:
        native.pool_backward(incoming, rois, *settings(gradient, rois, given), gradient)

    def iou(a: Tensor, b: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
        native.iou_cuda(a, b, ious, mode_flag, aligned)

    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        return native.nms_upright(boxes, scores, iou_threshold, offset)

    def nms_rotated(
        boxes: Tensor, scores: Tensor, order: Tensor, ordered: Tensor, _: Tensor, threshold: float, many: bool
    ) -> Tensor:
        return native.nms(boxes, scores, order, ordered.contiguous(), threshold, int(many))

    vars(extension()).update(
        roi_align_rotated_forward=pool,
        roi_align_rotated_backward=pool_backward,
        box_iou_rotated=iou,
        nms=nms,
        nms_rotated=nms_rotated,
    )


@contextmanager
def without_host_loop() -> Iterator[None]:
    """mmrotate hands each proposal to OpenCV in a Python loop. In this block that stays on the device."""
    load()
    coder = import_module("mmrotate.models.task_modules.coders.delta_midpointoffset_rbbox_coder")
    with patch.object(coder, "qbox2rbox", polygons_to_boxes):
        yield


def _translated(ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
    theirs = {
        re.sub(f"^{pattern}", name, key): tensor
        for key, tensor in ours.items()
        for pattern, name in _NAMES.items()
        if re.match(pattern, key)
    }
    # Its pooled features are flattened channels first, and its two RPN outputs are separate convolutions.
    first = ours["head.first.weight"]
    theirs["roi_head.bbox_head.shared_fcs.0.weight"] = first.unflatten(1, (49, -1)).mT.flatten(1)
    for kind, pixel in (("weight", (..., None, None)), ("bias", ...)):
        logits, deltas = ours[f"proposer.predict.{kind}"].unflatten(0, (3, 7)).split([1, 6], 1)
        theirs[f"rpn_head.rpn_cls.{kind}"] = logits.flatten(0, 1)[pixel]
        theirs[f"rpn_head.rpn_reg.{kind}"] = deltas.flatten(0, 1)[pixel]
    return theirs
