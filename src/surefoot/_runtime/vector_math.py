"""Functions that Numba would call one value at a time, written so that LLVM vectorises them."""

import math
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic, overload

_LOWEST_EXPONENT = np.float32(-87.0)
_LOG2_E = np.float32(1 / math.log(2))
_LN2_HEAD = np.float32(355 / 512)  # Short enough that its products with exponents are exact.
_LN2_TAIL = np.float32(math.log(2) - 355 / 512)
_TAYLOR = tuple(np.float32(1 / math.factorial(power)) for power in range(7, -1, -1))


def exp_of_nonpositive(x: float) -> float:
    """`exp(x)` to float32 precision, for `x` at most a little above 0. Below 1e-38 it gives 0."""
    return math.exp(x)


@intrinsic
def _float_from_bits(_context: Any, _bits: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(numba.float32))

    return numba.float32(numba.int32), generate


@overload(exp_of_nonpositive, jit_options={"fastmath": {"contract"}, "forceinline": True})
def _choose_exp(x: Any) -> Any:
    def double(x: Any) -> Any:
        return math.exp(x)

    def single(x: Any) -> Any:
        exponent = np.rint((x if x > _LOWEST_EXPONENT else _LOWEST_EXPONENT) * _LOG2_E)
        rest = x - exponent * _LN2_HEAD - exponent * _LN2_TAIL
        c7, c6, c5, c4, c3, c2, c1, c0 = _TAYLOR
        series = (
            (((((c7 * rest + c6) * rest + c5) * rest + c4) * rest + c3) * rest + c2) * rest + c1
        ) * rest + c0
        scale = _float_from_bits(np.int32((np.int32(exponent) + 127) << 23))
        return np.float32(0) if x < _LOWEST_EXPONENT else series * scale

    return single if x == numba.float32 else double
