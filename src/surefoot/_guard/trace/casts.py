"""The ranges of autocast's casts, a quarter of a step's operators, follow from those of their inputs."""

from struct import Struct

import torch

from surefoot._guard.trace.history import Contents, Source, Write

_FLOAT, _BITS = Struct("2f"), Struct("2I")
_LARGEST = torch.finfo(torch.bfloat16).max
_WIDENING, _NARROWING = (torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)


def sources_of_cast(original: Contents, dtypes: tuple[torch.dtype, torch.dtype]) -> tuple[Source, ...] | None:
    """None if the result has to be measured: it is another cast, or may hold a NaN or an infinity."""
    if original.nan or original.infinity:
        return None
    if dtypes != _NARROWING:
        return original.sources if dtypes == _WIDENING else None
    sources = []
    for source in original.sources:
        op, where, span, how = source.write
        if span is not None:
            if not -_LARGEST <= span[0] <= span[1] <= _LARGEST:
                return None
            low, high = _BITS.unpack(_FLOAT.pack(*span))
            rounded = _FLOAT.unpack(_BITS.pack(_upper_half(low), _upper_half(high)))
            source = Source(Write(op, where, rounded, how), source.operands)
        sources.append(source)
    return tuple(sources)


def _upper_half(bits: int) -> int:
    """A float32 rounded to bfloat16: to the nearest, and a tie to the even."""
    return (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
