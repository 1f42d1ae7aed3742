"""Serving our modules under other packages' names."""

import importlib.util
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, NamedTuple, NoReturn

from surefoot._guard.imports import Surroundings


class Package(NamedTuple):
    """What we do for one package or project. Each folder of `compat` lists its own in `PACKAGES`.

    Those are read as every guarded interpreter starts, so they name our modules, and do not import them.
    """

    # As `--replace` takes it.
    name: str
    # Each module that we serve, and the module of `compat` whose `__all__` it offers.
    homes: Mapping[str, str] = {}
    # What to do about a name that we lack, which imports and fails when called.
    remedy: str | None = None
    # The only such names, if callers tell the package's releases apart by which names import.
    lacks: Collection[str] | None = None
    # Whether to keep an original, judged without importing it. By default, one that imports is kept.
    keeps: Callable[[ModuleSpec], bool] | None = None
    # Modules of libraries that probe for the package, and would compute something else on finding ours.
    hidden_from: tuple[str, ...] = ()
    # The only modules that find ours, as they load, if too many libraries probe for the package.
    only_for: tuple[str, ...] = ()
    # A module, and the function of `compat` to call once it has loaded.
    mends: Mapping[str, str] = {}
    # A module, and the surroundings that it needs while it loads.
    allowances: Mapping[str, Surroundings] = {}

    def root_of(self, module: str) -> str:
        """The outermost module that we serve around `module`."""
        return min((name for name in self.homes if f"{module}.".startswith(f"{name}.")), key=len)


def never(_original: ModuleSpec) -> bool:
    return False


