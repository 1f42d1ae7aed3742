"""CARAFE's reassembly in plain torch: each enlarged pixel weighs a window of the small map in its own way.

Features are `(N, C, H, W)`, and weights `(N, groups * size * size, H * scale, W * scale)`. It goes tap by
tap, so that it needs no more memory than its result.
"""

from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad


def reassemble(features: Tensor, weights: Tensor, size: int) -> Tensor:
    (images, channels, height, width), scale = features.shape, weights.shape[2] // features.shape[2]
    padded, taps = _laid_out(features, weights, size)
    result = features.new_zeros(*padded.shape[:3], height, scale, width, scale)
    for y, x in product(range(size), repeat=2):
        result.addcmul_(padded[..., y : y + height, :, x : x + width, :], taps[:, :, :, y, x])
    return result.view(images, channels, *weights.shape[2:])


def reassemble_backward(
    incoming: Tensor, features: Tensor, weights: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    (height, width), reach = features.shape[2:], size // 2
    padded, taps = _laid_out(features, weights, size)
    incoming = incoming.reshape(*padded.shape[:3], *taps.shape[5:])
    of_padded, of_taps = torch.zeros_like(padded), taps.new_empty(taps.shape)
    for y, x in product(range(size), repeat=2):
        window = ..., slice(y, y + height), slice(None), slice(x, x + width), slice(None)
        of_padded[window].add_((incoming * taps[:, :, :, y, x]).sum((4, 6), keepdim=True))
        of_taps[:, :, 0, y, x] = (incoming * padded[window]).sum(2)
    of_features = of_padded[..., reach : reach + height, 0, reach : reach + width, 0]
    return of_features.flatten(1, 2), of_taps.view(weights.shape)


def _laid_out(features: Tensor, weights: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """So that a window and a tap both broadcast to `(N, groups, C / groups, H, scale, W, scale)`."""
    images, _, height, width = features.shape
    groups, scale = weights.shape[1] // size**2, weights.shape[2] // height
    padded = pad(features, [size // 2] * 4).unflatten(1, (groups, -1))[..., None, :, None]
    return padded, weights.reshape(images, groups, 1, size, size, height, scale, width, scale)
