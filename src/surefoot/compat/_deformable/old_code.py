"""What else stops DETR's descendants, which share a module `util.misc`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from surefoot._guard.imports import when_imported


class _Version(str):
    """They read three characters of it, and so take 0.29 for 0.2. In every other way it is the real one."""

    def __getitem__(self, key: Any) -> str:
        return "0.9" if key == slice(3) and self.startswith("0.") else super().__getitem__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _mend() -> None:
    from argparse import Namespace

    import torch

    torchvision: Any = sys.modules["torchvision"]
    torchvision.__version__ = _Version(torchvision.__version__)
    torch.serialization.add_safe_globals([Namespace])  # Their checkpoints hold the command's arguments.


@contextmanager
def as_detr_expects() -> Iterator[None]:
    call_off = when_imported("torchvision", _mend)
    try:
        yield
    finally:
        call_off()
