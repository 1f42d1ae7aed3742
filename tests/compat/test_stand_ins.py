"""The rules that hold for every stand-in, on a package made up for the purpose."""

import copy
import sys
from argparse import Namespace
from importlib import import_module

import pytest
import torch
import torchvision

from surefoot import InputError, compat, ops
from surefoot.compat._installing import PACKAGES
from surefoot.compat._stand_ins import Package
from tests.guard.scripts import write
from tests.ops.specs.deform_attn import attention

HOME = "_spconv.release"
TOY = Package("toy", {"toy": HOME, "toy.part": HOME}, remedy="build toy", hidden_from=("toy_prober",))


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("toy")]:
        del sys.modules[name]


def install_original(site, body=""):
    write(site / "toy/__init__.py", f"from toy import part\n__version__ = 'original'\n{body}")
    write(site / "toy/part.py", "__version__ = 'original'")


def versions():
    return {import_module(name).__version__ for name in TOY.homes}


@pytest.mark.parametrize(("replaced", "expected"), [((), "original"), (("toy",), "2.3.8")])
def test_a_working_original_is_kept_unless_asked(site, lend, replaced, expected):
    install_original(site)
    hook = lend(TOY)
    hook.replaced.update(replaced)
    assert versions() == {expected}
    assert hook.too_late_for(["toy"]) == (None if replaced else "toy")
    assert hook.too_late_for([]) is None


def test_a_broken_original_is_replaced_whole(site, lend):
    install_original(site, "raise OSError('undefined symbol')")
    lend(TOY)
    with pytest.warns(UserWarning, match="undefined symbol"):
        assert versions() == {"2.3.8"}


def test_a_mere_folder_is_no_original_and_keeps_its_files(site, lend):
    write(site / "toy/script.py", "found = True")
    lend(TOY)
    from toy import script

    assert versions() == {"2.3.8"} and script.found


def test_a_name_that_we_lack_fails_when_called(site, lend):
    lend(TOY)
    from toy.part import Layer, function

    for lacking in (function, type("Derived", (Layer,), {})):
        with pytest.raises(NotImplementedError, match=r"toy\.part\.\w+ is not provided.* build toy"):
            lacking()
    assert not hasattr(sys.modules["toy"], "SOME_FLAG")


def test_a_programs_own_files_keep_their_errors(site, lend):
    lend("votenet", "tf_logger")
    for name in ("pointnet2", "tf_logger"):
        write(site / f"{name}.py", "1 / 0")
        with pytest.raises(ZeroDivisionError):
            import_module(name)


def test_a_built_extension_in_a_mere_folder_is_kept(site, lend):
    write(site / "pointnet2/_ext.py", "built = True")
    lend("votenet", "pointnet2")
    assert import_module("pointnet2._ext").built is True


@pytest.mark.parametrize("loaded_first", [False, True])
def test_a_library_that_probes_finds_nothing(site, lend, loaded_first):
    source = """
        import importlib.metadata, importlib.util
        try:
            import toy
        except ImportError:
            toy = None

        def probe():
            return toy, importlib.util.find_spec("toy"), list(importlib.metadata.distributions(name="toy"))
    """
    write(site / "toy_prober.py", source)
    lend(TOY)
    first = loaded_first and import_module("toy")
    prober = import_module("toy_prober")
    toy = import_module("toy")
    assert prober.probe() == (None, None, [])
    assert sys.modules["toy"] is toy is (first or toy)


def test_a_probe_does_not_undo_a_replacement(site, lend):
    install_original(site)
    write(site / "toy_prober.py", "import toy")
    lend(TOY).replaced.add("toy")
    assert import_module("toy_prober").toy.__version__ == "original" and versions() == {"2.3.8"}


def test_an_unknown_package_is_refused():
    with pytest.raises(InputError, match="spconv"):
        compat.install(replace=["spcnov"])


@pytest.mark.parametrize("name", PACKAGES)
def test_each_home_has_what_it_offers(name):
    for home in set(PACKAGES[name].homes.values()) - {"_detectron2.coco"}:  # That one imports detectron2.
        module = import_module(f"surefoot.compat.{home}")
        assert all(hasattr(module, each) for each in module.__all__)


def test_detrs_reading_of_torchvisions_version(site, lend, monkeypatch):
    monkeypatch.setattr(torchvision, "__version__", "0.29.1")
    monkeypatch.setattr(torch.serialization, "add_safe_globals", (allowed := []).extend)
    write(site / "toy_util.py", "import torchvision\nis_old = float(torchvision.__version__[:3]) < 0.7")
    lend(Package("toy", allowances={"toy_util": PACKAGES["DETR"].allowances["util.misc"]}))
    assert not import_module("toy_util").is_old and allowed == [Namespace]
    assert torchvision.__version__ == "0.29.1" and type(copy.copy(torchvision.__version__)) is str


def test_the_deformable_extension_returns_its_gradients(lend, device):
    lend("MultiScaleDeformableAttention")
    extension, call = import_module("MultiScaleDeformableAttention"), attention().to(device)
    expected, given = ops.ms_deform_attn(*call.args), [each.detach() for each in call.args]
    output = extension.ms_deform_attn_forward(*given, 64)
    found = [output, *extension.ms_deform_attn_backward(*given, output, 64)]
    torch.testing.assert_close(found, [expected, *torch.autograd.grad(expected, call.differentiable, output)])
