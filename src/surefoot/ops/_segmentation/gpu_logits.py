"""Reading low-resolution logits inside Triton kernels."""

import math

import triton
import triton.language as tl

from surefoot.ops._segmentation import labels

_LOWEST_LOGIT = tl.constexpr(labels.LOWEST_LOGIT)
_LOG2_E = tl.constexpr(1 / math.log(2))


@triton.jit
def strides(
    classes: tl.tensor, h: tl.tensor, w: tl.tensor, CHANNELS_LAST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The distances between classes and between pixels."""
    if CHANNELS_LAST:
        class_stride, pixel_stride = 1, classes
    else:
        class_stride, pixel_stride = h * w, 1
    return class_stride, pixel_stride


@triton.jit
def load_logits(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Logits in the arithmetic type. Masked ones are as low as any can be."""
    values = tl.load(pointers, mask, -float("inf"))
    if pointers.dtype.element_ty != tl.float64:
        values = values.to(tl.float32)
    return tl.maximum(values, tl.full([], _LOWEST_LOGIT, values.dtype), propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def load_classes(first: tl.tensor, step: tl.tensor, count: tl.tensor, CLASSES: tl.constexpr) -> tl.tensor:
    """Each thread's first `count` classes. Loaded as one block, Triton might spread them over threads."""
    values = tl.broadcast_to(load_logits(first, count > 0), [first.shape[0], CLASSES])
    for own in tl.static_range(1, CLASSES):
        column = load_logits(first + own * step, count > own)
        values = tl.where(tl.arange(0, CLASSES)[None, :] == own, column, values)
    return values


@triton.jit
def fast_exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` spends three more instructions on results below 1e-38."""
    return tl.exp2(x * _LOG2_E)
