"""From the names in an mmsegmentation state dict to Surefoot's.

Each rule is a regular expression and its replacement. All of a model's rules apply, in order.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

Value = TypeVar("Value")
_Replacement = str | Callable[[re.Match[str]], str]
_Rules = list[tuple[str, _Replacement]]


def _from_one(template: str) -> _Replacement:
    """A replacement that counts from 0 where the first group counts from 1."""
    return lambda match: template.format(int(match[1]) - 1)


def _mobilenet_v3_block(match: re.Match[str]) -> str:
    places = [(stage, block) for stage, depth in enumerate((1, 2, 3, 4, 2, 3, 1)) for block in range(depth)]
    number = int(match[1])
    return "backbone.blocks.{}.{}.".format(*places[number - 1]) if 0 < number <= len(places) else match[0]


def _mobile_block(prefix: str, parts: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Rules for blocks whose convolution and norm pairs timm keeps side by side."""
    for number, (theirs, ours) in enumerate(parts.items(), start=1):
        yield rf"^({prefix})\.{theirs}\.conv\.", rf"\1.{ours}."
        yield rf"^({prefix})\.{theirs}\.bn\.", rf"\1.bn{number}."


_FIRST_BLOCK, _ANY_BLOCK = r"backbone\.blocks\.0\.0", r"backbone\.blocks\.\d\.\d"

_COMMON: _Rules = [
    (r"^decode_head\.", "head."),
    (r"^auxiliary_head\.(\d)\.", r"auxiliary_heads.\1."),
    (r"^auxiliary_head\.", "auxiliary_heads.0."),
    (r"\.conv_seg\.", ".classifier."),
    (r"^(head|auxiliary_heads\.\d)\.convs\.(\d)\.", r"\1.body.\2."),
    (r"\.(depthwise|pointwise)_conv\.", r".\1."),
]

_RESNET: _Rules = [
    (r"^backbone\.stem\.7\.", "backbone.bn1."),
    (r"^backbone\.stem\.", "backbone.conv1."),
]

_MOBILENET_V2: _Rules = [
    (r"^backbone\.conv1\.conv\.", "backbone.conv_stem."),
    (r"^backbone\.conv1\.bn\.", "backbone.bn1."),
    (r"^backbone\.layer(\d)\.(?=\d\.conv\.)", _from_one("backbone.blocks.{}.")),
    *_mobile_block(_FIRST_BLOCK, {r"conv\.0": "conv_dw", r"conv\.1": "conv_pw"}),
    *_mobile_block(_ANY_BLOCK, {r"conv\.0": "conv_pw", r"conv\.1": "conv_dw", r"conv\.2": "conv_pwl"}),
]

_MOBILENET_V3: _Rules = [
    (r"^backbone\.layer0\.conv\.", "backbone.conv_stem."),
    (r"^backbone\.layer0\.bn\.", "backbone.bn1."),
    (r"^backbone\.layer16\.bn\.", "backbone.layer16.bn1."),
    (r"^backbone\.layer(\d+)\.", _mobilenet_v3_block),
    *_mobile_block(_FIRST_BLOCK, {"depthwise": "conv_dw", "linear_conv": "conv_pw"}),
    *_mobile_block(_ANY_BLOCK, {"expand_conv": "conv_pw", "depthwise": "conv_dw", "linear_conv": "conv_pwl"}),
    (r"\.se\.conv1\.conv\.", ".se.conv_reduce."),
    (r"\.se\.conv2\.conv\.", ".se.conv_expand."),
]

