"""Samples, datasets, the formats that they are read from, and transforms."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surefoot.data import transforms
    from surefoot.data._dataset import Dataset, Sample
    from surefoot.data._io.clouds import read_points
    from surefoot.data._io.images import read_image
    from surefoot.data._registry import open_dataset, register_format

__all__ = ["Dataset", "Sample", "open_dataset", "read_image", "read_points", "register_format", "transforms"]

# Loaded on first use, so that `surefoot --help` does not wait for OpenCV, nor `surefoot check` for torch.
_HOMES = {
    "Dataset": "_dataset",
    "Sample": "_dataset",
    "open_dataset": "_registry",
    "read_image": "_io.images",
    "read_points": "_io.clouds",
    "register_format": "_registry",
}


def __getattr__(name: str) -> Any:
    if name == "transforms":
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
