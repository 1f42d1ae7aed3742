"""A CPU kernel's cached code is used again exactly as long as its sources and the version are the same."""

import sys
from importlib import import_module, invalidate_caches

import numba
import pytest

from surefoot import _version

SOURCES = {
    "__init__": "",
    "constants": "STEP = 1\n",
    "unrelated": "",
    "helpers": (
        "from numba.extending import register_jitable\n"
        "from . import (\n    constants,\n)\n"
        "@register_jitable\ndef step(x):\n    return x + constants.STEP\n"
    ),
    "cpu": (
        "from surefoot._runtime.pool import cpu_kernel\n"
        "from upgraded.helpers import step\n"
        "@cpu_kernel\ndef kernel(x):\n    return step(x)\n"
    ),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Changes files of a package, and calls its kernel as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (tmp_path / "upgraded").mkdir()

    def run(**sources):
        for name, source in sources.items():
            (tmp_path / "upgraded" / f"{name}.py").write_text(source)
        invalidate_caches()
        kernel = import_module("upgraded.cpu").kernel
        result = kernel(10)
        for name in [name for name in sys.modules if name.startswith("upgraded")]:
            del sys.modules[name]
        return result, "cached" if kernel.stats.cache_hits else "compiled"

    assert run(**SOURCES) == (11, "compiled")
    return run


def test_a_change_in_any_file_that_it_uses_compiles_it_again(install, monkeypatch):
    assert install(unrelated="OTHER = 1") == (11, "cached")
    assert install(constants="STEP = 2\n") == (12, "compiled")
    assert install(helpers=SOURCES["helpers"].replace("+", "*")) == (20, "compiled")
    assert install() == (20, "cached")
    monkeypatch.setattr(_version, "__version__", "99.0")
    assert install() == (20, "compiled")


def test_outdated_code_is_deleted_and_no_other(install, tmp_path):
    folder = tmp_path / "upgraded/__pycache__"
    others = {folder / "cpu_nms.kernel-3.py311.nbi", folder / "cpu.cpython-311.pyc"}
    for path in others:
        path.touch()
    before = set(folder.iterdir())
    install(cpu="\n" + SOURCES["cpu"].replace("def kernel", "def new") + "kernel = new\n")
    after = set(folder.iterdir())
    assert before & after == others and len(after) == len(before)
