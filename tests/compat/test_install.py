"""What `install()` and `--drop-in` change, and in which processes."""

import sys
from types import ModuleType

import pytest

from surefoot import InputError, compat
from tests.guard.scripts import RUN, python, write

WORKERS = """
    import multiprocessing, subprocess, sys
    from importlib.util import find_spec

    def report(who):
        print(who, "ours" if "surefoot" in find_spec("detectron2._C").origin else "original", flush=True)

    if __name__ == "__main__" and sys.argv[1] == "rank":
        report("rank")
    elif __name__ == "__main__":
        if sys.argv[1] == "install":
            import surefoot.compat
            surefoot.compat.install()
            surefoot.compat.install()
        report("main")
        worker = multiprocessing.get_context("spawn").Process(target=report, args=["worker"])
        worker.start()
        worker.join()
        subprocess.run([sys.executable, __file__, "rank"])
        assert "torch" not in sys.modules
"""


@pytest.fixture
def project(tmp_path):
    """With a detectron2 whose compiled module no longer loads."""
    write(tmp_path / "detectron2" / "__init__.py", "")
    write(tmp_path / "detectron2" / "_C.py", "raise ImportError('undefined symbol')")
    return tmp_path


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ((*RUN, "train.py", "plain"), ("original", "original", "original")),
        ((*RUN, "--drop-in", "train.py", "plain"), ("ours", "ours", "ours")),
        (("train.py", "install"), ("ours", "ours", "original")),
    ],
)
def test_which_processes_get_the_stand_ins(project, words, expected):
    write(project / "train.py", WORKERS)
    found = python(project, *words).succeeded().out.split()
    assert (found[::2], tuple(found[1::2])) == (["main", "worker", "rank"], expected)


def test_detectron2s_operators_are_there_without_its_compiled_module(project):
    script = """
        import surefoot.compat
        surefoot.compat.install()
        import torch

        def suppress(boxes: torch.Tensor, scores: torch.Tensor):
            return torch.ops.detectron2.nms_rotated(boxes, scores, 0.5)

        print(torch.jit.script(suppress)(torch.ones(2, 5), torch.tensor([0.1, 0.2])).tolist())
        from detectron2 import _C
        import torchsparse.nn.functional
        from torchsparse.utils.helpers import *
        print(_C.get_compiler_version(), torchsparse.nn.Conv3d(1, 2).kernel.shape, sparse_collate_tensors)
    """
    write(project / "train.py", script)
    out = python(project, "train.py").succeeded().out
    assert out.startswith("[1]\nnone (Surefoot") and "[27, 1, 2]" in out


@pytest.mark.parametrize(
    ("version", "where", "first", "asked", "expected"),
    [
        ("2.1.0", "source", "", "", "original"),
        ("2.0.0b", "source", "import torchsparse", "", "original"),
        ("2.1.0+torch20cu118", "metadata", "", "", "original"),
        ("2.0.0b", "source", "", "1.4", "ours"),
        ("1.4.0", "source", "", "", "ours"),
        ("1.1.0", "metadata", "", "", "ours"),
    ],
)
def test_torchsparse_2_is_left_in_place(tmp_path, version, where, first, asked, expected):
    for name in ("__init__.py", "nn.py"):
        write(tmp_path / "torchsparse" / name, "")
    if where == "source":
        write(tmp_path / "torchsparse/version.py", f"__version__ = {version!r}")
    else:
        write(
            tmp_path / f"torchsparse-{version}.dist-info/METADATA", f"Name: torchsparse\nVersion: {version}"
        )
    script = f"""
        {first}
        from importlib.util import find_spec
        import surefoot.compat

        surefoot.compat.install()
        spec = find_spec("torchsparse")
        if not spec.origin.endswith("_stand_ins.py"):
            spec = find_spec("torchsparse.nn")
        print("ours" if spec.origin.endswith("_stand_ins.py") else "original")
    """
    write(tmp_path / "train.py", script)
    assert python(tmp_path, "train.py", SUREFOOT_TORCHSPARSE=asked).succeeded().out.strip() == expected


def test_installing_after_the_original_has_loaded_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "mmcv._ext", ModuleType("mmcv._ext"))
    hooks = list(sys.meta_path)
    with pytest.raises(InputError, match=r"mmcv\._ext is already imported"):
        compat.install()
    assert sys.meta_path == hooks
