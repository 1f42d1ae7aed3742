"""Kernel maps, and the sites that cache them."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from surefoot._runtime.declare import kernels, operator
from surefoot.ops._coords import Triple, aligned, coord_table, downsample_coords, downsample_padded
from surefoot.ops._sparse_conv.grids import grid_after, reached_cells, reached_padded, required_grid
from surefoot.ops._sparse_conv.plan import MUTUAL, TILE, TO_COARSE, TO_FINE, UNIT, Grid, Pairs, Plan, Window

_FAMILY = __name__.rpartition(".")[0]


class Index:
    """Distinct coordinates, with their table once it is needed. `checked_for` builds and checks it now.

    With `real` they are in the padded form, in which the padding has no neighbours and is nobody's.
    """

    def __init__(self, coords: Tensor, checked_for: str | None = None, real: Tensor | None = None) -> None:
        self.coords, self.real = coords, real
        self._table = None if checked_for is None else coord_table(coords, real, checked_for)

    @property
    def table(self) -> Tensor:
        if self._table is None:
            self._table = coord_table(self.coords, self.real, None)
        return self._table

    def downsampled(self, stride: Triple) -> "Index":
        if self.real is None:
            return Index(downsample_coords(self.coords, stride).coords)
        cells, real, *_ = downsample_padded(self.coords, self.real, *stride)
        return Index(cells, real=real)


class KernelMap:
    """Which fine sites each coarse one meets in a window. Each part is built when it is first needed."""

    def __init__(self, fine: Index, coarse: Index, window: Window) -> None:
        self.fine, self.coarse, self.window, self.volume = fine, coarse, window, prod(window.size)
        self._geometry = window.flat()
        self._is_symmetric = fine is coarse and self.volume % 2 == 1  # Such a window is always centred.
        self._plans: dict[bool, Plan] = {}
        self._pairs: Pairs | None = None

    def plan(self, to_fine: bool) -> tuple[Plan, bool]:
        """The plan for one direction, and whether its offsets count from the kernel's far corner."""
        if to_fine and self._is_symmetric:
            return self.plan(False)[0], True
        if to_fine not in self._plans:
            read, written = (self.coarse, self.fine) if to_fine else (self.fine, self.coarse)
            way = MUTUAL if self._is_symmetric else TO_FINE if to_fine else TO_COARSE
            parts = _sparse_plan(read.table, read.coords, written.coords, written.real, self._geometry, way)
            self._plans[to_fine] = Plan(*parts)
        return self._plans[to_fine], False

    def pairs(self) -> Pairs:
        """Fine rows, and coarse rows."""
        if self._pairs is None:
            room = self.volume * self.coarse.coords.shape[0]
            self._pairs = Pairs(*_sparse_pairs(*self.plan(False)[0], room))
        return self._pairs


