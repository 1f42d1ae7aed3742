"""Writing steps in ONNX Script, for what tracing cannot express: loops, and sizes that depend on values.

ONNX Script is a subset of Python in which each expression becomes a node. Arguments are tensors, unless they
are annotated as `int` or `str`. Slices and `Unsqueeze` stand in for indexing with `None`.
"""

from collections.abc import Callable
from typing import Any

import onnxscript
from onnxscript.values import Opset

OPSET = 18  # The first whose Resize can shrink without aliasing.
DOMAIN = "surefoot"  # Of the functions, which are all inlined before a file is written.
FUNCTIONS: list[Any] = []

# The library's own annotations describe eager tensors, which have few of the operators that scripts use.
op: Any = onnxscript.opset18
_types: Any = onnxscript
Floats: Any = _types.FLOAT[...]
Doubles: Any = _types.DOUBLE[...]
Integers: Any = _types.INT64[...]
Integers32: Any = _types.INT32[...]
Bytes: Any = _types.UINT8[...]
Flags: Any = _types.BOOL[...]
FLOAT, UINT8, INT32, INT64, DOUBLE = 1, 2, 6, 7, 11  # For Cast.

_script = onnxscript.script(Opset(DOMAIN, 1), default_opset=op)


def script(function: Callable[..., Any]) -> Any:
    FUNCTIONS.append(_script(function))
    return FUNCTIONS[-1]


def floats(*values: float) -> Floats:
    return op.Constant(value_floats=[float(value) for value in values])


def integers(*values: Any) -> Integers:
    """From numbers, and from sizes that are known only when the file runs."""
    parts = [
        op.Constant(value_ints=[one]) if isinstance(one, int) else op.Reshape(one, [1]) for one in values
    ]
    return op.Concat(*parts, axis=0)


@script
def where_true(flags: Flags) -> Integers:
    return op.Squeeze(op.NonZero(flags), [0])


@script
def count_up(vector: Integers) -> Integers:
    return op.Range(0, op.Size(vector), 1)


@script
def best_first(scores: Floats) -> Integers:
    """TopK gives ties to the lower index."""
    _scores, order = op.TopK(scores, op.Shape(scores))
    return order


@script
def least_first(keys: Integers) -> Integers:
    _keys, order = op.TopK(keys, op.Shape(keys), largest=0)
    return order
