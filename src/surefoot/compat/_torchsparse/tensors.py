"""`SparseTensor` and `PointTensor`, with the attribute names of both releases."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

__all__ = ["PointTensor", "SparseTensor", "__version__", "cat"]

__version__ = "1.4.0"


def make_ntuple(x: Any, ndim: int) -> tuple[int, ...]:
    values = x.tolist() if hasattr(x, "tolist") else x
    return (int(values),) * ndim if isinstance(values, int | float) else tuple(values)


class _EvenStride(int):
    """`.s` is one number in 1.1 and three in 1.4. This serves as either."""

    __hash__ = int.__hash__

    def __len__(self) -> int:
        return 3

    def __iter__(self) -> Iterator[int]:
        return iter((int(self),) * 3)

    def __getitem__(self, axis: Any) -> Any:
        return tuple(self)[axis]

    def __eq__(self, other: object) -> bool:
        return (tuple(self) if isinstance(other, tuple) else int(self)) == other

    def __ne__(self, other: object) -> bool:
        return not self == other


def _alias(name: str) -> Any:
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


class _Located:
    """As in torchsparse, moving one changes it in place."""

    F, C = _alias("feats"), _alias("coords")

    def __init__(self, feats: Any, coords: Any) -> None:
        self.feats, self.coords = feats, coords

    def to(self, device: Any, non_blocking: bool = True) -> Self:
        # A copy to the host that does not block may be read before it has arrived.
        waits = not non_blocking or device == "cpu" or getattr(device, "type", None) == "cpu"
        return self._changed(lambda tensor: tensor.to(device, non_blocking=not waits))

    def cuda(self) -> Self:
        return self._changed(Tensor.cuda)

    def cpu(self) -> Self:
        return self._changed(Tensor.cpu)

    def detach(self) -> Self:
        return self._changed(lambda tensor: tensor.detach() if tensor.requires_grad else tensor)

    def _changed(self, change: Callable[[Tensor], Tensor]) -> Self:
        self.feats, self.coords = change(self.feats), change(self.coords)
        return self


class SparseTensor(_Located):
    coord_maps, kernel_maps = _alias("cmaps"), _alias("kmaps")

    def __init__(self, feats: Any, coords: Any, stride: Any = 1, cur_tensor_stride: Any = None) -> None:
        super().__init__(feats, coords)
        self.stride = make_ntuple(stride if cur_tensor_stride is None else cur_tensor_stride, 3)
        self.cmaps: dict[Any, Tensor] = {}
        self.kmaps: dict[Any, Any] = {}

    @property
    def s(self) -> Any:
        return _EvenStride(self.stride[0]) if len(set(self.stride)) == 1 else self.stride

    @s.setter
    def s(self, stride: Any) -> None:
        self.stride = make_ntuple(stride, 3)

    def check(self) -> None:
        for key in (self.stride, self.s):
            self.cmaps.setdefault(key, self.coords)

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        return derived(self, self.feats + other.feats)


class PointTensor(_Located):
    def __init__(self, feats: Any, coords: Any, idx_query: Any = None, weights: Any = None) -> None:
        super().__init__(feats, coords)
        self.idx_query = {} if idx_query is None else idx_query
        self.weights = {} if weights is None else weights
        self.additional_features: dict[str, Any] = {"idx_query": {}, "counts": {}}

    def __add__(self, other: "PointTensor") -> "PointTensor":
        total = PointTensor(self.feats + other.feats, self.coords, self.idx_query, self.weights)
        total.additional_features = self.additional_features
        return total


def derived(
    source: SparseTensor, feats: Tensor, coords: Tensor | None = None, stride: Any = None
) -> SparseTensor:
    """A tensor that shares the caches of `source`, and by default its voxels."""
    result = SparseTensor(feats, source.coords if coords is None else coords, stride or source.stride)
    result.cmaps, result.kmaps = source.cmaps, source.kmaps
    return result


def cat(inputs: Sequence[SparseTensor], dim: int = 1) -> SparseTensor:
    return derived(inputs[0], torch.cat([each.feats for each in inputs], dim))
