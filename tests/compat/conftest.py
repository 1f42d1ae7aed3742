"""`install()` cannot be undone, so only subprocesses call it. Here the adapters are lent for one test."""

from unittest.mock import patch

import pytest
import torch

from benchmarks.peers.mmcv_ext import extension
from surefoot.compat._mmcv import extension as adapters


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def mmcv():
    """`mmcv.ops`, over our adapters."""
    pytest.importorskip("mmcv", reason="needs benchmarks/peers/requirements.txt")
    with patch.dict(vars(extension()), {name: getattr(adapters, name) for name in adapters.__all__}):
        yield pytest.importorskip("mmcv.ops")
