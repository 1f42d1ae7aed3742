"""Ultralytics' YOLO26s-obb with random weights, run through its own calls. Needs `ultralytics`."""

import os
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

NAME = "yolo26s-obb.yaml"
os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false"}


def training_step(batch: Mapping[str, Tensor], classes: int) -> Callable[[], None]:
    """In mixed precision, with fused AdamW and an average of the weights, on one of our unpadded batches."""
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import OBBModel
    from ultralytics.utils.torch_utils import ModelEMA

    images, boxes, labels = batch["images"], batch["boxes"], batch["labels"]
    model = OBBModel(NAME, nc=classes, verbose=False).to(images.device, memory_format=torch.channels_last)
    model.args = get_cfg()
    optimizer, average = torch.optim.AdamW(model.parameters(), 0.0, fused=True), ModelEMA(model)
    truth = {
        "batch_idx": torch.arange(len(labels)).repeat_interleave(labels.shape[1]).to(boxes),
        "cls": labels.view(-1, 1).float(),
        "bboxes": boxes.flatten(0, 1) / boxes.new_tensor([images.shape[1]] * 4 + [1]),
    }

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(truth | {"img": images.permute(0, 3, 1, 2) / 255})[0].sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimizer.step()
        optimizer.zero_grad()
        average.update(model)

    model.train()
    return step


def prediction(image: np.ndarray, device: torch.device) -> Callable[[], object]:
    from ultralytics import YOLO

    model, half = YOLO(NAME), {"quantize": 16} if device.type == "cuda" else {}
    return lambda: model.predict(image, imgsz=len(image), device=device, verbose=False, **half)
