"""The stand-in for `mmcv._ext`, the compiled module that mmcv-lite lacks."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_NAME = "mmcv._ext"


class _AbsentOps(ModuleType):
    """Has every name that mmcv looks for on import. One that was not set raises when it is called."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*args: Any, **kwargs: Any) -> None:
            raise RuntimeError(f"mmcv's {name} is compiled, and mmcv-lite does not have it")

        return absent


def extension() -> ModuleType:
    """Call it before importing a peer. mmcv runs whatever kernels are set on the result."""
    if _NAME not in sys.modules and find_spec(_NAME) is None:
        sys.modules[_NAME] = _AbsentOps(_NAME)
        sys.modules[_NAME].__spec__ = ModuleSpec(_NAME, loader=None)
    return import_module(_NAME)
