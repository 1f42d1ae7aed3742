"""Warping, joining, blending and recolouring a batch of training crops, in one kernel."""

import torch
from torch import Tensor

from surefoot._runtime.declare import kernels


def mosaic(
    pixels: Tensor, parts: Tensor, colours: Tensor, size: tuple[int, int], padding: tuple[float, ...]
) -> Tensor:
    """`(N, H, W, 3)` bytes, on a GPU: the weighted sum of each crop's parts, through its colour map.

    Args:
        pixels: The bytes of RGB images, one after another.
        parts: `(N, P, 15)` float64. A row has its left, top, right and bottom in the crop; its weight; its
            image's first byte, height and width; how many samples a pixel averages along each axis; and the
            2 x 3 matrix from the part's pixels to the image's, in which pixels' corners are whole.
        colours: `(N, 3, 4)` float32 affine maps.
        size: The crops' (height, width).
        padding: The colour beyond an image's edges.
    """
    images = pixels.new_empty((len(parts), *size, 3), dtype=torch.uint8)
    kernels(__name__, pixels).compose(pixels, parts, colours, images, padding)
    return images