class Sites:
    """The voxels of one resolution. Nothing points back at finer ones, so no cycle holds GPU memory.

    Args:
        axes: How many count. Coordinates along the others are 0.
        capacities: In the padded form, the rows for the output of each regular convolution from here on.
    """

    def __init__(
        self, index: Index, grid: Grid | None = None, axes: int = 3, capacities: Sequence[int] = ()
    ) -> None:
        self.index, self.grid, self.axes, self._capacities = index, grid, axes, capacities
        self._spread = index.coords.shape[0], UNIT  # The voxels lie in so many boxes of this size.
        self._coarser: dict[Triple | Window, Sites] = {}
        self._maps: dict[tuple[Window, bool], KernelMap] = {}

    def coarser(self, stride: Triple, known: Index | None = None) -> "Sites":
        """The voxels' parents. They are found, unless they are `known`."""
        if stride == UNIT:
            return self
        if stride not in self._coarser:
            grid = self.grid and grid_after(self.grid, Window(UNIT, stride, (0, 0, 0), UNIT))
            index = known or self.index.downsampled(stride)
            self._coarser[stride] = Sites(index, grid, self.axes, self._capacities)
        return self._coarser[stride]

    def reached(self, window: Window) -> "Sites":
        """Every cell whose window holds a voxel."""
        if window not in self._coarser:
            grid = required_grid(self.grid)
            after, (boxes, sides) = grid_after(grid, window), self._spread
            x, y, z = (
                (side - 1 + (size - 1) * gap) // stride + 1
                for side, size, stride, _, gap in zip(sides, *window, strict=True)
            )
            most, coords, real = min(boxes * x * y * z, prod(after)), self.index.coords, self.index.real
            if real is None:
                index = Index(reached_cells(coords, [*grid, *after], window.flat(), most))
            else:
                rows = min(self._capacities[0], most) if self._capacities else most
                coords, real = reached_padded(coords, real, [*grid, *after], window.flat(), most, rows)
                index = Index(coords, real=real)
            sites = self._coarser[window] = Sites(index, after, self.axes, self._capacities[1:])
            sites._spread = boxes, (x, y, z)
        return self._coarser[window]

    def spread(self, window: Window, grid: Grid) -> tuple["Sites", KernelMap]:
        """Every cell of a finer grid that lies in a voxel's window, and the map that has those as fine."""
        offsets = torch.cartesian_prod(*map(torch.arange, (1, *window.size)))
        shifts = offsets * torch.tensor((1, *window.dilation)) - torch.tensor((0, *window.padding))
        coords = self.index.coords
        cells = (coords[:, None] * coords.new_tensor((1, *window.stride)) + shifts.to(coords)).flatten(0, 1)
        cells = cells[((cells >= 0) & (cells < coords.new_tensor(grid))).all(1)]
        fine = Index(downsample_coords(cells, 1).coords)
        return Sites(fine, grid, self.axes), KernelMap(fine, self.index, window)

    def led_to(self, sites: "Sites", window: Window, regular: bool) -> bool:
        return self._coarser.get(window if regular else window.stride) is sites

    def kernel_map(self, window: Window, regular: bool = False) -> KernelMap:
        if (window, regular) not in self._maps:
            coarse = self.reached(window) if regular else self.coarser(window.stride)
            self._maps[window, regular] = KernelMap(self.index, coarse.index, window)
        return self._maps[window, regular]


def _empty_plan(
    table: Tensor, _read: Tensor, written: Tensor, _real: Tensor | None, geometry: list[int], _way: int
) -> tuple[Tensor, Tensor, Tensor]:
    tiles, volume = (written.shape[0] + TILE - 1) // TILE, prod(geometry[:3])
    rows, offsets = table.new_empty((tiles, 1 + volume, TILE)), table.new_empty((tiles, 1 + volume))
    return rows, offsets, table.new_empty((volume, tiles))


@operator(fake=_empty_plan)
def _sparse_plan(
    table: Tensor, read: Tensor, written: Tensor, real: Tensor | None, geometry: list[int], way: int
) -> tuple[Tensor, Tensor, Tensor]:
    plan, write = _empty_plan(table, read, written, real, geometry, way), kernels(_FAMILY, table).write_plan
    write(table, aligned(read), written.contiguous(), real, geometry, way, Plan(*plan))
    return plan


def _empty_pairs(rows: Tensor, offsets: Tensor, _counts: Tensor, room: int) -> tuple[Tensor, Tensor]:
    return rows.new_empty((2, room)), rows.new_empty(offsets.shape[1], dtype=torch.int64)


@operator(fake=_empty_pairs)
def _sparse_pairs(rows: Tensor, offsets: Tensor, counts: Tensor, room: int) -> tuple[Tensor, Tensor]:
    pairs = _empty_pairs(rows, offsets, counts, room)
    if room:
        kernels(_FAMILY, rows).write_pairs(Plan(rows, offsets, counts), Pairs(*pairs))
    else:
        pairs[1].zero_()
    return pairs
