"""What older OpenMMLab code is shown. `benchmarks/projects/mmdetection2.py` runs the real thing."""

import sys
from types import ModuleType

import numpy as np
import pytest
import torch

from surefoot.compat._openmmlab import mmcv1
from surefoot.compat._openmmlab.versions import ALLOWANCES


@pytest.fixture
def fake(monkeypatch):
    def fake(name, **contents):
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        vars(module).update(contents)
        return module

    return fake


@pytest.mark.parametrize(
    ("toolbox", "shown"), [("mmyolo", ("2.0.1", "3.3.0")), ("mmocr", ("2.1.0", "3.1.0"))]
)
def test_a_toolbox_sees_accepted_versions_while_it_loads(fake, toolbox, shown):
    mmcv, mmdet = fake("mmcv", __version__="2.2.0"), fake("mmdet", __version__="3.3.0")
    with ALLOWANCES[toolbox]():
        assert (mmcv.__version__, mmdet.__version__) == shown
    assert (mmcv.__version__, mmdet.__version__) == ("2.2.0", "3.3.0")


def test_imgaug_is_lent_numpys_old_table():
    with ALLOWANCES["imgaug"]():
        assert np.float32 in vars(np)["sctypes"]["float"] and np.uint8 in vars(np)["sctypes"]["uint"]
    assert "sctypes" not in vars(np)


def test_mmcv_1_keeps_its_old_arguments(fake):
    scatter = fake("mmcv.parallel._functions", _get_stream=lambda device: device)
    config = fake("mmcv.utils.config", FormatCode=lambda text, style_config: (text, style_config))
    mmcv1.accept_device_numbers()
    mmcv1.format_without_verifying()
    assert scatter._get_stream(1) == scatter._get_stream(torch.device("cuda:1")) == torch.device("cuda:1")
    assert config.FormatCode("a = 1", style_config="pep8", verify=True) == ("a = 1", "pep8")
