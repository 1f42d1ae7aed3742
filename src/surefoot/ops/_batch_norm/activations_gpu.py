"""Activations and their gradients inside Triton kernels. NaN passes through, as in torch."""

import triton
import triton.language as tl


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif ACTIVATION == "relu6":
        x = tl.where(x < 0, 0.0, tl.where(x > 6, 6.0, x))
    elif ACTIVATION == "hardswish":
        x = x * tl.minimum(tl.maximum(x + 3, 0.0), 6.0) * tl.full([], 1 / 6, x.dtype)
    elif ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    return x


@triton.jit
def before_activation(gradient: tl.tensor, x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The gradient of `x`, given that of its activation."""
    if ACTIVATION == "relu":
        gradient = tl.where(x <= 0, 0.0, gradient)
    elif ACTIVATION == "relu6":
        gradient = tl.where((x <= 0) | (x >= 6), 0.0, gradient)
    elif ACTIVATION == "hardswish":
        slope = x * tl.full([], 1 / 3, x.dtype) + 0.5
        gradient = tl.where(x <= -3, 0.0, tl.where(x < 3, gradient * slope, gradient))
    elif ACTIVATION == "silu":
        sigmoid = 1 / (1 + tl.exp(-x))
        gradient = gradient * sigmoid * (1 + x * (1 - sigmoid))
    return gradient
