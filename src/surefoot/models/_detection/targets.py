"""The padded boxes and labels that a detector trains on."""

import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot._runtime.arguments import FLOATS, INTEGERS, check_devices, check_tensor
from surefoot.ops._boxes.labels import PADDING, checked_labels

_FAR_OUTSIDE = -1e5


def checked_targets(
    source: str, boxes: Tensor, labels: Tensor, batch: int, width: int, num_classes: int
) -> tuple[Tensor, Tensor]:
    """`(batch, G, width)` float32 boxes and `(batch, G)` int64 labels, with G at least 1.

    Whatever the rows of padding held, they are `put_aside`.
    """
    check_tensor(source, "boxes", boxes, (batch, "G", width), FLOATS)
    check_tensor(source, "labels", labels, boxes.shape[:2], INTEGERS)
    check_devices(source, boxes=boxes, labels=labels)
    boxes, labels = boxes.detach().float(), checked_labels(labels, num_classes, source)
    if boxes.shape[1] == 0:
        boxes, labels = boxes.new_zeros(batch, 1, width), labels.new_full((batch, 1), PADDING)
    return put_aside(boxes, labels != PADDING), labels


def put_aside(boxes: Tensor, real: Tensor) -> Tensor:
    """Turn the boxes that are not `real` into points far outside the scene, which every kernel skips."""
    point = F.pad(boxes.new_full((2,), _FAR_OUTSIDE), (0, boxes.shape[-1] - 2))
    return torch.where(real[..., None], boxes, point)
