"""Operators that only move values about: PSA masks, masked convolution's columns, and rotated filters."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot._runtime.arguments import INTEGERS, bad_argument, check_devices, check_tensor

_COLLECT = 0


def psamask_forward(
    input: Tensor, output: Tensor, psa_type: int, num_: int, h_feature: int, w_feature: int, h_mask: int,
    w_mask: int, half_h_mask: int, half_w_mask: int,
) -> None:  # fmt: skip
    """Each pixel's channels are a window centred on it, and become a whole map."""
    windows = input.detach().unflatten(1, (h_mask, w_mask))
    _shift(windows, _maps_of_pixels(output, psa_type), -1, half_h_mask, half_w_mask)


def psamask_backward(
    grad_output: Tensor, grad_input: Tensor, psa_type: int, num_: int, h_feature: int, w_feature: int,
    h_mask: int, w_mask: int, half_h_mask: int, half_w_mask: int,
) -> None:  # fmt: skip
    windows = grad_input.unflatten(1, (h_mask, w_mask))
    _shift(_maps_of_pixels(grad_output.detach(), psa_type), windows, 1, half_h_mask, half_w_mask)


def _maps_of_pixels(attention: Tensor, psa_type: int) -> Tensor:
    maps = attention.unflatten(1, attention.shape[2:])
    return maps if psa_type == _COLLECT else maps.permute(0, 3, 4, 1, 2)


def _shift(source: Tensor, target: Tensor, sign: int, top: int, left: int) -> None:
    """`target[n, i, j, y, x] = source[n, i + sign * (y - top), j + sign * (x - left), y, x]`, or else 0."""
    i, j, y, x = (
        torch.arange(size, device=source.device).view(-1, *[1] * (3 - axis))
        for axis, size in enumerate(target.shape[1:])
    )
    rows, columns = i + sign * (y - top), j + sign * (x - left)
    row, column = rows.clamp(0, source.shape[1] - 1), columns.clamp(0, source.shape[2] - 1)
    inside = (row == rows) & (column == columns)
    torch.where(inside, source[:, row, column, y, x], source.new_zeros(()), out=target)


def masked_im2col_forward(
    im: Tensor, mask_h_idx: Tensor, mask_w_idx: Tensor, col: Tensor, kernel_h: int, kernel_w: int,
    pad_h: int, pad_w: int,
) -> None:  # fmt: skip
    check_devices("masked_conv2d", features=im, mask=mask_h_idx)
    padded = pad(im.detach()[0], (pad_w, kernel_w, pad_h, kernel_h))
    windows = padded.unfold(1, kernel_h, 1).unfold(2, kernel_w, 1).permute(0, 3, 4, 1, 2)
    col.copy_(windows[..., mask_h_idx, mask_w_idx].flatten(0, 2))


def masked_col2im_forward(
    col: Tensor, mask_h_idx: Tensor, mask_w_idx: Tensor, im: Tensor, height: int, width: int, channels: int
) -> None:
    if ((mask_h_idx >= height) | (mask_w_idx >= width)).any():
        hint = "Pad by half the kernel, so that the output has the mask's size."
        raise bad_argument(
            "masked_conv2d", "mask", "set outside the output", f"within {height} x {width}", hint
        )
    im[0, :, mask_h_idx, mask_w_idx] = col.detach().to(im.dtype)


def active_rotated_filter_forward(input: Tensor, indices: Tensor, output: Tensor) -> None:
    """`indices` says, counting from 1, where each entry of a filter goes under each rotation."""
    op, (outputs, inputs, *entries) = "active_rotated_filter", input.shape
    check_tensor(op, "indices", indices, (*entries, "rotations"), INTEGERS)
    check_devices(op, input=input, indices=indices)
    filters = input.detach().reshape(outputs, 1, inputs, -1)
    if (bad := indices[(indices < 1) | (indices > filters.shape[3])]).numel():
        raise bad_argument(op, "indices", int(bad[0]), f"in 1..{filters.shape[3]}")
    places = _places(indices, outputs, inputs)
    output.view(places.shape).scatter_(3, places, filters.expand_as(places))


def active_rotated_filter_backward(grad_out: Tensor, indices: Tensor, grad_in: Tensor) -> None:
    places = _places(indices, *grad_in.shape[:2])
    grad_in.copy_(grad_out.reshape(places.shape).gather(3, places).sum(1).view(grad_in.shape))


def _places(indices: Tensor, outputs: int, inputs: int) -> Tensor:
    return (indices.flatten(0, 2).T.long() - 1)[:, None].expand(outputs, -1, inputs, -1)
