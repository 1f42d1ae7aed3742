"""The pillar scatter in NumPy and torch. Clearing the canvas is most of its cost."""

import numpy as np
import torch
from torch import Tensor

from surefoot._runtime.faults import record_fault


def scatter(features: Tensor, cells: Tensor, canvas: Tensor, places: Tensor, record: Tensor) -> None:
    clouds, height, width, _ = canvas.shape
    given = cells.numpy()
    real = (given != -1).any(1)
    values = np.zeros((len(given), 4), np.int64)  # The cloud, x, y, and the first row in that place.
    values[:, 4 - given.shape[1] : 3] = given[:, :-1]
    bad = np.zeros(values.shape, bool)
    bad[:, :3] = real[:, None] & ((values[:, :3] < 0) | (values[:, :3] >= (clouds, width, height)))

    rows = np.flatnonzero(real & ~bad.any(1))
    cloud, x, y, _ = values[rows].T
    taken, firsts, shared = np.unique(
        (cloud * height + y) * width + x, return_index=True, return_inverse=True
    )
    owners = rows[firsts]
    values[rows, 3] = owners[shared]
    bad[rows, 3] = owners[shared] != rows
    record_fault(record, bad, values)

    places.fill_(-1).numpy()[owners] = taken
    kept = features.detach().index_select(0, torch.from_numpy(owners))
    canvas.flatten(0, 2).index_copy_(0, torch.from_numpy(taken), kept)