class StandIns:
    """An import hook. `replaced` names the packages whose originals are passed over."""

    def __init__(self, packages: Iterable[Package]) -> None:
        self.replaced: set[str] = set()
        self.owners = {module: package for package in packages for module in package.homes}
        self._hidden: list[Package] = []
        self._lent: list[Package] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, _target: Any = None
    ) -> ModuleSpec | None:
        package = self.owners.get(name)
        if package is None or package in self._hidden or (package.only_for and package not in self._lent):
            return None
        has_children = any(other.startswith(f"{name}.") for other in self.owners)
        ours = ModuleSpec(name, self, origin=__file__, is_package=has_children)  # type: ignore[arg-type]
        if (root := package.root_of(name)) != name:
            return ours if root not in sys.modules or self._serves(root) else None
        # The finders before this one may be those that called it.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path) for finder in later if hasattr(finder, "find_spec"))
        original = next(filter(None, specs), None)
        if original is not None and original.origin is None:  # A mere folder, whose files stay importable.
            ours.submodule_search_locations = list(original.submodule_search_locations or ())
        elif original is not None and package.name not in self.replaced:
            if package.keeps is not None:
                return None if package.keeps(original) else ours
            ours.loader_state, ours.origin = original, original.origin
        return ours

    def too_late_for(self, replaced: Iterable[str]) -> str | None:
        """An original that has loaded, and that we would have replaced."""
        for name, package in self.owners.items():
            if sys.modules.get(name) is None or package.root_of(name) != name or self._serves(name):
                continue
            if name.count(".") > 1 and package.name not in replaced:  # Python code, which is no harm.
                continue
            spec = sys.modules[name].__spec__
            if package.name in replaced or (package.keeps and not (spec and package.keeps(spec))):
                return name
        return None

    def create_module(self, _spec: ModuleSpec) -> None:
        """Python's own kind of module will do."""

    def exec_module(self, module: Any) -> None:
        name, original = module.__name__, module.__spec__.loader_state
        package = self.owners[name]
        if original is not None and self._loads(original, package):
            return
        sys.modules[name], module.__spec__.origin = module, __file__
        home = import_module(f"{__package__}.{package.homes[name]}")
        vars(module).update({each: getattr(home, each) for each in home.__all__}, __file__=home.__file__)
        vars(module).setdefault("__getattr__", partial(self._missing, name))

    def _loads(self, original: ModuleSpec, package: Package) -> bool:
        """Import the original in place of ours. If that fails, leave none of it behind."""
        before = set(sys.modules)
        try:
            sys.modules[original.name] = module = importlib.util.module_from_spec(original)
            original.loader.exec_module(module)  # type: ignore[union-attr]
        except Exception as error:
            for name in _within(package, set(sys.modules) - before):
                del sys.modules[name]
            self.replaced.add(package.name)
            warnings.warn(f"Surefoot stands in for {original.origin}, which raised {error!r}", stacklevel=2)
            return False
        return True

    def _serves(self, name: str) -> bool:
        return getattr(sys.modules.get(name), "__loader__", None) is self

    def _missing(self, parent: str, name: str) -> Any:
        package = self.owners[parent]
        if f"{parent}.{name}" in package.homes:  # The originals import their submodules, so callers do not.
            return import_module(f"{parent}.{name}")
        is_lacking = not name.isupper() if package.lacks is None else name in package.lacks
        if not is_lacking or self._has_file(parent, name):
            raise AttributeError(not_provided(parent, name, package.remedy))
        return absent_operators(parent, package.remedy)(name)

    def _has_file(self, parent: str, name: str) -> bool:
        folders = vars(sys.modules[parent]).get("__path__") if parent in sys.modules else None
        return bool(folders and PathFinder.find_spec(name, folders))

    @contextmanager
    def hiding(self, package: Package) -> Iterator[None]:
        """Inside, imports find the original or nothing, even if ours has loaded."""
        ours = {name: sys.modules.pop(name) for name in package.homes if self._serves(name)}
        self._hidden.append(package)
        try:
            yield
        finally:
            self._hidden.remove(package)
            if ours or package.name in self.replaced:  # The prober keeps the original to itself.
                for name in _within(package, list(sys.modules)):
                    del sys.modules[name]
            sys.modules.update(ours)

    @contextmanager
    def lending(self, package: Package) -> Iterator[None]:
        """Imports find ours inside, and not afterwards."""
        self._lent.append(package)
        try:
            yield
        finally:
            self._lent.remove(package)
            for name in filter(self._serves, package.homes):
                del sys.modules[name]

    def hide_from_find_spec(self, package: Package, prober: str) -> None:
        """For probes made after `prober` has loaded. `find_spec` asks no hook about a loaded module."""
        real = importlib.util.find_spec

        def find_spec(name: str, *arguments: Any, **keywords: Any) -> ModuleSpec | None:
            frame = sys._getframe(1)
            while frame.f_globals is globals() and frame.f_back:
                frame = frame.f_back
            if name not in package.homes or frame.f_globals.get("__name__") != prober:
                return real(name, *arguments, **keywords)
            with self.hiding(package):
                return real(name, *arguments, **keywords)

        importlib.util.find_spec = find_spec


def _within(package: Package, modules: Iterable[str]) -> list[str]:
    return [name for name in modules if f"{name}.".startswith(tuple(f"{home}." for home in package.homes))]


def not_provided(module: str, name: str, remedy: str | None = None) -> str:
    remedy = remedy or f"run without --drop-in and install(), on a compiled {module.partition('.')[0]}"
    return f"{module}.{name} is not provided by Surefoot. Choose a model that does not use it, or {remedy}."


def absent_operators(module: str, remedy: str | None = None) -> Callable[[str], Callable[..., NoReturn]]:
    """A `__getattr__` for `module`, with which any operator imports, and says that it is absent if called."""

    def find(name: str) -> Callable[..., NoReturn]:
        if name.startswith("_"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")

        def absent(*_arguments: Any, **_keywords: Any) -> NoReturn:
            raise NotImplementedError(not_provided(module, name, remedy))

        # Callers derive from classes, and test for their instances.
        return type(name, (), {"__new__": absent}) if name[0].isupper() else absent

    return find
