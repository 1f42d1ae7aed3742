"""NumPy's files, with a row or a record for each point."""

import io
import math
import warnings
from pathlib import Path

import numpy as np

from surefoot.data._io.clouds.records import CUT_SHORT, MAX_POINTS, Properties
from surefoot.errors import InputError

_MAX_COLUMNS = 64
_FORM = "Save an array of shape (points, 3) or wider, whose columns start x y z intensity."


def read_npy(content: bytes, path: Path) -> np.ndarray | Properties:
    """`(P, 3)` or wider, or the named fields. An organised cloud, `(H, W, columns)`, is flattened."""
    array = load_array(content, path, _FORM)
    if array.dtype.names:
        fields = {name.lower(): array.reshape(-1)[name] for name in array.dtype.names}
        return {name: values.copy() for name, values in fields.items() if values.dtype.kind in "fiub"}
    if array.shape == (0,):
        return np.empty((0, 3), np.float32)
    if array.dtype.kind not in "fiu" or array.ndim not in (2, 3) or not 3 <= array.shape[-1] <= _MAX_COLUMNS:
        problem = f"has the wrong width or type: it holds {array.dtype} of shape {array.shape}"
        raise InputError(problem, source=path, hint=_FORM)
    return array.reshape(-1, array.shape[-1])


def load_array(content: bytes, path: Path, hint: str) -> np.ndarray:
    """Not `np.load`, which allocates whatever the header claims."""
    file, formats = io.BytesIO(content), np.lib.format
    try:
        major, _ = formats.read_magic(file)
        with warnings.catch_warnings(action="ignore"):
            read_header = formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0
            shape, by_columns, dtype = read_header(file)
    except Exception:  # the header is Python source, and its parser raises many kinds
        raise InputError("is not a .npy file", source=path, hint=hint) from None
    if dtype.hasobject:
        raise InputError("holds pickled objects, which are never loaded", source=path, hint=hint)
    if shape and shape[0] > MAX_POINTS:
        raise InputError(f"has more than the limit of {MAX_POINTS:,} points", source=path, hint=CUT_SHORT)
    if content.startswith(formats.MAGIC_PREFIX, file.tell() + math.prod(shape) * dtype.itemsize):
        raise InputError("holds several arrays, saved one after another", source=path, hint=hint)
    try:
        values = np.frombuffer(content, dtype, math.prod(shape), file.tell())
        return values.reshape(shape, order="F" if by_columns else "C")
    except (ValueError, OverflowError):
        raise InputError(f"does not hold the {shape} of its header", source=path, hint=CUT_SHORT) from None
