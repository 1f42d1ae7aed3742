"""`DATA [CONFIG ...]`, from OpenPCDet's `tools`: index KITTI, then train each model briefly and predict."""

import logging
import sys
from itertools import islice
from pathlib import Path

import torch
from easydict import EasyDict
from pcdet.config import cfg_from_yaml_file
from pcdet.datasets import build_dataloader
from pcdet.datasets.kitti import kitti_dataset
from pcdet.models import build_network, load_data_to_gpu, model_fn_decorator

STEPS = 3


def train_and_predict(config: EasyDict) -> str:
    train, val = (
        build_dataloader(
            config.DATA_CONFIG, config.CLASS_NAMES, 2, False, None, 0, 0, logging.root, training
        )[1]
        for training in (True, False)
    )
    for part in (config.MODEL, config.MODEL.get("DENSE_HEAD", {})):
        part.get("POST_PROCESSING", {})["SCORE_THRESH"] = 0.0  # Or nothing would reach NMS.
    model = build_network(config.MODEL, len(config.CLASS_NAMES), train.dataset).cuda()
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4), []
    for batch in islice(train, STEPS):
        optimizer.zero_grad()
        loss = model_fn_decorator()(model, batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10, error_if_nonfinite=True)
        optimizer.step()
        losses.append(round(loss.item(), 2))
    load_data_to_gpu(batch := next(iter(val)))
    with torch.no_grad():
        boxes = [frame["pred_boxes"] for frame in model.eval()(batch)[0]]
    if not all(len(each) and each.isfinite().all() for each in boxes):
        raise RuntimeError(f"{config.MODEL.NAME} predicted {boxes}")
    return f"losses {losses}, boxes {[len(each) for each in boxes]} on {boxes[0].device}"


if __name__ == "__main__":
    data, *paths = map(Path, sys.argv[1:])
    kitti = cfg_from_yaml_file("cfgs/dataset_configs/kitti_dataset.yaml", EasyDict())
    kitti_dataset.Path = Path  # It imports that only as a script, which would write into the clone.
    kitti_dataset.create_kitti_infos(kitti, ["Car", "Pedestrian", "Cyclist"], data, data)
    for path in paths:
        settings = cfg_from_yaml_file(path, EasyDict())
        settings.DATA_CONFIG.DATA_PATH = str(data)
        print(f"{path.stem}: {train_and_predict(settings)}", flush=True)
