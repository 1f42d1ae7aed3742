"""The names in `spconv.pytorch`."""

from surefoot.compat._spconv import containers, layers
from surefoot.compat._spconv.release import ConvAlgo
from surefoot.compat._spconv.tensors import SparseConvTensor

_NAMES = {name: getattr(containers, name) for name in containers.__all__} | layers.LAYERS
globals().update(_NAMES)

__all__ = ["ConvAlgo", "SparseConvTensor", *_NAMES]
