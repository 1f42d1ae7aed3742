"""What the tests of `--trace` share: faults with their origins, our extension, and a stand-in for a GPU."""

import importlib.util
import linecache
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

import surefoot
from surefoot._guard import gpu

SOURCE = Path(__file__).with_name("overrun.cu")
ILLEGAL = "CUDA error: an illegal memory access was encountered\nCUDA kernel errors might be reported later"


def traced_report(program):
    with pytest.raises(surefoot.InputError) as caught, surefoot.guard(trace=True):
        program()
    return caught.value.report


def text_at(place):
    return linecache.getline(place["file"], place["line"]).strip()


def build_extension(folder, compiler, *flags):
    headers = Path(sysconfig.get_path("include"))
    if not (shutil.which(compiler) and (headers / "Python.h").exists()):
        pytest.skip(f"needs {compiler} and Python's headers")
    folder.mkdir(exist_ok=True)
    if compiler == "nvcc":
        words = ["-Xcompiler=-fPIC", SOURCE]
    else:  # With no GPU code, it is the link to torch that makes it an extension.
        torch_libraries = Path(torch.__file__).parent / "lib"
        words = ["-fPIC", "-xc++", SOURCE, "-Wl,--no-as-needed", f"-L{torch_libraries}", "-lc10"]
    subprocess.run(
        [compiler, "-shared", f"-I{headers}", *words, *flags, "-o", folder / "overrun.so"], check=True
    )
    return folder / "overrun.so"


def load_extension(path):
    """As `torch.utils.cpp_extension.load` does, which leaves it out of `sys.modules`."""
    spec = importlib.util.spec_from_file_location("overrun", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class PretendGpu:
    """Answers the tracer's questions as an H100 would. `fault` shows from wait number `sound_waits` on."""

    def __init__(self, monkeypatch, *, fault=None, sound_waits=0, refusal=None, free=70 * 2**30):
        self.fault, self.sound_waits, self.refusal = fault, sound_waits, refusal
        monkeypatch.setattr(gpu, "wait_for_everything", self.wait)
        monkeypatch.setattr(gpu, "raise_refused_launch", self.launch)
        monkeypatch.setattr(gpu, "current", lambda: 0)
        monkeypatch.setattr(gpu, "capability", lambda: (9, 0))
        monkeypatch.setattr(gpu, "memory", lambda: (free, 80 * 2**30, 2**30))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_90"])

    def wait(self, devices=()):
        self.sound_waits -= 1
        if self.fault and self.sound_waits < 0:
            raise torch.AcceleratorError(self.fault)

    def launch(self):
        refusal, self.refusal = self.refusal, None
        if refusal:
            raise torch.AcceleratorError(refusal)
