"""The range check as one Triton kernel, which also writes the harmless copy."""

import struct

import torch
import triton.language as tl
from torch import Tensor

from surefoot._guard.constraints import Limit
from surefoot._runtime.faults_gpu import record_fault
from surefoot._runtime.launch import Kernel, blocks

_BLOCK = 1024


def screen(values: Tensor, record: Tensor, limit: Limit) -> Tensor:
    """Contiguous `values` with the bad ones replaced, and the first of them noted in `record`."""
    harmless, count, floats = torch.empty_like(values), values.numel(), values.is_floating_point()
    low, high = (_bits(limit.low), _bits(limit.high)) if floats else (limit.low, limit.high)
    ignored = low if limit.ignored is None else limit.ignored
    scalars = (count, low, high, ignored, limit.harmless(values.dtype))
    _screen.launch(blocks(count, _BLOCK), values, harmless, record, *scalars, FLOATS=floats, BLOCK=_BLOCK)
    return harmless


def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


@Kernel
def _screen(
    source: tl.tensor,
    harmless: tl.tensor,
    record: tl.tensor,
    count: tl.int64,
    low: tl.int64,
    high: tl.int64,
    ignored: tl.int64,
    fill: tl.int64,
    FLOATS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    positions = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = positions < count
    values = tl.load(source + positions, mask=inside, other=0)
    if FLOATS:
        # Floats from zero up are ordered as their bits are. NaN and negative ones fall outside.
        if values.dtype.primitive_bitwidth < 32:
            values = values.to(tl.float32)
        wide = values.to(tl.float64)
        keys = tl.where(wide == 0, 0, wide.to(tl.int64, bitcast=True))
    else:
        keys = values.to(tl.int64)
    bad = inside & ((keys < low) | (keys > high)) & (keys != ignored)
    tl.store(harmless + positions, tl.where(bad, fill.to(values.dtype), values), mask=inside)
    record_fault(record, bad, positions, keys)
