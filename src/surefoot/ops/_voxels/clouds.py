"""The forms that a batch of point clouds comes in."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from surefoot._runtime.arguments import FLOATS, bad_argument, check_devices, check_tensor

MOST_POINTS = 2**31 - 1


def checked_batch(op: str, points: Tensor | Sequence[Tensor], width: int | str = "C") -> Tensor:
    """`(B, P, width)` points with no gradient. A list of clouds is padded with NaN."""
    if isinstance(points, Sequence):
        points = _padded(op, points, width)
    check_tensor(op, "points", points, ("B", "P", width), FLOATS)
    check_devices(op, points=points)
    if points.shape[2] < 3:
        raise bad_argument(op, "points", f"{points.shape[2]} wide", "3 or more wide, starting with x, y, z")
    if points.shape[0] * points.shape[1] > MOST_POINTS:
        count = f"{points.shape[0] * points.shape[1]:,} long"
        raise bad_argument(op, "points", count, f"at most {MOST_POINTS:,} long, with any padding")
    return points.detach()


def _padded(op: str, clouds: Sequence[Tensor], width: int | str) -> Tensor:
    if not clouds:
        raise bad_argument(op, "points", "an empty list", "a tensor, or a list of one or more clouds")
    check_tensor(op, "points[0]", clouds[0], ("P", width), FLOATS)
    named = {f"points[{index}]": cloud for index, cloud in enumerate(clouds)}
    for name, cloud in named.items():
        check_tensor(op, name, cloud, ("P", clouds[0].shape[1]), (clouds[0].dtype,))
    check_devices(op, **named)
    if len(clouds) == 1:
        return clouds[0][None]
    return pad_sequence([cloud.detach() for cloud in clouds], batch_first=True, padding_value=math.nan)
