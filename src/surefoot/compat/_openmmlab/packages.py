"""Finding the package behind a config base such as `mmdet::`. mmengine asks `pkg_resources`, now gone."""

import sys
from importlib.metadata import packages_distributions
from importlib.util import find_spec
from pathlib import Path


def find_without_setuptools() -> None:
    theirs = sys.modules["mmengine.utils.package_utils"]
    holders = [module for name, module in sys.modules.items() if name.partition(".")[0] == "mmengine"]
    for ours in (is_installed, get_installed_path):
        original = getattr(theirs, ours.__name__)
        for module in holders:
            if vars(module).get(ours.__name__) is original:
                setattr(module, ours.__name__, ours)


def is_installed(package: str) -> bool:
    return _folder(package) is not None


def get_installed_path(package: str) -> str:
    if (folder := _folder(package)) is None:
        raise ModuleNotFoundError(f"{package} is not installed: pip install {package}", name=package)
    return str(folder)


def _folder(package: str) -> Path | None:
    """`package` is a module's name, such as mmseg, or a distribution's, such as mmsegmentation."""
    if (spec := find_spec(package)) and spec.origin:
        return Path(spec.origin).parent
    for module, distributions in packages_distributions().items():
        if package in distributions and module.isidentifier() and (spec := find_spec(module)) and spec.origin:
            return Path(spec.origin).parent
    return None
