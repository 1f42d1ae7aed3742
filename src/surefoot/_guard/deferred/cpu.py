"""The range check on the CPU, with the same record as on a GPU."""

from torch import Tensor

from surefoot._guard.constraints import Limit
from surefoot._runtime.faults import record_fault


def screen(values: Tensor, record: Tensor, limit: Limit) -> Tensor:
    """Contiguous `values` with the bad ones replaced, and the first of them noted in `record`."""
    bad = limit.outside(values)
    if not bad.any():
        return values
    bits = values.double().view(record.dtype) if values.is_floating_point() else values
    record_fault(record, bad.numpy(), bits.numpy())
    return values.masked_fill(bad, limit.harmless(values.dtype))
