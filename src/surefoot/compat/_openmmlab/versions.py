"""Version checks that refuse releases which work, passed for the length of one import."""

import collections.abc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib import import_module

from surefoot._guard.imports import Surroundings


@contextmanager
def _with_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name)
        vars(owner).update(before)


def _passing_for(package: str, accepted: str, refused: tuple[str, ...]) -> AbstractContextManager[None]:
    module = import_module(package)
    shown = accepted if module.__version__ in refused else module.__version__
    return _with_attribute(module, "__version__", shown)


# mmcv 2.2.0, its last release, changed nothing that the toolboxes use.
_with_accepted_mmcv = partial(_passing_for, "mmcv", "2.1.0", ("2.2.0",))
# Python 3.10 removed this alias.
with_old_sequence = partial(_with_attribute, collections, "Sequence", collections.abc.Sequence)


@contextmanager
def as_mmrotate_expects() -> Iterator[None]:
    """It and mmocr stop at mmdet 3.1, which refuses this mmcv. What they use is the same in 3.3."""
    with _passing_for("mmdet", "3.1.0", ("3.2.0", "3.3.0")), _with_accepted_mmcv():
        yield


def _with_scalar_types() -> AbstractContextManager[None]:
    """imgaug, which mmocr imports, reads a table that NumPy 2 removed."""
    np, codes = import_module("numpy"), {"int": "bhilq", "uint": "BHILQ", "float": "efdg"}
    table = {kind: [np.dtype(code).type for code in each] for kind, each in codes.items()}
    return _with_attribute(np, "sctypes", table)


# A module, and the surroundings that it needs while it loads.
ALLOWANCES: dict[str, Surroundings] = {
    "mmseg": _with_accepted_mmcv,
    "mmdet": _with_accepted_mmcv,
    "mmdet3d": _with_accepted_mmcv,
    "mmyolo": partial(_passing_for, "mmcv", "2.0.1", ("2.1.0", "2.2.0")),
    "imgaug": _with_scalar_types,
    "mmocr": as_mmrotate_expects,
    "mmrotate": as_mmrotate_expects,
    "mmrotate.models.detectors.refine_single_stage": with_old_sequence,
}
