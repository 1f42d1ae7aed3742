"""Numbering the rows of groups in Triton."""

import torch
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks

_BLOCK = 128


def number_rows(groups: Tensor, count: int, ranks: Tensor) -> None:
    """`groups` are below `count`."""
    rows, taken = groups.shape[0], groups.new_zeros(count, dtype=torch.int32)
    _number_rows.launch(
        blocks(rows, _BLOCK), groups, taken, ranks, rows, groups.stride(0), ranks.stride(0), BLOCK=_BLOCK
    )


@Kernel
def _number_rows(
    groups: tl.tensor, taken: tl.tensor, ranks: tl.tensor, rows: tl.int64, group_stride: tl.int64,
    rank_stride: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    group = tl.load(groups + row * group_stride, row < rows, 0)
    tl.store(
        ranks + row * rank_stride, tl.atomic_add(taken + group, 1, row < rows, sem="relaxed"), row < rows
    )
