"""Sparse convolution and lookup on one full KITTI scan at 5 cm, four times over, in float16.

    python -m benchmarks.sparse KITTI [--parts lookup 32 64 256 unet first_use]

The peers are spconv (such as `spconv-cu126`) and `spconv-triton`, whichever are installed. The faster counts.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.measure import Table, measure
from benchmarks.peers import spconv
from surefoot import create_model, ops
from surefoot.nn import SparseConv3d
from surefoot.structures import SparseTensor

DEVICE = torch.device("cuda", 0)
VOXEL, SAMPLES, CLASSES = 0.05, 4, 19
PARTS = ("lookup", "32", "64", "256", "unet", "first_use")
LEAST_SPEEDUP, LEAST_LOOKUP_SPEEDUP, MOST_FIRST_SECONDS = 1.3, 2, 10

Works = dict[str, Callable[[], Tensor]]
MakeVoxels = Callable[[Tensor, Tensor], Any]


def scan_coords(kitti: Path) -> Tensor:
    points = np.fromfile(kitti / "training/velodyne/000010.bin", np.float32).reshape(-1, 4)[:, :3]
    cells = torch.from_numpy(np.unique(np.floor(points / VOXEL).astype(np.int32), axis=0))
    cells = cells - cells.amin(0)
    return torch.cat([nn.functional.pad(cells, (1, 0), value=each) for each in range(SAMPLES)]).to(DEVICE)


def convolution_works(channels: int, coords: Tensor, layer: nn.Module, make: MakeVoxels) -> Works:
    torch.manual_seed(0)
    features, slopes = torch.randn(2, len(coords), channels, device=DEVICE).half()
    mapped, tracked = layer(make(features, coords)), features.clone().requires_grad_()

    def both_ways() -> Tensor:
        output = layer(mapped.with_features(tracked)).features
        return torch.autograd.grad(output, [tracked, *layer.parameters()], slopes)[0]

    forward = torch.no_grad()(lambda voxels: layer(voxels).features)
    return {
        f"{channels} channels: map and forward": lambda: forward(make(features, coords)),
        f"{channels} channels: forward": lambda: forward(mapped.with_features(features)),
        f"{channels} channels: forward and backward": both_ways,
    }


def unet_works(coords: Tensor, model: Any, make: MakeVoxels) -> Works:
    """A new batch at each step, so with all its maps. The rate is 0, which keeps the weights equal."""
    torch.manual_seed(0)
    heights, labels = coords[:, 3:] * VOXEL, torch.randint(CLASSES, (len(coords),), device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.0, momentum=0.9, fused=True)

    def step() -> Tensor:
        with torch.autocast("cuda", torch.float16):
            loss = nn.functional.cross_entropy(model._logits(make(heights, coords)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return {"`sparse_unet`'s training step": step}


def compare(
    table: Table, peers: dict[str, spconv.Spconv], ours: nn.Module, works: Callable[..., Works]
) -> None:
    theirs = [works(peer.like(ours), peer.voxels) for peer in peers.values()]
    for name, work in works(ours, SparseTensor).items():
        for peer in theirs:
            torch.testing.assert_close(peer[name](), work(), rtol=0.02, atol=0.02)
        *times, own = (measure(each).milliseconds for each in (*(peer[name] for peer in theirs), work))
        speedup, least = min(times) / own, 0 if name.endswith(": forward") else LEAST_SPEEDUP
        cells = " / ".join(f"{each:.3f}" for each in times), f"{own:.3f}", f"{speedup:.2f}", f"{least or ''}"
        table.add(name, *cells, met=speedup >= least)


def compare_lookup(table: Table, coords: Tensor) -> None:
    """The peer gets its keys ready packed into int64, which is exact only for small coordinates."""
    offsets = torch.cartesian_prod(*(torch.tensor(each) for each in ([0], *[[-1, 0, 1]] * 3))).to(coords)
    queries = (coords + offsets[:, None]).flatten(0, 1)
    places = torch.tensor([2**48, 2**32, 2**16, 1], device=DEVICE)
    keys, wanted = (coords * places).sum(1), (queries * places).sum(1)

    def by_sorting() -> Tensor:
        ordered, order = keys.sort()
        found = torch.searchsorted(ordered, wanted).clamp_(max=len(keys) - 1)
        return torch.where(ordered[found] == wanted, order[found], -1)

    ours = partial(ops.coord_lookup, queries, coords)
    assert torch.equal(ours(), by_sorting())
    peer, own = measure(by_sorting).milliseconds, measure(ours).milliseconds
    cells = f"{peer:.3f}", f"{own:.3f}", f"{peer / own:.2f}", f"{LEAST_LOOKUP_SPEEDUP}"
    name = f"{len(queries):,} lookups, beside sort and searchsorted"
    table.add(name, *cells, met=peer / own >= LEAST_LOOKUP_SPEEDUP)


def print_first_use(kitti: str) -> None:
    coords, layer = scan_coords(Path(kitti)), SparseConv3d(64, 64).to(DEVICE, torch.float16)
    features = torch.randn(len(coords), 64, device=DEVICE).half().requires_grad_()
    features.sum().backward()  # Starts torch's own autograd threads.
    torch.cuda.synchronize()
    started = time.perf_counter()
    layer(SparseTensor(features, coords)).features.sum().backward()
    torch.cuda.synchronize()
    print(time.perf_counter() - started)


def time_first_use(table: Table, kitti: Path) -> None:
    script = f"from benchmarks.sparse import print_first_use; print_first_use({str(kitti)!r})"
    with tempfile.TemporaryDirectory() as empty:
        output = subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"TRITON_CACHE_DIR": empty}
        )
    seconds, name = float(output), "First map, forward and backward, with empty caches"
    table.add(name, "", f"{seconds:.1f} s", "", f"{MOST_FIRST_SECONDS} s", met=seconds <= MOST_FIRST_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kitti", type=Path, help="the folder that holds training/")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peers", nargs="+", choices=spconv.PACKAGES, default=spconv.installed())
    arguments = parser.parse_args()
    if not arguments.peers:
        parser.error("install spconv or spconv-triton")
    coords = scan_coords(arguments.kitti)
    peers = {package: spconv.Spconv(package, coords) for package in arguments.peers}
    print(f"{len(coords):,} voxels")

    table = Table("Work", f"{' / '.join(peers)}, ms", "Ours, ms", "Times faster", "Target")
    for part in arguments.parts:
        if part == "lookup":
            compare_lookup(table, coords)
        elif part == "first_use":
            time_first_use(table, arguments.kitti)
        elif part == "unet":
            compare(
                table, peers, create_model("sparse_unet", CLASSES).to(DEVICE), partial(unet_works, coords)
            )
        else:
            layer = SparseConv3d(int(part), int(part)).to(DEVICE, torch.float16)
            compare(table, peers, layer, partial(convolution_works, int(part), coords))
    table.finish()


if __name__ == "__main__":
    main()
