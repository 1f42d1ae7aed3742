"""`unet` on ResNet-18 beside segmentation_models_pytorch's U-Net, with cross-entropy and Dice.

Without a dataset it times a training step. With CamVid it trains both, on the same weights and recipe.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from torch import Tensor

import surefoot
from benchmarks.measure import Cost, Table, measure
from benchmarks.trainer import training
from surefoot._engine.stepper import training_stream
from surefoot._tasks.inputs import Normalizer
from surefoot.models._families.unet import UNet
from surefoot.models._spec import model_spec

BATCHES = [(16, 352, 480, 11), (16, 512, 512, 2)]  # Images, height, width and classes. The first is CamVid's.
LEAST_SPEEDUP, RATE = 2, 1e-3
AS_DEEP_AS_THE_PEER = (256, 128, 64, 32, 16)
DEVICE = torch.device("cuda", 0)


def our_step(images: Tensor, labels: Tensor, classes: int, **options: object) -> Cost:
    settings = {"loss": "ce+dice", "class_weights": None, "ohem_threshold": None}
    with training_stream(DEVICE):
        model = surefoot.create_model("unet", classes, backbone="resnet18", **options)
        model.to(DEVICE, memory_format=torch.channels_last)
        with training("segmentation", model, {"images": images, "labels": labels}, **settings) as step:
            cost = measure(lambda: step(RATE), warm_up=4, seconds=0.1)
            assert step(RATE).isfinite().all()
    return cost


def peer_step(images: Tensor, labels: Tensor, classes: int) -> Callable[[], None]:
    """bf16, channels-last and a fused optimizer. The losses get the layout in which they are fastest."""
    model = smp.Unet("resnet18", encoder_weights=None, classes=classes)
    model.to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    dice = smp.losses.DiceLoss("multiclass", ignore_index=255)
    inputs, target = Normalizer(DEVICE)(images).contiguous(memory_format=torch.channels_last), labels.long()

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(inputs).to(torch.float32, memory_format=torch.contiguous_format)
        (F.cross_entropy(logits, target, ignore_index=255) + dice(logits, target)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def random_batch(count: int, height: int, width: int, classes: int) -> tuple[Tensor, Tensor, int]:
    images = torch.randint(256, (count, height, width, 3), dtype=torch.uint8, device=DEVICE)
    labels = torch.randint(classes, (count, height, width), dtype=torch.uint8, device=DEVICE)
    return images, labels.masked_fill_(torch.rand(labels.shape, device=DEVICE) < 0.1, 255), classes


def time_steps() -> None:
    table = Table(
        "Batch", "Our logits at", "smp, ms", "Ours, ms", "Times faster", "GiB, in that order", "Target"
    )
    for shape in BATCHES:
        batch = random_batch(*shape)
        peer = measure(peer_step(*batch), seconds=0.1)
        for scale, options in (("1/2", {}), ("full size", {"decoder_channels": AS_DEEP_AS_THE_PEER})):
            ours = our_step(*batch, **options)
            speedup, least = peer.milliseconds / ours.milliseconds, 0 if options else LEAST_SPEEDUP
            table.add(
                "{} x {} x {}, {} classes".format(*shape),
                *(scale, f"{peer.milliseconds:.1f}", f"{ours.milliseconds:.1f}", f"{speedup:.2f}"),
                *(f"{peer.peak_bytes / 2**30:.1f} / {ours.peak_bytes / 2**30:.1f}", f"{least or ''}"),
                met=speedup >= least,
            )
    table.finish()


def train(is_peer: bool, data: Path, out: Path, seed: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The scores and settings. The peer's network goes through our trainer, with the recipe of `unet`."""
    model, settings = "unet", {}
    if is_peer:
        settings = {**model_spec("unet").recipe, "epochs": UNet.usual_length[0], "cuda_graph": True}
        torch.manual_seed(seed)
        classes = len(surefoot.data.open_dataset(data).classes)
        model = smp.Unet(f"tu-{settings.pop('pretrained')}", encoder_weights=True, classes=classes)
    surefoot.train(model, data, out, seed=seed, eval_every=0, **settings)
    recorded = json.loads((out / "run.json").read_text())["settings"]
    shared = {key: value for key, value in recorded.items() if key not in ("pretrained", "cuda_graph")}
    return json.loads((out / "scores.json").read_text()), shared


def compare_scores(data: Path, out: Path, seeds: list[int]) -> None:
    table = Table("Seed", "Steps", "smp, val mIoU", "Ours", "Target")
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        runs = [
            [pool.submit(train, is_peer, data, out / f"{is_peer}{seed}", seed) for is_peer in (True, False)]
            for seed in seeds
        ]
        for seed, pair in zip(seeds, runs, strict=True):
            (theirs, their_settings), (ours, our_settings) = (run.result() for run in pair)
            assert their_settings == our_settings
            peer, own = theirs["val"]["miou"], ours["val"]["miou"]
            table.add(
                f"{seed}", f"{ours['step']:,}", f"{peer:.1f}", f"{own:.1f}", "No lower", met=own >= peer
            )
    table.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--cudnn-benchmark", action="store_true", help="for both steps")
    arguments = parser.parse_args()
    if arguments.data is None:
        torch.backends.cudnn.benchmark = arguments.cudnn_benchmark
        time_steps()
    else:
        with tempfile.TemporaryDirectory() as out:
            compare_scores(arguments.data, Path(out), arguments.seeds)


if __name__ == "__main__":
    main()
