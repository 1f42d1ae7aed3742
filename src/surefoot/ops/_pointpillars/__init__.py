"""Parts of PointPillars' prediction on a GPU, each as one kernel in place of many.

Their definitions are the layers' own torch code, which the CPU, training and exporters run.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot._runtime.declare import kernels
from surefoot._runtime.internals import count_modes, is_transforming, jit_trace


def serves(tensor: Tensor) -> bool:
    """Whether the kernels may take the layers' place. Whatever traces a model sees torch's operators."""
    if torch.compiler.is_compiling() or not tensor.is_cuda or torch.is_grad_enabled():
        return False
    return tensor.dtype != torch.float64 and not (count_modes() or is_transforming() or jit_trace())


def encode_pillars(
    pillars: Sequence[Tensor],
    layers: Sequence[Tensor],
    eps: float,
    geometry: Sequence[Tensor],
    canvas: Tensor,
    absolute: bool = False,
) -> None:
    """Write each pillar's features on a `(B, height, width, channels)` canvas.

    Args:
        pillars: The `voxels`, `cells` and `counts` of `voxelize_padded`, on a grid that the canvas covers.
        layers: The linear layer's weight, and its norm's weight, bias, mean and variance.
        geometry: A cell's size, and the first one's centre.
        absolute: The first three inputs are the point's place, and not its offset from the centre.
    """
    tensors = (one.detach().contiguous() for one in (*pillars, *layers, *geometry))
    kernels(__name__, canvas).encode(canvas, eps, absolute, *tensors)


def enlarge_into(target: Tensor, maps: Tensor, weight: Tensor, norm: Sequence[Tensor], eps: float) -> None:
    """A transposed convolution whose stride is its size, then a norm and ReLU. Channels come in eights.

    Args:
        target: `(B, H * size, W * size, out)`: some of the channels of a contiguous tensor.
        maps: `(B, H, W, in)`, in half precision, as is the `(in, size, size, out)` weight.
        norm: Its weight, bias, mean and variance.
    """
    tensors = (one.detach().contiguous() for one in (maps, weight, *norm))
    kernels(__name__, target).enlarge(target, eps, *tensors)


def best_rows(logits: Tensor, count: int) -> Tensor:
    """The `(B, count)` rows of the greatest `(B, N)` logits, in rising order."""
    return kernels(__name__, logits).select_best(
        logits.contiguous()[..., None], (1, 1, logits.shape[1], 1), count, count
    )


def decode_anchors(
    predictions: Sequence[Tensor], best: Tensor, anchors: Sequence[Tensor], limits: Sequence[float]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What NMS takes: the boxes, scores, labels and validity of each of the `(B, K)` `best` for each class.

    Args:
        anchors: Their `xs`, `ys` and `kinds`.
        limits: The score threshold, the greatest log of a side's scale, and where the first bin starts.
    """
    shape = best.shape[0], best.shape[1] * predictions[0].shape[2]
    boxes, scores = (best.new_empty(each, dtype=torch.float32) for each in ((*shape, 7), shape))
    results = boxes, scores, best.new_empty(shape), best.new_empty(shape, dtype=torch.bool)
    kernels(__name__, best).decode(
        results, limits, *(one.contiguous() for one in (*predictions, best, *anchors))
    )
    return results
