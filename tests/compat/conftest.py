"""`install()` cannot be undone, so only subprocesses call it. Here the adapters are lent for one test."""

import importlib.util
import sys
from unittest.mock import patch

import pytest
import torch

from benchmarks.peers.mmcv_ext import extension
from surefoot.compat._installing import PACKAGES, watch
from surefoot.compat._mmcv import extension as adapters
from surefoot.compat._stand_ins import StandIns


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def mmcv():
    """`mmcv.ops`, over our adapters."""
    pytest.importorskip("mmcv", reason="needs benchmarks/peers/requirements.txt")
    with patch.dict(vars(extension()), {name: getattr(adapters, name) for name in adapters.__all__}):
        yield pytest.importorskip("mmcv.ops")


@pytest.fixture
def lend(monkeypatch):
    """`lend("spconv")` does for one test what `install()` does for a package, and gives the import hook."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(importlib.util, "find_spec", importlib.util.find_spec)
    served = []

    def lend(*given):
        packages = [PACKAGES[each] if isinstance(each, str) else each for each in given]
        sys.meta_path.insert(0, hook := StandIns(packages))
        for package in packages:
            watch(package, hook)
            served.extend(package.homes)
        return hook

    yield lend
    for name in served:
        sys.modules.pop(name, None)