_RULES: dict[str, _Rules] = {
    "fast_scnn": [
        (r"^backbone\.learning_to_downsample\.conv\.", "downsample.0."),
        (r"^backbone\.learning_to_downsample\.dsconv", "downsample."),
        (r"^backbone\.global_feature_extractor\.bottleneck(\d)", _from_one("stages.{}")),
        (r"^(stages\.\d\.\d)\.conv\.", r"\1.convs."),
        (r"^backbone\.global_feature_extractor\.ppm\.(\d)\.1", r"pyramid.branches.\1"),
        (r"^backbone\.global_feature_extractor\.out", "pyramid.merge"),
        (r"^backbone\.feature_fusion\.dwconv", "smooth_context"),
        (r"^backbone\.feature_fusion\.conv_lower_res", "project_context"),
        (r"^backbone\.feature_fusion\.conv_higher_res", "project_detail"),
    ],
    "bisenetv2": [
        (r"^backbone\.detail\.detail_branch", "detail"),
        (r"^backbone\.semantic\.stage1\.", "stem."),
        (r"^stem\.conv_first", "stem.first"),
        (r"^stem\.fuse_last", "stem.merge"),
        (r"^backbone\.semantic\.stage4_CEBlock", "context"),
        (r"^context\.gap\.1", "context.bn"),
        (r"^context\.conv_gap", "context.project"),
        (r"^context\.conv_last", "context.merge"),
        (r"^backbone\.semantic\.stage(\d)", lambda match: f"stages.{int(match[1]) - 2}"),
        (r"\.conv1\.", ".gather."),
        (r"\.dwconv\.", ".expand."),
        (r"\.conv2\.0\.", ".project."),
        (r"\.shortcut\.0\.", ".shortcut."),
        (r"^backbone\.bga\.detail_dwconv\.0", "aggregation.fine_detail"),
        (r"^backbone\.bga\.semantic_conv\.0", "aggregation.fine_gate"),
        (r"^backbone\.bga\.detail_down\.0", "aggregation.coarse_detail"),
        (r"^backbone\.bga\.semantic_dwconv\.0", "aggregation.coarse_gate"),
        (r"^backbone\.bga\.conv", "aggregation.merge"),
        (r"^(aggregation\.\w+)\.depthwise", r"\1.0"),
        (r"^(aggregation\.\w+)\.pointwise\.conv", r"\1.1"),
    ],
    "icnet": [
        (r"^backbone\.psp_modules\.(\d)\.1", r"pyramid.branches.\1"),
        (r"^backbone\.psp_bottleneck", "pyramid.merge"),
        (r"^backbone\.conv_sub1", "fine"),
        (r"^backbone\.conv_sub2", "project_medium"),
        (r"^backbone\.conv_sub4", "project_coarse"),
        (r"^neck\.cff_24\.conv_", "medium_fusion."),
        (r"^neck\.cff_12\.conv_", "fine_fusion."),
        (r"^backbone\.backbone", "backbone"),
        *_RESNET,
    ],
    "lraspp": [
        (r"^head\.aspp_conv", "head.body.project"),
        (r"^head\.image_pool\.1\.conv", "head.body.gate"),
        (r"^head\.conv_up_input", "head.body.mix"),
        (r"^head\.convs\.conv0", "head.body.fine_fusion.project"),
        (r"^head\.convs\.conv1", "head.body.medium_fusion.project"),
        (r"^head\.conv_ups\.conv_up0", "head.body.fine_fusion.merge"),
        (r"^head\.conv_ups\.conv_up1", "head.body.medium_fusion.merge"),
        *_MOBILENET_V3,
    ],
    "pspnet": [
        (r"^head\.psp_modules\.(\d)\.1", r"head.body.branches.\1"),
        (r"^head\.bottleneck", "head.body.merge"),
        *_RESNET,
        *_MOBILENET_V2,
    ],
    "upernet": [
        (r"^head\.psp_modules\.(\d)\.1", r"head.body.pyramid.branches.\1"),
        (r"^head\.bottleneck", "head.body.pyramid.merge"),
        (r"^head\.lateral_convs", "head.body.lateral"),
        (r"^head\.fpn_convs", "head.body.output"),
        (r"^head\.fpn_bottleneck", "head.body.merge"),
        *_RESNET,
        (r"^backbone\.", "backbone.body."),
    ],
}


def rename(model: str, tensors: Mapping[str, Value]) -> dict[str, Value]:
    """The same tensors under the names that the Surefoot model of this name uses."""
    renamed = {}
    for key, tensor in tensors.items():
        for pattern, replacement in _COMMON + _RULES[model]:
            key = re.sub(pattern, replacement, key)
        renamed[key] = tensor
    return renamed
