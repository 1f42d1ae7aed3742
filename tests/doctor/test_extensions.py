"""Real libraries, built against a stand-in for torch."""

import sysconfig

import pytest

from surefoot._doctor.extensions import InstalledTorch, extension_problems
from surefoot._doctor.installed import torch_extensions
from surefoot._guard import binaries
from tests.guard.libraries import build

KEPT, DROPPED = "_ZN3c104keptEv", "_ZN3c107droppedEv"
OWN_NAME = "_C" + sysconfig.get_config_var("EXT_SUFFIX")


def stand_in(path, *flags):
    return build(path, f"void {KEPT}(void) {{}}", f"-Wl,-soname,{path.name}", *flags)


def extension(path, *needs, symbol=KEPT):
    return build(path, f"void {symbol}(void); void run(void) {{ {symbol}(); }}", *needs)


@pytest.fixture(scope="module")
def torch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lib")
    stand_in(folder / "libc10.so")
    stand_in(folder / "libc10_cuda.so", stand_in(folder / "libcudart.so.13"))
    return InstalledTorch(folder)


def problems(torch, *libraries, gpus=None):
    return list(extension_problems("ext", libraries, torch, gpus or {}))


def test_a_matching_extension_passes(torch, tmp_path):
    assert problems(torch, extension(tmp_path / OWN_NAME, *torch.libraries.values())) == []


def test_a_symbol_that_this_torch_lacks(torch, tmp_path):
    (found,) = problems(torch, extension(tmp_path / OWN_NAME, torch.libraries["libc10.so"], symbol=DROPPED))
    assert found.severity == "error"
    assert f"built for another torch: this one lacks the symbol {DROPPED}" in found.problem
    assert "--no-build-isolation" in found.remedy


def test_a_library_that_this_torch_lacks(torch, tmp_path):
    (found,) = problems(torch, extension(tmp_path / OWN_NAME, stand_in(tmp_path / "libtorch_cuda_cu.so")))
    assert "it needs libtorch_cuda_cu.so" in found.problem


@pytest.mark.parametrize(("flags", "severity"), [([], "error"), (["-Wl,-rpath,$ORIGIN"], "warning")])
def test_another_cuda_is_an_error_unless_it_can_be_found(flags, severity, torch, tmp_path):
    (found,) = problems(torch, extension(tmp_path / OWN_NAME, stand_in(tmp_path / "libcudart.so.7"), *flags))
    assert found.severity == severity
    assert "built for CUDA 7" in found.problem


def test_another_python_matters_only_without_a_build_for_this_one(torch, tmp_path):
    old = extension(tmp_path / "_C.cpython-38-x86_64-linux-gnu.so", symbol=DROPPED)
    assert "another Python, 3.8" in problems(torch, old)[0].problem
    assert problems(torch, old, extension(tmp_path / OWN_NAME)) == []


def test_another_architecture(torch, tmp_path, monkeypatch):
    old, new = extension(tmp_path / "old.so"), extension(tmp_path / "new.so")
    monkeypatch.setattr(binaries, "architectures", {old: {"sm_80"}, new: {"sm_90"}}.get)
    (found,) = problems(torch, old, gpus={"A10": (8, 6), "H100": (9, 0)})
    assert (found.severity, found.problem) == ("error", f"{old} was built for sm_80, but H100 is sm_90")
    assert "TORCH_CUDA_ARCH_LIST=9.0" in found.remedy
    assert [found.severity for found in problems(torch, old, new, gpus={"H100": (9, 0)})] == ["warning"]


def test_extensions_are_found_where_python_would_import_them(torch, tmp_path):
    project, installed, c10 = tmp_path / "project", tmp_path / "site-packages", torch.libraries["libc10.so"]
    own = extension(project / "ops" / "deep" / OWN_NAME, c10)
    (project / "ops" / "__init__.py").touch()
    alone = extension(installed / "alone.so", c10)
    for passed_over in (installed / "ops", installed / "torch", project / "data"):
        extension(passed_over / OWN_NAME, c10)
    extension(installed / "unrelated" / OWN_NAME)
    assert torch_extensions([project, tmp_path / "absent", installed]) == {"ops": [own], "alone": [alone]}
