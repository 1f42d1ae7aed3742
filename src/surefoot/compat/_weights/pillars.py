"""An mmdetection3d checkpoint as our PointPillars."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import nn

from surefoot._engine.setup import recipe_of
from surefoot._tasks.lidar import LidarDetection
from surefoot.compat._weights.checkpoint import Checkpoint
from surefoot.compat._weights.config_text import look_up, require
from surefoot.compat._weights.fitting import class_names, fill, tensor_named
from surefoot.errors import InputError
from surefoot.models import create_model
from surefoot.models._spec import model_spec
from surefoot.models.layers._anchors import KITTI_ANCHORS, YAWS

Value = TypeVar("Value")

# How its tensors' names start, and how ours do.
PREFIXES = {
    "voxel_encoder.pfn_layers.0.": "encoder.",
    "backbone.blocks.": "backbone.stages.",
    "neck.deblocks.": "backbone.enlargers.",
    "bbox_head.conv_cls.": "head.classify.",
    "bbox_head.conv_reg.": "head.regress.",
    "bbox_head.conv_dir_cls.": "head.orient.",
}
_FIXED = {
    "voxel_encoder.legacy": True,
    "voxel_encoder.mode": "max",
    "backbone.layer_strides": [2, 2, 2],
    "bbox_head.dir_offset": -math.pi / 2,
    "bbox_head.dir_limit_offset": 0,
    "bbox_head.anchor_generator.type": "AlignedAnchor3DRangeGenerator",
    "bbox_head.anchor_generator.rotations": list(YAWS),
}
_KITTI_CLASSES = {1: ["Car"], 3: list(KITTI_ANCHORS)}
# Our settings, with their names in its test_cfg and its usual values.
_INFERENCE = {
    "score_threshold": ("score_thr", 0.1),
    "nms_threshold": ("nms_thr", 0.01),
    "candidates": ("nms_pre", 100),
    "max_detections": ("max_num", 50),
}


def convert(
    model: str, checkpoint: Checkpoint, names: Sequence[str] | None, warn: Callable[[str], None]
) -> tuple[dict[str, Any], nn.Module]:
    """A model file's header, and the network."""
    if str(look_up(checkpoint.meta, "mmdet3d_version")).startswith("0."):
        problem = "is from before mmdetection3d 1.0, whose boxes had other axes and another sense of turn"
        raise InputError(problem, source=checkpoint.path, hint="Take the model's 1.0 or later checkpoint.")
    config = checkpoint.config
    outputs = len(tensor_named(checkpoint, "bbox_head.conv_cls.weight", 4, model))
    count = max(math.isqrt(outputs // len(YAWS)), 1)  # Each class's anchors score every class.
    options = {
        "width": len(tensor_named(checkpoint, "voxel_encoder.pfn_layers.0.linear.weight", 2, model)),
        "depths": [_depth(checkpoint, stage) for stage in range(3)],
    }
    require(checkpoint.path, model, config, _FIXED)
    try:
        network = create_model(model, count, **options, **_geometry(checkpoint))
    except InputError as error:
        raise InputError(f"does not fit {model}: {error.problem}", source=checkpoint.path) from None
    except (TypeError, ValueError, LookupError):
        problem = "the voxel_layer or anchor_generator of its config is not one of PointPillars"
        raise InputError(problem, source=checkpoint.path) from None
    weights = _rename(checkpoint.tensors)
    # Its head's layers are 1 x 1 convolutions.
    weights |= {
        key: each.flatten(1) for key, each in weights.items() if key.startswith("head.") and each.ndim == 4
    }
    fill(network, model, checkpoint, weights, _rename)

    classes = class_names(checkpoint, count, names)
    if not classes:
        listed = look_up(config, "class_names")
        fits = isinstance(listed, list) and len(listed) == count
        classes = list(map(str, listed if fits else _KITTI_CLASSES.get(count, range(count))))
        warn(f"the checkpoint names no classes: taking {', '.join(classes)}. Change that with --classes.")
    chosen = {
        ours: look_up(config, f"model.test_cfg.{name}", usual) for ours, (name, usual) in _INFERENCE.items()
    }
    shared = ("point_range", "pillar_size", "max_points", "max_pillars", "width", "depths")
    chosen |= {name: network.options[name] for name in shared} | {"classes": classes}
    return {
        "task": LidarDetection.name,
        "model": model,
        "options": network.options,
        "classes": classes,
        "max_intensity": 1.0,  # As in KITTI. It only decides whether scans of another scale get a warning.
        "settings": recipe_of(LidarDetection, spec := model_spec(model))
        .changed(spec, chosen, checkpoint.path)
        .to_json(),
    }, network


def _rename(tensors: Mapping[str, Value]) -> dict[str, Value]:
    starts = re.compile("^(" + "|".join(map(re.escape, PREFIXES)) + ")")
    return {starts.sub(lambda match: PREFIXES[match[0]], key): value for key, value in tensors.items()}


def _depth(checkpoint: Checkpoint, stage: int) -> int:
    """A stage is triples of convolution, norm and ReLU, of which the first is the strided one."""
    layer = re.compile(rf"backbone\.blocks\.{stage}\.(\d\d?)\.")
    return max((int(found[1]) // 3 for key in checkpoint.tensors if (found := layer.match(key))), default=0)


def _geometry(checkpoint: Checkpoint) -> dict[str, Any]:
    """The grid and the anchors. Without a config they stay KITTI's."""
    model = look_up(checkpoint.config, "model")
    if model is None:
        return {}
    layer = look_up(model, "data_preprocessor.voxel_layer") or model["voxel_layer"]
    bounds, (side, other_side, _), most = layer["point_cloud_range"], layer["voxel_size"], layer["max_voxels"]
    training, scoring = most if isinstance(most, list) else (most, most)
    generator = model["bbox_head"]["anchor_generator"]
    sizes, ranges = generator["sizes"], generator["ranges"]
    if side != other_side:
        raise InputError(f"its pillars are {side} x {other_side}, and ours are square")
    for own in ranges:
        if not all(math.isclose(own[axis], bounds[axis], abs_tol=1e-4) for axis in (0, 1, 3, 4)):
            raise InputError(f"its anchors span {own}, and ours span the point range, {bounds}")
    ranges = ranges * len(sizes) if len(ranges) == 1 else ranges
    return {
        # Its anchors' heights are those of their bottoms.
        "anchors": [[*size, round(own[2] + size[2] / 2, 6)] for size, own in zip(sizes, ranges, strict=True)],
        "point_range": bounds,
        "pillar_size": side,
        "max_points": layer["max_num_points"],
        "max_pillars": training,
        "max_eval_pillars": scoring,
    }
