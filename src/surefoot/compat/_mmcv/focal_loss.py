"""The focal losses, and their slopes, which mmcv multiplies by the incoming gradient."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from surefoot._runtime.arguments import FLOATS, check_devices, check_tensor
from surefoot._runtime.layout import arithmetic_dtype
from surefoot.errors import InputError

_LEAST = torch.finfo(torch.float32).tiny


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    _check("sigmoid_focal_loss", input, target, weight, background=True)
    wrong, balance = _against_the_truth(input, target, weight, alpha, 1 - alpha)
    torch.mul(softplus(wrong).mul_(balance), wrong.sigmoid_().pow_(gamma), out=output)


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    wrong, balance = _against_the_truth(input, target, weight, -alpha, 1 - alpha)
    loss, miss = softplus(wrong), wrong.sigmoid()
    slope = torch.addcmul(miss, loss, wrong.neg_().sigmoid_(), value=gamma, out=loss)
    torch.mul(slope.mul_(balance), miss.pow_(gamma), out=grad_input)


def softmax_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """`input` holds probabilities."""
    _check("softmax_focal_loss", input, target, weight, background=False)
    right, balance = _of_the_target(input, target, weight, alpha)
    torch.mul(-balance * (1 - right) ** gamma, right.clamp(min=_LEAST).log(), out=output)


def softmax_focal_loss_backward(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    buff: Tensor,
    grad_input: Tensor,
    gamma: float,
    alpha: float,
) -> None:
    right, balance = _of_the_target(input, target, weight, alpha)
    miss = 1 - right
    slope = (
        balance * miss**gamma * (gamma * right * right.clamp(min=_LEAST).log() / miss.clamp(min=_LEAST) - 1)
    )
    buff.copy_(slope)
    torch.mul(_is_target(input, target).to(slope.dtype).sub_(input.detach()), slope[:, None], out=grad_input)


def _is_target(input: Tensor, target: Tensor) -> Tensor:
    return target[:, None] == torch.arange(input.shape[1], device=input.device)


def _against_the_truth(
    input: Tensor, target: Tensor, weight: Tensor, positive: float, negative: float
) -> tuple[Tensor, Tensor]:
    """The logits of the wrong answers, and the factor on each one's loss."""
    logits, is_target = input.detach().to(arithmetic_dtype(input)), _is_target(input, target)
    balance = torch.full_like(logits, negative).masked_fill_(is_target, positive)
    if weight.numel():
        balance *= _class_weights(weight, target)[:, None]
    return torch.where(is_target, -logits, logits), balance


def _of_the_target(input: Tensor, target: Tensor, weight: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """Each row's probability of its class, and the factor on its loss."""
    right = input.detach().gather(1, target.clamp(min=0)[:, None])[:, 0].to(arithmetic_dtype(input))
    balance = (target >= 0).to(right.dtype) * alpha
    return right, balance * _class_weights(weight, target) if weight.numel() else balance


def _class_weights(weight: Tensor, target: Tensor) -> Tensor:
    """The background has no weight of its own, and gets 1."""
    known = target.clamp(0, len(weight) - 1)
    return torch.where(known == target, weight.detach()[known], 1)


def _check(op: str, input: Tensor, target: Tensor, weight: Tensor, *, background: bool) -> None:
    check_tensor(op, "input", input, ("N", "C"), FLOATS)
    check_tensor(op, "target", target, (len(input),), (torch.int64,))
    check_devices(op, input=input, target=target, weight=weight if weight.numel() else None)
    classes = input.shape[1]
    bad = target != target.clamp(-1, classes - 1 + background)
    if not bad.any():
        return
    row = int(bad.nonzero()[0])
    value = int(target[row])
    allowed = f"0..{classes - 1}, and " + (
        f"{classes} or -1 for background" if background else "-1 to ignore"
    )
    raise InputError(
        f"target[{row}] is {value}, but {classes} classes allow {allowed}",
        source=op,
        argument="target",
        value=value,
        position=(row,),
        allowed=allowed,
        hint="Does the head's num_classes match the dataset's classes?",
    )
