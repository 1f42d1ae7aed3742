"""CARAFE. The arguments that start with `r` are mmcv's scratch space."""

from torch import Tensor

from surefoot._runtime.arguments import FLOATS, check_devices, check_tensor
from surefoot._runtime.layout import arithmetic_dtype
from surefoot.ops._carafe import reassemble, reassemble_backward


def carafe_naive_forward(
    features: Tensor, masks: Tensor, output: Tensor, kernel_size: int, group_size: int, scale_factor: int
) -> None:
    check_tensor("carafe", "masks", masks, (len(features), "taps", "H", "W"), FLOATS)
    check_devices("carafe", features=features, masks=masks)
    output.copy_(reassemble(*_widened(features, masks), kernel_size))


def carafe_naive_backward(
    top_grad: Tensor, features: Tensor, masks: Tensor, bottom_grad: Tensor, mask_grad: Tensor,
    kernel_size: int, group_size: int, scale_factor: int,
) -> None:  # fmt: skip
    of_features, of_masks = reassemble_backward(top_grad.detach(), *_widened(features, masks), kernel_size)
    bottom_grad.copy_(of_features)
    mask_grad.copy_(of_masks)


def carafe_forward(
    features: Tensor, masks: Tensor, rfeatures: Tensor, routput: Tensor, rmasks: Tensor, output: Tensor,
    **sizes: int,
) -> None:  # fmt: skip
    rfeatures.copy_(features.detach())  # The backward pass is given only this.
    carafe_naive_forward(features, masks, output, **sizes)


def carafe_backward(
    top_grad: Tensor, rfeatures: Tensor, masks: Tensor, rtop_grad: Tensor, rbottom_grad_hs: Tensor,
    rbottom_grad: Tensor, rmask_grad: Tensor, bottom_grad: Tensor, mask_grad: Tensor, **sizes: int,
) -> None:  # fmt: skip
    carafe_naive_backward(top_grad, rfeatures, masks, bottom_grad, mask_grad, **sizes)


def _widened(features: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    real = arithmetic_dtype(features)
    return features.detach().to(real), masks.detach().to(real)
