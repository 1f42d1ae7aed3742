"""One rank's share of mmcv's SyncBN, over `(N, C, S)` inputs. mmcv's Python joins the ranks."""

import torch
from torch import Tensor

_OVER = (0, 2)


def sync_bn_forward_mean(input: Tensor, mean: Tensor) -> None:
    torch.mean(input.detach(), _OVER, dtype=mean.dtype, out=mean)


def sync_bn_forward_var(input: Tensor, mean: Tensor, var: Tensor) -> None:
    torch.mean((input.detach() - mean[:, None]).square_(), _OVER, out=var)


@torch.no_grad()
def sync_bn_forward_output(
    input: Tensor, mean: Tensor, var: Tensor, weight: Tensor | None, bias: Tensor | None,
    running_mean: Tensor | None, running_var: Tensor | None, norm: Tensor, std: Tensor, output: Tensor,
    eps: float, momentum: float | Tensor, group_size: int,
) -> None:  # fmt: skip
    torch.sqrt(var + eps, out=std)
    torch.sub(input, mean[:, None], out=norm).div_(std[:, None])
    if weight is None or bias is None:
        output.copy_(norm)
    else:
        torch.addcmul(bias[:, None], norm, weight[:, None], out=output)
    if running_mean is not None and running_var is not None:
        count = input.shape[0] * input.shape[2] * group_size
        unbiased = var * (count / (count - 1)) if count > 1 else var
        running_mean += momentum * (mean - running_mean)
        running_var += momentum * (unbiased - running_var)


@torch.no_grad()
def sync_bn_backward_param(grad_output: Tensor, norm: Tensor, grad_weight: Tensor, grad_bias: Tensor) -> None:
    grad_weight.copy_((grad_output * norm).sum(_OVER))
    grad_bias.copy_(grad_output.sum(_OVER, dtype=norm.dtype))


@torch.no_grad()
def sync_bn_backward_data(
    grad_output: Tensor, weight: Tensor, grad_weight: Tensor, grad_bias: Tensor, norm: Tensor, std: Tensor,
    grad_input: Tensor,
) -> None:  # fmt: skip
    count = norm.shape[0] * norm.shape[2]
    shared = torch.addcmul(grad_bias[:, None] / count, norm, grad_weight[:, None] / count)
    torch.mul(shared.sub_(grad_output), -(weight / std)[:, None], out=grad_input)
