"""The segmentation operators on a GPU: how the work is cut into tiles."""

from typing import Any, NamedTuple

from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks, power_of_two
from surefoot._runtime.layout import is_channels_last
from surefoot.ops._resize.axis import Axis
from surefoot.ops._segmentation import gpu_backward, gpu_forward

_THREADS_TO_FILL_A_GPU = 100_000


class _ScanTile(NamedTuple):
    """A thread takes `rows` output pixels of one column, and every `lanes`-th class."""

    rows: int
    lanes: int
    warps: int
    registers: int | None


class _GradientTile(NamedTuple):
    """A thread walks down `rows` source pixels with `classes` classes; `lanes` threads share a column."""

    rows: int
    classes: int
    lanes: int
    warps: int
    registers: int | None


def _scan_tile(logits: Tensor, rows: Axis, columns: Axis) -> _ScanTile:
    # With little enlargement a warp's pixels lie in many cache lines, unless it also spans classes.
    scattered = is_channels_last(logits) and columns.widest_cell <= 2 and logits.shape[1] >= 64
    return _ScanTile(power_of_two(rows.widest_cell, most=8), 4 if scattered else 1, warps=4, registers=64)


def _gradient_tile(logits: Tensor, rows: Axis, columns: Axis) -> _GradientTile:
    images, classes, h, w = logits.shape
    own = 8 if classes >= 32 else 4
    # Threads that share a column share its pixels' loads, which are far apart when cells are wide.
    lanes = 4 if classes >= 32 and (is_channels_last(logits) or columns.widest_cell > 8) else 1
    # Each band repeats one row of cells, so bands are as tall as still fills the GPU.
    threads_a_row = images * (w + 1) * blocks(classes, own)
    band_rows = min(max(h * threads_a_row // _THREADS_TO_FILL_A_GPU, 2), 16)
    return _GradientTile(band_rows, own, lanes, warps=4, registers=128)


def find_bad_labels(target: Tensor, classes: int, ignore_index: int, record: Tensor) -> None:
    count = target.numel()
    gpu_forward.find_bad_labels.launch(
        blocks(count, 4096), target, record, count, classes, ignore_index, BLOCK=4096, warps=8
    )


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    align_corners: bool,
    loss: Tensor,
    accuracy: Tensor,
    total_weight: Tensor,
    normalizers: Tensor,
    pixel_losses: Tensor | None,
) -> None:
    scan = _Scan(logits, target, align_corners)
    sums = normalizers.new_empty((scan.programs, 4))
    pointers = (logits, target, weight, normalizers, pixel_losses, sums)
    scan.launch(gpu_forward.cross_entropy, *pointers, ignore_index)
    gpu_forward.finish_means.launch(
        1, sums, loss, accuracy, total_weight, scan.programs, BLOCK=4096, warps=32
    )


def cross_entropy_backward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    align_corners: bool,
    normalizers: Tensor,
    total_weight: Tensor,
    loss_gradient: Tensor,
    gradient: Tensor,
) -> None:
    images, classes = logits.shape[:2]
    rows, columns = _axes(logits, target, align_corners)
    tile = _gradient_tile(logits, rows, columns)
    cells = 32 * tile.warps // tile.lanes
    strips = blocks(images * (columns.source + 1) - 1, cells - 1)
    gpu_backward.cross_entropy_backward.launch(
        blocks(rows.source, tile.rows) * strips * blocks(classes, tile.classes * tile.lanes),
        *(logits, target, weight, normalizers, total_weight, loss_gradient, gradient),
        *(images, classes, *rows, *columns, columns.widest_cell, tile.rows, strips),
        CHANNELS_LAST=is_channels_last(logits),
        CLASSES=tile.classes,
        THREADS=32 * tile.warps,
        LANES=tile.lanes,
        UNROLL=power_of_two(columns.widest_cell, most=4),
        warps=tile.warps,
        registers=tile.registers,
    )


def argmax(logits: Tensor, align_corners: bool, labels: Tensor) -> None:
    _Scan(logits, labels, align_corners).launch(gpu_forward.argmax, logits, labels)


def confusion_matrix(
    logits: Tensor, target: Tensor, ignore_index: int, align_corners: bool, matrix: Tensor
) -> None:
    scan = _Scan(logits, target, align_corners)
    scan.launch(gpu_forward.confusion_matrix, logits, target, matrix, ignore_index)


def _axes(logits: Tensor, labels: Tensor, align_corners: bool) -> tuple[Axis, Axis]:
    _, _, h, w = logits.shape
    _, height, width = labels.shape
    return Axis.between(h, height, align_corners), Axis.between(w, width, align_corners)


class _Scan:
    """One pass over the output pixels, in tiles that each lie between two source rows."""

    def __init__(self, logits: Tensor, labels: Tensor, align_corners: bool) -> None:
        rows, columns = _axes(logits, labels, align_corners)
        tile = _scan_tile(logits, rows, columns)
        tile_width = 32 * tile.warps // tile.lanes
        bands = blocks(rows.widest_cell, tile.rows)
        self.programs = len(labels) * (rows.source + 1) * bands * blocks(columns.output, tile_width)
        self._geometry = (logits.shape[1], *rows, *columns, bands)
        self._constants: dict[str, Any] = {
            "CHANNELS_LAST": is_channels_last(logits),
            "ROWS": tile.rows,
            "COLUMNS": tile_width,
            "LANES": tile.lanes,
            "warps": tile.warps,
            "registers": tile.registers,
        }

    def launch(self, kernel: Kernel, *arguments: Tensor | int | None) -> None:
        kernel.launch(self.programs, *arguments, *self._geometry, **self._constants)
