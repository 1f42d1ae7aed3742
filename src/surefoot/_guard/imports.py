"""Acting when a module is imported, without importing it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Surroundings = Callable[[], AbstractContextManager[object]]


def when_imported(name: str, action: Callable[[], object]) -> Callable[[], None]:
    """Call `action` once module `name` has loaded, which may be now. Returns a function that calls it off."""
    watcher = _Watcher(name, action)
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, watcher)
    return watcher.stop


def while_importing(name: str, surroundings: Surroundings) -> None:
    """If module `name` is yet to load, run its body inside `surroundings()`."""
    if name not in sys.modules:
        sys.meta_path.insert(0, _Watcher(name, lambda: None, surroundings))


class _Watcher:
    def __init__(
        self, name: str, action: Callable[[], object], surroundings: Surroundings = nullcontext
    ) -> None:
        self._name, self._action, self._surroundings = name, action, surroundings

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self._loading)  # type: ignore[assignment]
                return spec
        return None

    def stop(self) -> None:
        # A new list, because an import under way is walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    @contextmanager
    def _loading(self) -> Iterator[None]:
        with self._surroundings():
            yield
        if self in sys.meta_path:
            self.stop()
            self._action()


class _Loader:
    """Stands in for a loader until the module runs. A spec may be looked up and never loaded."""

    def __init__(self, real: Any, around: Surroundings) -> None:
        self._real, self._around = real, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._real
        with self._around():
            self._real.exec_module(module)
