"""The definition of `add_layer_norm`."""

from torch import Tensor


def add_layer_norm(
    tokens: Tensor, branch: Tensor, scale: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    total = tokens.double() + scale.double() * branch.double()
    centred = total - total.mean(2, keepdim=True)
    return total, centred / (centred.square().mean(2, keepdim=True) + eps).sqrt() * weight + bias
