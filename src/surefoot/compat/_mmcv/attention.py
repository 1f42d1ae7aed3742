"""Multi-scale deformable attention. mmcv's backward fills the caller's buffers."""

from torch import Tensor

from surefoot._runtime.layout import arithmetic_dtype
from surefoot.ops._deform_attn import check_arguments
from surefoot.ops._deform_attn.raw import deform_attn, deform_attn_backward, fill_gradients


def ms_deform_attn_forward(
    value: Tensor, value_spatial_shapes: Tensor, value_level_start_index: Tensor, sampling_locations: Tensor,
    attention_weights: Tensor, im2col_step: int,
) -> Tensor:  # fmt: skip
    given = value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
    check_arguments(*given)
    return deform_attn(*given)


def ms_deform_attn_backward(
    value: Tensor, value_spatial_shapes: Tensor, value_level_start_index: Tensor, sampling_locations: Tensor,
    attention_weights: Tensor, grad_output: Tensor, grad_value: Tensor, grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor, im2col_step: int,
) -> None:  # fmt: skip
    given = value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
    buffers = grad_value, grad_sampling_loc, grad_attn_weight
    if grad_value.dtype == arithmetic_dtype(value) and all(each.is_contiguous() for each in buffers):
        fill_gradients(*given, grad_output, *buffers)
    else:
        for buffer, gradient in zip(buffers, deform_attn_backward(*given, grad_output), strict=True):
            buffer.copy_(gradient)
