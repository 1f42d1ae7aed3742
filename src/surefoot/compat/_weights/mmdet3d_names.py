"""The tensors of mmdetection3d's LiDAR detectors, under our names and in our layouts."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")

# How its tensors' names start, after CenterPoint's "pts_", and how ours do.
PREFIXES = {
    "voxel_encoder.pfn_layers.0.": "encoder.",
    "middle_encoder.conv_input.0.": "encoder.stem.conv.",
    "middle_encoder.conv_input.1.": "encoder.stem.norm.",
    "backbone.blocks.": "backbone.stages.",
    "neck.deblocks.": "backbone.enlargers.",
    "bbox_head.conv_cls.": "head.classify.",
    "bbox_head.conv_reg.": "head.regress.",
    "bbox_head.conv_dir_cls.": "head.orient.",
    "bbox_head.shared_conv.": "head.shared.",
}
_STARTS = re.compile("^(?:pts_)?(" + "|".join(map(re.escape, PREFIXES)) + ")")
_SPARSE = re.compile(r"^(?:pts_)?middle_encoder\.(encoder_layers\.encoder_layer\d\.\d|conv_out)\.(\w+)\.")
_IN_A_BLOCK = {"0": "conv", "1": "norm", "conv1": "first.conv", "bn1": "first.norm"}
_IN_A_BLOCK |= {"conv2": "second.conv", "bn2": "second.norm"}
_BRANCH = re.compile(
    r"pts_bbox_head\.task_heads\.(\d+)\.(\w+)\.(0\.conv\.weight|0\.bn\.\w+|1\.weight|1\.bias)$"
)
_PARTS = ("heatmap", "reg", "height", "dim", "rot", "vel")


def rename(tensors: Mapping[str, Value]) -> dict[str, Value]:
    """All but CenterPoint's branches, which `converted` joins."""
    blocks = sorted(
        {found[1] for key in tensors if (found := _SPARSE.match(key))}, key=lambda one: ("out" in one, one)
    )

    def sparse(found: re.Match[str]) -> str:
        return f"encoder.blocks.{blocks.index(found[1])}.{_IN_A_BLOCK.get(found[2], found[2])}."

    return {
        _SPARSE.sub(sparse, _STARTS.sub(lambda found: PREFIXES[found[1]], key)): value
        for key, value in tensors.items()
    }


def converted(
    tensors: Mapping[str, Tensor], own: Mapping[str, Tensor], transposed: Iterable[str] = ()
) -> dict[str, Tensor]:
    """For the network with the state `own`. What cannot fit is left as it is, for the error to name.

    Args:
        transposed: Our names of the 1 x 1 layers that are plain convolutions there, and transposed ones here.
    """
    weights = rename(tensors)
    for key, tensor in weights.items():
        if tensor.ndim == 5:  # spconv 2 has the outputs first. mmcv's copy of spconv 1 has them last.
            is_old = tensor.shape[:3] in ((3, 3, 3), (3, 1, 1))
            weights[key] = tensor.flatten(0, 2) if is_old else tensor.flatten(1, 3).permute(1, 2, 0)
        elif tensor.ndim == 4 and key in own and own[key].ndim == 2:
            weights[key] = tensor.flatten(1)
        elif tensor.ndim == 4 and key in transposed:
            weights[key] = tensor.transpose(0, 1)
    branches = [found for key in weights if (found := _BRANCH.match(key)) and found[2] in _PARTS]
    pieces: dict[str, list[str]] = {}
    for found in sorted(branches, key=lambda one: (int(one[1]), _PARTS.index(one[2]))):
        layers = ("for_classes", "classify") if found[2] == "heatmap" else ("for_boxes", "regress")
        pieces.setdefault(f"head.{layers[int(found[3][0])]}{found[3][1:]}", []).append(found[0])
    for key, names in pieces.items():
        if len({weights[name].shape[1:] for name in names}) == 1:
            parts = [weights.pop(name) for name in names]
            weights[key] = torch.cat(parts) if all(part.ndim for part in parts) else parts[0]
    return weights
