"""Which side of a rotated box is the front. Overlap cannot tell, so this is a term of its own.

A point predicts four numbers, and a direction `a` scores their dot product with (cos a, sin a, cos 2a,
sin 2a). The last two find the axis even of objects whose two ends look alike.
"""

import math

import torch
from torch import Tensor

OUTPUTS = 4
_WEIGHT = 0.5


def heading_loss(raw: Tensor, angles: Tensor, weights: Tensor) -> Tensor:
    """The cross-entropy over the four sides of boxes that face `angles`, as a weighted sum."""
    entropy = -_side_logits(raw, angles).log_softmax(-1)[..., 0]
    return _WEIGHT * (entropy * weights).sum()


def facing(boxes: Tensor, raw: Tensor) -> Tensor:
    """The same `(..., 5)` rectangles, with `theta` in [-pi, pi) towards the front and `w` along it."""
    turns = _side_logits(raw, boxes[..., 4]).argmax(-1, keepdim=True)
    sides = torch.where(turns % 2 == 1, boxes[..., 2:4].flip(-1), boxes[..., 2:4])
    angles = boxes[..., 4:] + turns.to(boxes.dtype) * (math.pi / 2)
    angles = angles - math.tau * (angles / math.tau + 0.5).floor()
    return torch.cat([boxes[..., :2], sides, angles], -1)


def _side_logits(raw: Tensor, angles: Tensor) -> Tensor:
    """Of `angles`, and of one, two and three quarter turns more."""
    (x, y, x2, y2), cos, sin = raw.unbind(-1), angles.cos(), angles.sin()
    ahead, aside, axis = (
        x * cos + y * sin,
        y * cos - x * sin,
        x2 * (2 * angles).cos() + y2 * (2 * angles).sin(),
    )
    return torch.stack([axis + ahead, aside - axis, axis - ahead, -aside - axis], -1)
