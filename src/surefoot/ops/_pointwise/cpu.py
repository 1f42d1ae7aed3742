"""1x1 convolution in plain torch."""

import torch
from torch import Tensor

from surefoot._runtime.layout import arithmetic_dtype


def is_heavy(features: Tensor, channels: int) -> bool:
    """Whether a layer has enough arithmetic that cuBLAS is the fastest."""
    return features.shape[1] * channels >= 2**16 and features.numel() * channels >= 2**32


def rows(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).flatten(0, 2)


def _pixels(maps: Tensor) -> Tensor:
    return maps.flatten(2).mT.to(arithmetic_dtype(maps))


@torch.autocast("cpu", enabled=False)
def multiply(
    features: Tensor, matrix: Tensor, bias: Tensor | None, addend: Tensor | None, transposed: bool,
    result: Tensor, opened: Tensor | None,
) -> None:  # fmt: skip
    x = _pixels(features)
    x = x @ (matrix if transposed else matrix.mT).to(x.dtype) + (0 if bias is None else bias.unsqueeze(-2))
    result.copy_((x if addend is None else x + _pixels(addend)).mT.reshape(result.shape))
    if opened is not None:
        result.masked_fill_(opened <= 0, 0)


@torch.autocast("cpu", enabled=False)
def weight_gradients(gradient: Tensor, features: Tensor, groups: int, has_bias: bool) -> Tensor:
    """A flat row for each group of images: the matrix's gradient, and then the bias's."""
    left, right = (_pixels(each).reshape(groups, -1, each.shape[1]) for each in (gradient, features))
    return torch.cat([(left.mT @ right).flatten(1), left.sum(1)][: 1 + has_bias], dim=1)
