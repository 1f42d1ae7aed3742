"""A missing Triton is reported with advice that brings one, by the operators and by the doctor."""

import sys
from importlib.metadata import requires

import pytest
import torch

from surefoot._doctor import examination
from surefoot._doctor.probe import Outcome
from surefoot._runtime import declare


def advice(monkeypatch, platform, version, hip=None):
    with monkeypatch.context() as patch:
        patch.setattr(declare, "find_spec", lambda _: None)
        patch.setattr(torch, "__version__", version)
        patch.setattr(torch.version, "hip", hip)
        patch.setattr(sys, "platform", platform)
        with pytest.raises(ModuleNotFoundError, match="need Triton") as caught:
            declare._load.__wrapped__("surefoot.ops._boxes", on_gpu=True)
        found = {"torch": Outcome({"version": version, "hip": hip}), "triton": Outcome(failure="missing")}
        (problem,) = examination._library_problems(found, has_gpu=True)
    assert problem.remedy in str(caught.value)
    return problem.remedy


@pytest.mark.parametrize(
    ("build", "phrase"),
    [
        (("linux", "2.11.0+cu130"), "Reinstall torch, whose CUDA builds"),
        (("linux", "2.14.1+rocm7.2", "7.2"), "ROCm build, which brings triton-rocm"),
        (("win32", "2.11.0+cu130"), 'pip install "triton-windows==3.6.*"'),
        (("win32", "2.99.0"), "triton-windows that its README pairs with this torch"),
    ],
)
def test_the_advice_fits_the_platform(build, phrase, monkeypatch):
    assert phrase in advice(monkeypatch, *build)


def test_windows_is_told_the_triton_that_this_torch_brings_on_linux(monkeypatch):
    pins = [pin for pin in requires("torch") if pin.startswith("triton")]
    said = advice(monkeypatch, "win32", str(torch.__version__))
    if not pins or "==" not in said:
        pytest.skip("this torch brings no Triton, or is newer than Surefoot")
    assert f"={said.partition('==')[2].partition('*')[0]}" in pins[0]
