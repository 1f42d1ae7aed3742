"""Telling our `(x, y, z, batch)` from the other order, which would give wrong answers without a word."""

import os

import torch
from torch import Tensor

from surefoot.compat._torchsparse.release import VARIABLE
from surefoot.errors import InputError


def refuse_batch_first(op: str, coords: Tensor, stride: tuple[int, ...]) -> None:
    """Refuse 2.1's `(batch, x, y, z)`, where the first column is no likely x and the last no likely batch.

    Either sign alone is legal: a cloud may be thin, and a batch may be large and in any order.
    """
    if stride != (1, 1, 1) or coords.shape[1:] != (4,) or not len(coords) or os.environ.get(VARIABLE):
        return
    lows, highs = torch.stack(coords.aminmax(dim=0)).tolist()
    first, side = highs[0] + 1, min(highs[axis] - lows[axis] + 1 for axis in (1, 2))
    last = highs[3] - lows[3] + 1
    if lows[0] < 0 or 2 * first > side:
        return
    is_spatial = last > max(first, 3) and (last > 16 or 2 * last > side)
    if lows[3] < 0 or (is_spatial and bool((coords[1:, 3] < coords[:-1, 3]).any())):
        raise InputError(
            f"coords look like (batch, x, y, z), as in torchsparse 2.1: the first column spans only "
            f"{lows[0]}..{highs[0]}, and the last spans {lows[3]}..{highs[3]}",
            source=op,
            argument="coords",
            allowed="(x, y, z, batch)",
            hint=f"Surefoot stands in for 1.1 and 1.4. Pass coords[:, [1, 2, 3, 0]], or install torchsparse "
            f"2.1, which is left in place. If the batch is last already, set {VARIABLE} to 1.1 or 1.4.",
        )
