"""Other packages' boxes in our conventions.

Their kernels take a box with a negative side to be empty, and half-trained networks do predict such boxes.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from surefoot._runtime.arguments import FLOATS, check_tensor
from surefoot._runtime.layout import arithmetic_dtype


@lru_cache(maxsize=256)
def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Made once, since each copy to a GPU would wait for it."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def rotated(op: str, name: str, boxes: Tensor, width: int = 5, radians_a_unit: float = 1.0) -> Tensor:
    """`(N, 5)` or `(N, 7)` boxes with no negative side, and their last column in our radians."""
    check_tensor(op, name, boxes, ("N", width), FLOATS)
    real, axes = arithmetic_dtype(boxes), width // 2
    least = (*[-math.inf] * axes, *[0.0] * axes, -math.inf)
    ours = boxes.detach().clamp(min=constant(least, real, boxes.device))
    if radians_a_unit != 1:
        ours[:, -1].mul_(radians_a_unit)
    return ours
