"""The one formula that DeepViewAgg asks of KeOps, which would compile it: nearest neighbours."""

from typing import Any, NoReturn

from torch import Tensor
from torch.nn.functional import pad

from surefoot import ops

__all__ = ["LazyTensor"]


def _unknown() -> NoReturn:
    raise NotImplementedError(
        "Surefoot stands in for pykeops only in ((a - b) ** 2).sum(dim=2), followed by argKmin or argmin "
        "along dim 1, for points of up to three dimensions. Install pykeops for the rest."
    )


class LazyTensor:
    """Holds the operands, and the steps of the formula so far."""

    def __init__(self, *operands: Tensor, steps: tuple[Any, ...] = ()) -> None:
        self._operands, self._steps = operands, steps

    def __sub__(self, other: "LazyTensor") -> "LazyTensor":
        if not isinstance(other, LazyTensor) or self._steps or other._steps:
            _unknown()
        return LazyTensor(*self._operands, *other._operands, steps=("-",))

    def __pow__(self, power: int) -> "LazyTensor":
        return LazyTensor(*self._operands, steps=(*self._steps, "**", power))

    def sum(self, dim: int = -1) -> "LazyTensor":
        return LazyTensor(*self._operands, steps=(*self._steps, "sum", 2 if dim == -1 else dim))

    def argKmin(self, K: int, dim: int) -> Tensor:
        if self._steps != ("-", "**", 2, "sum", 2) or dim != 1:
            _unknown()
        queries, points = self._operands
        width = queries.shape[-1]
        if queries.shape[1:] != (1, width) or points.shape != (1, points.shape[1], width) or width > 3:
            _unknown()
        found = ops.knn(pad(queries[:, 0], (0, 3 - width)), pad(points[0], (0, 3 - width)), K)[0]
        return found.clamp_(min=0)  # KeOps pads with the first point.

    def argmin(self, dim: int) -> Tensor:
        return self.argKmin(1, dim)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _unknown()
