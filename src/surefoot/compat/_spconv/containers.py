"""The modules that pass sparse tensors on."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from surefoot._runtime.internals import child_slots
from surefoot.compat._spconv.tensors import SparseConvTensor

__all__ = [
    "AddTable",
    "ConcatTable",
    "Identity",
    "JoinTable",
    "RemoveGrid",
    "SparseBatchNorm",
    "SparseIdentity",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "ToDense",
    "is_spconv_module",
]


class SparseModule(nn.Module):
    """`SparseSequential` hands a subclass the whole tensor."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


def is_spconv_module(module: nn.Module) -> bool:
    return isinstance(module, (SparseModule, _OnFeatures))


class SparseSequential(SparseModule):
    """It is no `nn.Sequential`, since callers tell the two apart."""

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], OrderedDict)
        for name, module in [*(args[0].items() if is_named else enumerate(args)), *kwargs.items()]:
            self.add(module, str(name))

    def add(self, module: nn.Module, name: str | None = None) -> None:
        name = str(len(self)) if name is None else name
        if name in child_slots(self):
            raise KeyError(f"there is already a module named {name!r}")
        self.add_module(name, module)

    def __getitem__(self, idx: int) -> Any:
        return list(child_slots(self).values())[idx]

    def __len__(self) -> int:
        return len(child_slots(self))

    def forward(self, input: Any) -> Any:
        module: Any
        for module in child_slots(self).values():
            if is_spconv_module(module) or not isinstance(input, SparseConvTensor):
                input = module(input)
            elif input.indices.shape[0]:
                input = input.replace_feature(module(input.features))
        return input


class _OnFeatures(nn.Module):
    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d): ...


class SparseReLU(_OnFeatures, nn.ReLU): ...


class SparseIdentity(_OnFeatures, nn.Identity): ...


class Identity(nn.Identity): ...


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x


class ConcatTable(SparseModule):
    def add(self, module: nn.Module) -> "ConcatTable":
        self.add_module(str(len(child_slots(self))), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in child_slots(self).values() if module is not None]


class JoinTable(SparseModule):
    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        return input[0].replace_feature(torch.cat([each.features for each in input], 1))


class AddTable(SparseModule):
    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        return sum(input[1:], input[0])
