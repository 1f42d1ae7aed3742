"""Which release the program was written for. We serve 1.1 and 1.4, and leave 2.x alone."""

import os
import re
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path

from surefoot.errors import _unknown_name

VARIABLE = "SUREFOOT_TORCHSPARSE"
_ONLY_IN_1_1 = (".sparse_tensor", ".point_tensor", ".utils.kernel_region", ".utils.helpers")

old_keywords_seen: set[str] = set()


def is_1_1() -> bool:
    """As the variable says, or else if the program uses a module or keyword that 1.4 does not have."""
    if asked := os.environ.get(VARIABLE):
        if asked not in ("1.1", "1.4"):
            raise _unknown_name("release", asked, ("1.1", "1.4"), VARIABLE)
        return asked == "1.1"
    return bool(old_keywords_seen) or any(f"torchsparse{name}" in sys.modules for name in _ONLY_IN_1_1)


def is_left_in_place(original: ModuleSpec) -> bool:
    """Whether this torchsparse is 2.0 or later, and no other release was asked for. It is not imported."""
    if original.origin is None or os.environ.get(VARIABLE):
        return False
    from importlib.metadata import distributions

    package = Path(original.origin).parent
    with suppress(OSError):
        if found := re.search(rb"__version__\W+(\d+)\.", (package / "version.py").read_bytes()):
            return int(found[1]) >= 2
    # A build may have compiled that file.
    beside = distributions(name="torchsparse", path=[str(package.parent)])
    return any(not each.version.startswith(("0.", "1.")) for each in beside)
