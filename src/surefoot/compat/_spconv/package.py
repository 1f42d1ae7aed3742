"""The names in `spconv.pytorch`."""

from surefoot.compat._spconv import containers, layers
from surefoot.compat._spconv.release import ConvAlgo
from surefoot.compat._spconv.tensors import SparseConvTensor
from surefoot.compat._stand_ins import absent_operators

_ABSENT = ("SparseGlobalAvgPool", "SparseGlobalMaxPool", *(f"SparseAvgPool{ndim}d" for ndim in (1, 2, 3)))
_NAMES = {name: getattr(containers, name) for name in containers.__all__} | layers.LAYERS
_NAMES |= {name: absent_operators("spconv.pytorch")(name) for name in _ABSENT}
globals().update(_NAMES)

__all__ = ["ConvAlgo", "SparseConvTensor", *_NAMES]
