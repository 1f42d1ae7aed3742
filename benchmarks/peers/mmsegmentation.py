"""mmsegmentation's own models, built from the configs in its wheel.

Needs the packages in ``requirements.txt`` beside this file, and no compiled mmcv.
"""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from benchmarks.peers.mmcv_ext import extension

# The first backbone of each model is its default. Backbones go by Surefoot's names.
CONFIGS = {
    "fast_scnn": {None: "fastscnn/fast_scnn_8xb4-160k_cityscapes-512x1024.py"},
    "bisenetv2": {None: "bisenetv2/bisenetv2_fcn_4xb4-160k_cityscapes-1024x1024.py"},
    "icnet": {
        "resnet18c": "icnet/icnet_r18-d8_4xb2-80k_cityscapes-832x832.py",
        "resnet50c": "icnet/icnet_r50-d8_4xb2-80k_cityscapes-832x832.py",
        "resnet101c": "icnet/icnet_r101-d8_4xb2-80k_cityscapes-832x832.py",
    },
    "lraspp": {None: "mobilenet_v3/mobilenet-v3-d8-scratch_lraspp_4xb4-320k_cityscapes-512x1024.py"},
    "pspnet": {
        "resnet50c": "pspnet/pspnet_r50-d8_4xb2-80k_cityscapes-512x1024.py",
        "resnet18c": "pspnet/pspnet_r18-d8_4xb2-80k_cityscapes-512x1024.py",
        "resnet101c": "pspnet/pspnet_r101-d8_4xb2-80k_cityscapes-512x1024.py",
        "resnet18": "pspnet/pspnet_r18b-d8_4xb2-80k_cityscapes-512x1024.py",
        "resnet50": "pspnet/pspnet_r50b-d8_4xb2-80k_cityscapes-512x1024.py",
        "resnet101": "pspnet/pspnet_r101b-d8_4xb2-80k_cityscapes-512x1024.py",
        "mobilenetv2_100": "mobilenet_v2/mobilenet-v2-d8_pspnet_4xb2-80k_cityscapes-512x1024.py",
    },
    "upernet": {"resnet50c": "upernet/upernet_r50_4xb2-80k_cityscapes-512x1024.py"},
}


def build(name: str, num_classes: int, backbone: str | None = None) -> nn.Module:
    """An initialised ``EncoderDecoder`` with plain batch norm and a softmax loss on every head."""
    return from_config(config(name, num_classes, backbone))


def config(name: str, num_classes: int, backbone: str | None = None) -> Any:
    extension()
    import mmseg
    from mmengine import Config

    variants = CONFIGS[name]
    file = variants[backbone] if backbone else next(iter(variants.values()))
    model = Config.fromfile(Path(mmseg.__file__).parent / ".mim" / "configs" / file).model
    _override(model, num_classes)
    return model


def from_config(model_config: Any) -> nn.Module:
    from mmengine import MMLogger
    from mmseg.registry import MODELS
    from mmseg.utils import register_all_modules

    register_all_modules()
    model = MODELS.build(model_config)
    MMLogger.get_current_instance().setLevel("WARNING")  # or it logs a paragraph for every parameter
    model.init_weights()
    return model


def batch(images: Tensor, masks: Tensor) -> list[Any]:
    """The samples for ``model.loss(images, samples)``, from ``(N, H, W)`` masks."""
    extension()
    from mmengine.structures import PixelData
    from mmseg.structures import SegDataSample

    size = tuple(images.shape[2:])
    return [
        SegDataSample(
            gt_sem_seg=PixelData(data=mask[None]),
            metainfo={"ori_shape": size, "img_shape": size, "pad_shape": size},
        )
        for mask in masks.to(images.device).long()
    ]


def _override(node: Any, num_classes: int) -> None:
    if isinstance(node, dict):
        changes = {"num_classes": num_classes, "pretrained": None, "use_sigmoid": False}
        node.update({key: value for key, value in changes.items() if key in node})
        if node.get("type") == "SyncBN":
            node["type"] = "BN"
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            _override(child, num_classes)
