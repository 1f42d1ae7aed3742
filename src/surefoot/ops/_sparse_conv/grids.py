"""What needs a bounded grid: the cells that a regular convolution reaches, and conversion to dense."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surefoot._runtime.arguments import bad_argument, check_count
from surefoot._runtime.checks import run_checked
from surefoot._runtime.declare import kernels, operator
from surefoot._runtime.faults import Fault
from surefoot.errors import InputError
from surefoot.ops._sparse_conv.plan import Grid, Window

_FAMILY = __name__.rpartition(".")[0]
_NAME = "SparseTensor"
_MOST = 2**29  # Of cells along an axis and of rows, so that kernels can add them in int32.


def checked_grid(spatial_shape: Sequence[int], batch_size: int) -> Grid:
    if not isinstance(spatial_shape, Sequence) or not 1 <= len(spatial_shape) <= 3:
        allowed = "a list or tuple of the cells along up to three axes"
        raise bad_argument(_NAME, "spatial_shape", repr(spatial_shape), allowed)
    check_count(_NAME, "batch_size", batch_size, 0)
    for axis, side in enumerate(spatial_shape):
        check_count(_NAME, f"spatial_shape[{axis}]", side, 1)
    x, y, z = (*map(int, spatial_shape), 1, 1)[:3]
    return _not_too_large((int(batch_size), x, y, z))


def _not_too_large(grid: Grid) -> Grid:
    if max(grid) > _MOST or sum((side - 1).bit_length() for side in grid) > 63:
        allowed = "at most 2^29 cells along an axis, and 63 bits for all coordinates together"
        raise bad_argument(_NAME, "spatial_shape", grid[1:], allowed)
    return grid


def required_grid(grid: Grid | None) -> Grid:
    if grid is None:
        hint = "Make it with SparseTensor(features, coords, spatial_shape, batch_size)."
        problem = "regular convolution, pooling and dense() need a grid, but the tensor has no spatial_shape"
        raise InputError(problem, source=_NAME, argument="spatial_shape", hint=hint)
    return grid


def grid_after(grid: Grid, window: Window) -> Grid:
    """That of a dense convolution's output."""
    x, y, z = (
        (side + 2 * padding - (size - 1) * gap - 1) // stride + 1
        for side, size, stride, padding, gap in zip(grid[1:], *window, strict=True)
    )
    if min(x, y, z) < 1:
        fitted = f"a kernel of {window.size} with padding {window.padding} and dilation {window.dilation}"
        hint = "Use a larger grid, or fewer strided layers."
        problem = f"{fitted} does not fit a grid of {grid[1:]}"
        raise InputError(problem, source=_NAME, argument="spatial_shape", value=grid[1:], hint=hint)
    return _not_too_large((grid[0], x, y, z))


def _outside(grid: Sequence[int], fault: Fault) -> InputError:
    row, column = divmod(fault.position, 4)
    allowed = f"at least 0 and below {grid[column]}"
    return InputError(
        f"coords[{row}, {column}] is {fault.value}, but must be {allowed} (rows outside: {fault.total:,})",
        source=_NAME,
        argument="coords",
        value=fault.value,
        position=(row, column),
        allowed=allowed,
        hint="spatial_shape follows the order of the columns." if column else "Raise batch_size.",
    )


def _bad_cells(grid: Sequence[int], count: int, rows: int, fault: Fault) -> InputError:
    """An overflow is recorded as if it came after the last coordinate."""
    if fault.position < 4 * count:
        return _outside(grid, fault)
    problem = f"a regular convolution reaches {fault.value:,} cells, but its output has room for {rows:,}"
    hint = "These points are unusually far apart. Raise model.headroom, as --resume may: 8 is always enough."
    return InputError(problem, source=_NAME, argument="capacities", value=fault.value, hint=hint)


def _empty_cells(coords: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return coords.new_empty((others[-1], 4)), coords.new_empty(1)


def _reach(
    coords: Tensor, real: Tensor | None, grids: list[int], window: list[int], most: int, rows: int
) -> tuple[Tensor, Tensor]:
    if most > _MOST:
        raise bad_argument(_NAME, "coords", f"{len(coords):,} rows long", "too few to reach 2^29 cells")
    results, explain = _empty_cells(coords, rows), partial(_bad_cells, grids, coords.shape[0], rows)
    arguments = coords.contiguous(), real, grids, window, most, *results
    run_checked(kernels(_FAMILY, coords).claim_cells, coords.device, explain, *arguments)
    return results


def _unknown_cells(coords: Tensor, *_: object) -> Tensor:
    return coords.new_empty((torch.library.get_ctx().new_dynamic_size(), 4))


@operator(fake=_unknown_cells, reads_values=True)
def reached_cells(coords: Tensor, grids: list[int], window: list[int], most: int) -> Tensor:
    """The cells whose window holds a voxel, by the first row that they hold, and then by its offset.

    Args:
        grids: The input's and the output's.
        most: A bound on how many there are.
    """
    if coords.shape[0] == 0:
        return coords.new_empty((0, 4))
    cells, count = _reach(coords, None, grids, window, most, most)
    return cells[: int(count)]


@operator(fake=_empty_cells, reads_values=True)
def reached_padded(
    coords: Tensor, real: Tensor, grids: list[int], window: list[int], most: int, rows: int
) -> tuple[Tensor, Tensor]:
    """`reached_cells` in the padded form, of one row or more. To have more than `rows` is an error."""
    return _reach(coords, real, grids, window, most, rows)


def to_dense(features: Tensor, coords: Tensor, real: Tensor | None, grid: Grid, from_above: bool) -> Tensor:
    """`(samples, C, x, y, z)`. With `from_above`, merging `C` and x gives channels-last maps."""
    return _ToDense.apply(features, coords, real, list(grid), from_above)


def _empty_dense(
    features: Tensor, _coords: Tensor, _real: Tensor | None, grid: list[int], from_above: bool
) -> Tensor:
    shape = grid[0], features.shape[1], *grid[1:]
    order = (0, 3, 4, 1, 2) if from_above else (0, 1, 2, 3, 4)
    return torch.empty_permuted(shape, order, dtype=features.dtype, device=features.device)


@operator(fake=_empty_dense, reads_values=True)
def _sparse_to_dense(
    features: Tensor, coords: Tensor, real: Tensor | None, grid: list[int], from_above: bool
) -> Tensor:
    dense = _empty_dense(features, coords, real, grid, from_above).zero_()
    arguments = features.contiguous(), coords.contiguous(), real, dense, False
    run_checked(kernels(_FAMILY, coords).copy_dense, coords.device, partial(_outside, grid), *arguments)
    return dense


def _empty_rows(dense: Tensor, coords: Tensor, _real: Tensor | None) -> Tensor:
    return dense.new_empty((coords.shape[0], dense.shape[1]))


@operator(fake=_empty_rows)
def _sparse_from_dense(dense: Tensor, coords: Tensor, real: Tensor | None) -> Tensor:
    rows = _empty_rows(dense, coords, real)
    kernels(_FAMILY, coords).copy_dense(rows, coords.contiguous(), real, dense, True, None)
    return rows


class _ToDense(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, coords: Tensor, real: Tensor | None, grid: list[int], from_above: bool
    ) -> Tensor:
        ctx.save_for_backward(coords, real)
        return _sparse_to_dense(features, coords, real, grid, from_above)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _sparse_from_dense(gradient, *ctx.saved_tensors), None, None, None, None
