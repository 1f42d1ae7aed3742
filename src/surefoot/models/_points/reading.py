"""Reading feature maps at the pixels of views."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from surefoot._runtime.layout import arithmetic_dtype


def read_views(levels: Sequence[Tensor], image: Tensor, pixel: Tensor, size: Sequence[int]) -> list[Tensor]:
    """`(V, C)` for each `(I, C, h, w)` level, as if it were resized bilinearly to the images' `size`.

    `grid_sample` would need as many views in every image, and adds up its gradient in no fixed order.
    """
    tables = [maps.permute(0, 2, 3, 1).flatten(0, 2) for maps in levels]
    if not len(image):
        return [table[:0] for table in tables]  # Still joined to the encoder, which so gets a gradient.
    real = arithmetic_dtype(levels[0])
    cells, weights = _corners(levels, image, pixel.detach().to(real), size)
    # Hundreds of views may share a coarse cell, so their gradients are summed in float32.
    return [
        F.embedding_bag(own_cells, table.to(real), mode="sum", per_sample_weights=own_weights).to(table.dtype)
        for table, own_cells, own_weights in zip(tables, cells, weights, strict=True)
    ]


def _corners(
    levels: Sequence[Tensor], image: Tensor, pixel: Tensor, size: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The four cells around each view and their weights, as `(levels, V, 4)`."""
    sides = _on_device([[[maps.shape[3], maps.shape[2]]] for maps in levels], pixel.device)
    places = (pixel + 0.5) * sides / _on_device([size[1], size[0]], pixel.device) - 0.5
    places = places.nan_to_num_(0).clamp_(min=0).minimum(sides - 1)
    low = places.long()
    beyond = places - low
    x, y = torch.stack([low, (low + 1).minimum(sides - 1)], dim=3).unbind(2)
    along_x, along_y = torch.stack([1 - beyond, beyond], dim=3).unbind(2)
    rows = (image[:, None] * sides[..., 1:] + y) * sides[..., :1]
    return (rows[..., None] + x[:, :, None]).flatten(2), (along_y[..., None] * along_x[:, :, None]).flatten(2)


def _on_device(numbers: list, device: torch.device) -> Tensor:
    """From pinned memory, so that the copy does not wait for the GPU."""
    return torch.tensor(numbers, pin_memory=device.type == "cuda").to(device, non_blocking=True)
