"""Visibility, neighbourhood features beside SciPy, and the segment operators beside torch's.

python -m benchmarks.views
"""

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from scipy.spatial import KDTree
from torch import Tensor

from benchmarks.measure import Table, measure
from surefoot import deferred_checks, ops
from surefoot.structures import Camera, map_views

DEVICE = torch.device("cuda", 0)
POINTS, IMAGES = 1_000_000, 50


def street(count: int) -> Tensor:
    """A road, two house fronts and clutter, 70 m long, with points about 5 cm apart and in no order."""
    points = torch.rand(count, 3, dtype=torch.float64) * torch.tensor([70, 16, 8]) - torch.tensor([0, 8, 0])
    points[0::10, 2] *= 0.3
    kind = torch.arange(count) % 10
    points[(kind >= 1) & (kind <= 4), 2] = 0
    points[(kind >= 5) & (kind <= 7), 1] = 8
    points[kind >= 8, 1] = -8
    return points + 0.01 * torch.randn_like(points)


def rigs() -> dict[str, list[Camera]]:
    """KITTI-360's two lenses and a panorama, a metre apart along the road."""
    ahead = [[[0, 0, 1, x], [-1, 0, 0, 0], [0, -1, 0, 1.6]] for x in range(IMAGES)]
    upright = [[[1, 0, 0, x], [0, 1, 0, 0], [0, 0, 1, 1.6]] for x in range(IMAGES)]
    fisheye = (1336, 1336, 717, 706, 2.21, 0.017, 1.65)
    return {
        "pinhole": [Camera.pinhole(553, 553, 682, 239, size=(376, 1408), to_world=pose) for pose in ahead],
        "fisheye": [Camera.fisheye(*fisheye, size=(1400, 1400), to_world=pose) for pose in ahead],
        "panorama": [Camera.equirectangular(size=(512, 1024), to_world=pose) for pose in upright],
    }


def milliseconds(work: Callable[[], object]) -> float:
    return measure(work, warm_up=1, seconds=0.1, least=3).milliseconds


def add_views(table: Table) -> None:
    cloud = street(POINTS)
    points = cloud.to(DEVICE)
    for name, cameras in rigs().items():
        to_world = torch.stack([camera.to_world for camera in cameras]).to(DEVICE)
        lenses = points.new_tensor([camera.intrinsics for camera in cameras]) if name != "panorama" else None
        work = partial(ops.visible_points, points, to_world, lenses, cameras[0].size)
        ours, views = milliseconds(work), int((work() >= 0).sum())
        work_name = f"Visibility, {IMAGES} {name} images, {views:,} views"
        table.add(work_name, "", "", f"{ours:.1f}", "", "under 1 s", met=ours < 1000)

    threads, started = torch.get_num_threads(), time.perf_counter()
    distances, _ = KDTree(cloud.numpy()).query(cloud.numpy(), 51, workers=threads)
    peer = 1000 * (time.perf_counter() - started)
    ours = milliseconds(partial(ops.neighbourhood_features, points))
    same = torch.allclose(ops.neighbourhood_features(points).radius.cpu(), torch.from_numpy(distances[:, -1]))
    cells = f"SciPy's search alone, {threads} threads", f"{peer:.0f}", f"{ours:.1f}", f"{peer / ours:.1f}"
    table.add("Neighbourhood features", *cells, "the same radii", met=same)
    ours = milliseconds(partial(map_views, points, rigs()["pinhole"]))
    table.add(f"All of map_views, {IMAGES} pinhole images", "", "", f"{ours:.1f}", "", "")


def scattered(values: Tensor, rows: Tensor, count: int, reduce: str) -> Tensor:
    name, empty = "amax" if reduce == "max" else reduce, values.new_zeros(count, values.shape[1])
    return empty.scatter_reduce(
        0, rows[:, None].expand_as(values), values, name, include_self=reduce == "sum"
    )


def by_torch_segments(values: Tensor, indptr: Tensor, reduce: str) -> Tensor:
    return torch.segment_reduce(values, reduce, offsets=indptr, unsafe=True)


def softmax_by(reduce: Callable[..., Tensor], values: Tensor, rows: Tensor) -> Tensor:
    powers = (values - reduce(values.detach(), reduce="max").index_select(0, rows)).exp()
    return powers / reduce(powers, reduce="sum").index_select(0, rows)


def both_ways(forward: Callable[[], Tensor], values: Tensor) -> float:
    gradient = torch.rand_like(forward())
    return milliseconds(lambda: torch.autograd.grad(forward(), values, gradient))


def add_segments(table: Table, name: str, lengths: Tensor) -> None:
    indptr, rows = F.pad(lengths.cumsum(0), (1, 0)).to(DEVICE), torch.repeat_interleave(lengths).to(DEVICE)
    values = torch.randn(len(rows), 64, device=DEVICE, requires_grad=True)
    peers = {
        "torch.segment_reduce": partial(by_torch_segments, indptr=indptr),
        "scatter_reduce": partial(scattered, rows=rows, count=len(lengths)),
    }
    for work in ("sum", "max", "softmax"):
        if work == "softmax":
            own = partial(ops.segment_softmax, values, indptr)
            others = {peer: partial(softmax_by, reduce, values, rows) for peer, reduce in peers.items()}
        else:
            own = partial(ops.segment_reduce, values, indptr, work)
            others = {peer: partial(reduce, values, reduce=work) for peer, reduce in peers.items()}
        with deferred_checks():
            ours = both_ways(own, values)
        for peer, other in others.items():
            theirs = both_ways(other, values)
            cells = peer, f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.1f}"
            table.add(f"Segment {work} and its gradient, {name}", *cells, "")


def main() -> None:
    torch.manual_seed(0)
    print(f"{POINTS:,} points. Segments hold about a million rows of 64 float32 channels in all.")
    table = Table("Work", "Peer", "Peer, ms", "Ours, ms", "Times faster", "Target")
    add_views(table)
    add_segments(table, "400,000 of 0 to 5 rows", torch.randint(6, (400_000,)))
    add_segments(table, "8 of 125,000 rows", torch.full((8,), 125_000))
    table.finish()


if __name__ == "__main__":
    main()
