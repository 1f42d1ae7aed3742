"""An empty `mmcv._ext`, so that a peer runs on kernels of the caller's choice and never on ours unawares."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType

from surefoot.compat._stand_ins import absent_operators

_NAME = "mmcv._ext"


def extension() -> ModuleType:
    """Call it before importing a peer. mmcv runs whatever kernels are set on the result."""
    if _NAME not in sys.modules and find_spec(_NAME) is None:
        sys.modules[_NAME] = module_from_spec(ModuleSpec(_NAME, loader=None))
        vars(sys.modules[_NAME])["__getattr__"] = absent_operators(_NAME)
    return import_module(_NAME)
