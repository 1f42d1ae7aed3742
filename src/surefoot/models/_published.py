"""What the segmenters' published recipes share. They are those of mmsegmentation 1.2.2."""

from typing import Any

_SHARED = {
    "optimizer": "sgd",
    "lr": 0.01,
    "momentum": 0.9,
    "weight_decay": 5e-4,
    "schedule": "poly",
    "min_lr": 1e-4,
    "warmup": 0,
    "clip_norm": None,
    "ema": None,
    "pretrained": None,
    "backbone_lr_scale": 1,
    "loss": "ce",
    "class_weights": None,
    "ohem_threshold": None,
    "scale": (0.5, 2),
    "flip": True,
    "max_class_fraction": 0.75,
}
CITYSCAPES: dict[str, Any] = {**_SHARED, "steps": 160_000, "batch_size": 16, "crop": (512, 1024)}
ADE20K: dict[str, Any] = {**CITYSCAPES, "crop": (512, 512), "short_side": 512}
RESNET50 = {"pretrained": "resnet50c.gluon_in1k"}
ON_RESNET50 = {
    "cityscapes": {**CITYSCAPES, **RESNET50, "steps": 80_000, "batch_size": 8},
    "ade20k": {**ADE20K, **RESNET50},
}
