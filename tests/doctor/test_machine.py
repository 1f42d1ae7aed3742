"""Each thing that the machine can lack is named, with its remedy."""

import runpy
import sys
from types import SimpleNamespace

import numba
import pytest

from surefoot._doctor import machine
from surefoot._doctor.gpus import Driver, ask_driver, gpu_problems

H100 = Driver("580.1", ["H100"])
CUDA_13 = {"version": "2.11.0", "cuda": "13.0"}
ROCM_7 = {"version": "2.14.1", "cuda": None, "hip": "7.2"}
UNSEEN = {"devices": [], "architectures": ["sm_75", "sm_90"], "complaint": None}


@pytest.fixture
def unwritable(tmp_path):
    """A folder inside a file, since permissions do not stop root."""
    (tmp_path / "file").touch()
    return tmp_path / "file" / "cache"


def with_remedy(found, phrase):
    return [problem for problem in found if phrase in problem.remedy]


@pytest.mark.parametrize(("has_gpu", "severity"), [(True, "error"), (False, "warning")])
def test_no_c_compiler(has_gpu, severity, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    (found,) = with_remedy(machine.triton_problems(has_gpu=has_gpu), "Install gcc")
    assert found.severity == severity
    monkeypatch.setenv("CC", sys.executable)
    assert not with_remedy(machine.triton_problems(has_gpu=has_gpu), "Install gcc")


def test_windows_needs_no_c_compiler_and_has_no_apt(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="win32", version_info=sys.version_info))
    monkeypatch.setattr(machine.sysconfig, "get_paths", lambda _: {"include": tmp_path})
    (found,) = machine.triton_problems(has_gpu=True)
    assert "Python.h" in found.problem and "apt" not in found.remedy


@pytest.mark.parametrize("variable", ["TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "SUREFOOT_CACHE"])
def test_a_read_only_cache(variable, unwritable, tmp_path, monkeypatch):
    def examine(folder):
        monkeypatch.setenv(variable, str(folder))
        return with_remedy([*machine.triton_problems(has_gpu=True), *machine.cache_problems()], variable)

    assert str(unwritable) in examine(unwritable)[0].problem
    assert examine(tmp_path / "new" / "cache") == []
    assert not (tmp_path / "new").exists()


def test_cpu_kernels_run_with_no_cache_to_write_to(unwritable, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(unwritable))
    monkeypatch.setenv("XDG_CACHE_HOME", str(unwritable))
    monkeypatch.setenv("HOME", str(unwritable))
    (tmp_path / "__pycache__").touch()
    source = "from surefoot._runtime.pool import cpu_kernel\n@cpu_kernel\ndef twice(x):\n    return 2 * x\n"
    (tmp_path / "kernel.py").write_text(source)
    twice = runpy.run_path(str(tmp_path / "kernel.py"))["twice"]
    assert twice(21) == 42
    assert twice.signatures
    assert twice.stats.cache_path is None


def test_little_shared_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(machine, "_LEAST_SHARED_BYTES", 2**62)
    assert with_remedy(machine.shared_memory_problems(), "--shm-size")


@pytest.mark.parametrize(
    ("script", "driver"),
    [
        ("echo '580.1, H100'; echo '580.1, A10'", Driver("580.1", ["H100", "A10"])),
        ("echo 'version mismatch'; exit 18", Driver(complaint="version mismatch")),
        (None, Driver()),
    ],
)
def test_what_nvidia_smi_says(script, driver, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    assert ask_driver() == driver


def seeing(*capability):
    return UNSEEN | {"devices": [{"name": "Card", "capability": capability}]}


@pytest.mark.parametrize(
    ("driver", "build", "seen", "severity", "phrase"),
    [
        (H100, CUDA_13 | {"cuda": None}, UNSEEN, "error", "built without CUDA"),
        (Driver("550.54", ["H100"]), CUDA_13, UNSEEN, "error", "Install driver 580"),
        (Driver(complaint="version mismatch"), CUDA_13, UNSEEN, "error", "restart"),
        (
            H100,
            CUDA_13,
            UNSEEN | {"complaint": "unknown error"},
            "error",
            "cannot use the H100: unknown error",
        ),
        (H100, CUDA_13, UNSEEN, "warning", "hides the H100"),
        (H100, CUDA_13, seeing(12, 0), "error", "Card is sm_120"),
        (H100, CUDA_13, seeing(7, 5), "warning", "sm_80 and later"),
        (Driver(), ROCM_7, seeing(9, 4), "warning", "never run on an AMD GPU"),
        (Driver(), ROCM_7, UNSEEN, "warning", "rocminfo"),
    ],
)
def test_why_a_gpu_cannot_be_used(driver, build, seen, severity, phrase, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (found,) = gpu_problems(driver, build, seen)
    assert found.severity == severity
    assert phrase in f"{found.problem} {found.remedy}"


def test_a_working_gpu_or_none_at_all_is_no_problem():
    assert not [*gpu_problems(H100, CUDA_13, seeing(9, 0)), *gpu_problems(Driver(), CUDA_13, UNSEEN)]
