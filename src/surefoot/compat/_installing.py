"""What `install` changes. It runs as every guarded interpreter starts, so it only sets import hooks."""

import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from typing import Any

from surefoot._guard.imports import when_imported, while_importing
from surefoot.compat._stand_ins import Package, StandIns
from surefoot.errors import InputError, _unknown_name

_FOLDERS = sorted(
    entry.name
    for entry in os.scandir(sys.modules[__package__].__path__[0])
    if entry.is_dir() and not entry.name.startswith(("__", "."))
)
PACKAGES: dict[str, Package] = {
    package.name: package
    for folder in _FOLDERS
    for package in getattr(import_module(f"{__package__}.{folder}"), "PACKAGES", ())
}
_STAND_INS = StandIns(PACKAGES.values())


def install(replace: str | Iterable[str] = ()) -> None:
    """Stand in for compiled packages, such as mmcv's and spconv, in this process and its workers.

    Call it before importing them. It imports nothing itself, and a second call only adds to `replace`. An
    installed package that imports is left in place, except the compiled parts of mmcv and detectron2, and
    torchsparse 1.

    Args:
        replace: Packages to stand in for even if they are installed and work, such as `["spconv"]`.

    Raises:
        InputError: A name is unknown, or an original that would be replaced is already loaded.

    Example:
        >>> surefoot.compat.install()
        >>> import torchsparse.nn
        >>> torchsparse.nn.Conv3d(4, 16, kernel_size=3).kernel.shape
        torch.Size([27, 4, 16])
    """
    names = replaceable([replace] if isinstance(replace, str) else replace, "surefoot.compat.install")
    is_first = _STAND_INS not in sys.meta_path
    if (is_first or names) and (name := _STAND_INS.too_late_for(names)):
        hint = "Call install() above the script's other imports, or use: surefoot run --drop-in SCRIPT"
        problem = f"{name} is already imported, so it is too late to replace it"
        raise InputError(problem, source="surefoot.compat.install", value=name, hint=hint)
    _STAND_INS.replaced.update(names)
    if is_first:
        sys.meta_path.insert(0, _STAND_INS)
        for package in PACKAGES.values():
            watch(package, _STAND_INS)
        when_imported("multiprocessing.process", _pass_to_children)


def replaceable(names: Iterable[str], source: str) -> list[str]:
    """`names`, once each is known to have a stand-in."""
    names, known = list(names), [name for name, package in PACKAGES.items() if package.homes]
    for name in names:
        if name not in known:
            raise _unknown_name("package", name, known, source)
    return names


def offered(module: str, importer: str) -> list[str] | None:
    """The names in our stand-in for `module`, or None if `importer` would find none."""
    package = _STAND_INS.owners.get(module)
    if package is None or (package.only_for and importer not in package.only_for):
        return None
    return list(import_module(f"{__package__}.{package.homes[module]}").__all__)


def watch(package: Package, stand_ins: StandIns) -> None:
    for name, surroundings in package.allowances.items():
        while_importing(name, surroundings)
    for name, mend in package.mends.items():
        when_imported(name, _calling(mend))
    for name in package.only_for:
        while_importing(name, partial(stand_ins.lending, package))
    for name in package.hidden_from:
        while_importing(name, partial(stand_ins.hiding, package))
        when_imported(name, partial(stand_ins.hide_from_find_spec, package, name))


def _calling(path: str) -> Callable[[], None]:
    module, _, function = path.rpartition(".")
    return lambda: getattr(import_module(f"{__package__}.{module}"), function)()


def _pass_to_children() -> None:
    """A spawned process unpickles its parent's `_config` before its target, which may import mmcv."""
    sys.modules["multiprocessing.process"].current_process()._config["surefoot"] = _InstallsWhenUnpickled()


class _InstallsWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return _install_in_child, (sorted(_STAND_INS.replaced),)


def _install_in_child(replace: list[str]) -> _InstallsWhenUnpickled:
    install(replace)
    return _InstallsWhenUnpickled()
