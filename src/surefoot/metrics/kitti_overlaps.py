"""Which detections overlap which objects, over all the frames of a split at once."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot import ops

_PAIRS_AT_ONCE = 2**18
_FOOTPRINT = [0, 1, 3, 4, 6]


class Boxes(NamedTuple):
    """Upright boxes `(N, 4)`, rotated ones `(N, 5)` or cuboids `(N, 7)`, sorted by frame."""

    frames: np.ndarray
    boxes: np.ndarray


class Pairs(NamedTuple):
    """Rows of the objects and of the detections, sorted by both in that order, and their overlaps."""

    objects: np.ndarray
    detections: np.ndarray
    overlaps: np.ndarray

    def select(self, rows: np.ndarray) -> "Pairs":
        return Pairs(*(field[rows] for field in self))


def from_above(cuboids: np.ndarray) -> np.ndarray:
    return cuboids[:, _FOOTPRINT]


def overlapping(objects: Boxes, detections: Boxes, least: float, mode: str, device: torch.device) -> Pairs:
    """The pairs within a frame that overlap by more than `least`. "iof" is as a share of the detection."""
    true, found = (torch.from_numpy(each.boxes).to(device, torch.float64) for each in (objects, detections))
    parts = [Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
    for rows, columns in _same_frame(objects.frames, detections.frames):
        a, b = found[torch.from_numpy(columns).to(device)], true[torch.from_numpy(rows).to(device)]
        overlaps = (_upright_overlap if a.shape[1] == 4 else _turned_overlap)(a, b, mode).cpu().numpy()
        parts.append(Pairs(rows, columns, overlaps).select(overlaps > least))
    return Pairs(*map(np.concatenate, zip(*parts, strict=True)))


def _same_frame(objects: np.ndarray, detections: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    firsts = np.searchsorted(detections, objects)
    counts = np.searchsorted(detections, objects, side="right") - firsts
    cuts = np.flatnonzero(np.diff(counts.cumsum() // _PAIRS_AT_ONCE)) + 1
    for rows in np.split(np.arange(len(objects)), cuts):
        own = counts[rows]
        yield rows.repeat(own), np.arange(own.sum()) + (firsts[rows] - (own.cumsum() - own)).repeat(own)


def _upright_overlap(a: Tensor, b: Tensor, mode: str) -> Tensor:
    shared = (a[:, 2:].minimum(b[:, 2:]) - a[:, :2].maximum(b[:, :2])).clamp(min=0).prod(1)
    area_a, area_b = ((each[:, 2:] - each[:, :2]).prod(1) for each in (a, b))
    return (shared / (area_a if mode == "iof" else area_a + area_b - shared)).where(shared > 0, 0)


def _turned_overlap(a: Tensor, b: Tensor, mode: str) -> Tensor:
    overlap, sides = (ops.box_iou_rotated, 2) if a.shape[1] == 5 else (ops.box_iou_3d, 3)
    reach = (a[:, sides].hypot(a[:, sides + 1]) + b[:, sides].hypot(b[:, sides + 1])) / 2
    near = ((a[:, 0] - b[:, 0]).hypot(a[:, 1] - b[:, 1]) < reach).nonzero()[:, 0]
    return a.new_zeros(len(a)).index_copy_(0, near, overlap(a[near], b[near], aligned=True, mode=mode))
