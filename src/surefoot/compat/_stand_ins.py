"""Serving our modules under other packages' names."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from surefoot.compat._torchsparse.release import is_left_in_place


class StandIns:
    """An import hook. `homes` maps each name to the module in this package whose `__all__` it offers."""

    def __init__(self, homes: Mapping[str, str]) -> None:
        self._homes = homes

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in self._homes or self.gives_way(name):
            return None
        has_children = any(other.startswith(f"{name}.") for other in self._homes)
        return ModuleSpec(name, self, origin=__file__, is_package=has_children)  # type: ignore[arg-type]

    def gives_way(self, name: str) -> bool:
        """Whether `name` is part of a torchsparse that we do not replace."""
        if name.partition(".")[0] != "torchsparse":
            return False
        if loaded := sys.modules.get("torchsparse"):
            spec = loaded.__spec__
            return (
                spec is not None and spec.loader is not self and (name != spec.name or is_left_in_place(spec))
            )
        # The finders before this one may be those that called it.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, None) for finder in later if hasattr(finder, "find_spec"))
        return is_left_in_place(next(filter(None, specs), None))

    def create_module(self, _spec: ModuleSpec) -> None:
        """Python's own kind of module will do."""

    def exec_module(self, module: ModuleType) -> None:
        home = import_module(f"{__package__}.{self._homes[module.__name__]}")
        vars(module).update({name: getattr(home, name) for name in home.__all__}, __file__=home.__file__)
        vars(module).setdefault("__getattr__", partial(self._child, module.__name__))

    def _child(self, parent: str, name: str) -> ModuleType:
        """The originals import their submodules, so callers use those without importing them."""
        if f"{parent}.{name}" not in self._homes:
            raise AttributeError(f"Surefoot stands in for {parent}, and does not provide {name!r}")
        return import_module(f"{parent}.{name}")


def absent_operators(module: str) -> Callable[[str], Callable[..., NoReturn]]:
    """A `__getattr__` for `module`, with which any operator imports, and says that it is absent if called."""

    def find(name: str) -> Callable[..., NoReturn]:
        if name.startswith("_"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")

        def absent(*_arguments: Any, **_keywords: Any) -> NoReturn:
            raise NotImplementedError(
                f"{module}.{name} is not provided by Surefoot. Choose a model that does not use it, "
                f"or run without --drop-in and install(), on a compiled {module.partition('.')[0]}."
            )

        return absent

    return find
