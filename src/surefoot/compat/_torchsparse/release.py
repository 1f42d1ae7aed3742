"""Which release the program was written for. That decides the voxels of a strided convolution."""

import os
import sys

from surefoot.errors import _unknown_name

_VARIABLE = "SUREFOOT_TORCHSPARSE"
_ONLY_IN_1_1 = (".sparse_tensor", ".point_tensor", ".utils.kernel_region", ".utils.helpers")

old_keywords_seen: set[str] = set()


def is_1_1() -> bool:
    """As the variable says, or else if the program uses a module or keyword that 1.4 does not have."""
    if asked := os.environ.get(_VARIABLE):
        if asked not in ("1.1", "1.4"):
            raise _unknown_name("release", asked, ("1.1", "1.4"), _VARIABLE)
        return asked == "1.1"
    return bool(old_keywords_seen) or any(f"torchsparse{name}" in sys.modules for name in _ONLY_IN_1_1)
