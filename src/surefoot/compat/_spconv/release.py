"""The top of the package, which callers import to learn its version."""

from enum import Enum

__version__ = "2.3.8"  # OpenPCDet reads all after "2." as a float, so it can have no suffix.
SPCONV_VERSION_NUMBERS = [2, 3, 8]
ALL_WEIGHT_IS_KRSC = True
SPCONV_USE_DIRECT_TABLE = SPCONV_ALLOW_TF32 = False  # Callers set these, to no effect here.


class ConvAlgo(Enum):
    """All run the same kernels here."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


__all__ = [
    "ALL_WEIGHT_IS_KRSC",
    "SPCONV_ALLOW_TF32",
    "SPCONV_USE_DIRECT_TABLE",
    "SPCONV_VERSION_NUMBERS",
    "ConvAlgo",
    "__version__",
]
