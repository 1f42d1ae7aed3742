"""What `install` changes. It runs as every guarded interpreter starts, so it only sets import hooks."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from surefoot._guard.imports import when_imported, while_importing
from surefoot.compat import _spconv, _torchsparse
from surefoot.compat._openmmlab import versions
from surefoot.compat._stand_ins import StandIns
from surefoot.errors import InputError

_COMPILED = ("mmcv._ext", "detectron2._C", "torchsparse")
_STAND_INS = StandIns(
    {
        "mmcv._ext": "_mmcv.extension",
        "mmdet3d.evaluation.functional.kitti_utils.rotate_iou": "_openmmlab.kitti",
        "detectron2._C": "_detectron2.extension",
        "detectron2.evaluation.fast_eval_api": "_detectron2.coco",
        **_spconv.HOMES,
        **_torchsparse.HOMES,
    }
)
# A module, and the function of ours to call once it has loaded.
_MENDS = {
    "torch": "_detectron2.declarations.declare",
    "mmengine.utils.package_utils": "_openmmlab.packages.find_without_setuptools",
    "mmengine": "_openmmlab.checkpoints.allow_in_checkpoints",
    "multiprocessing.process": "_installing.pass_to_children",
}


def install() -> None:
    """Stand in for the compiled parts of mmcv, detectron2 and torchsparse, in this process and its workers.

    Call it before importing them. It imports nothing itself, and a second call does nothing. An installed
    torchsparse 2.x is left in place.

    Raises:
        InputError: One of the compiled originals is already loaded.

    Example:
        >>> surefoot.compat.install()
        >>> import torchsparse.nn
        >>> torchsparse.nn.Conv3d(4, 16, kernel_size=3).kernel.shape
        torch.Size([27, 4, 16])
    """
    if _STAND_INS in sys.meta_path:
        return
    for name in _COMPILED:
        if name in sys.modules and not _STAND_INS.gives_way(name):
            hint = "Call install() above the script's other imports, or use: surefoot run --drop-in SCRIPT"
            problem = f"{name} is already imported, so it is too late to replace it"
            raise InputError(problem, source="surefoot.compat.install", value=name, hint=hint)
    sys.meta_path.insert(0, _STAND_INS)
    for name, surroundings in versions.ALLOWANCES.items():
        while_importing(name, surroundings)
    for name, mend in _MENDS.items():
        when_imported(name, _calling(mend))


def _calling(path: str) -> Callable[[], None]:
    module, _, function = path.rpartition(".")
    return lambda: getattr(import_module(f"{__package__}.{module}"), function)()


def pass_to_children() -> None:
    """A spawned process unpickles its parent's `_config` before its target, which may import mmcv."""
    sys.modules["multiprocessing.process"].current_process()._config["surefoot"] = _InstallsWhenUnpickled()


class _InstallsWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return _install_in_child, ()


def _install_in_child() -> _InstallsWhenUnpickled:
    install()
    return _InstallsWhenUnpickled()
