"""`surefoot doctor PROJECT`, on a made-up source tree."""

import json

import pytest

from tests.cli.program import surefoot

FILES = {
    "setup.py": "setup([make_cuda_ext(name='pool_ext', module='net.ops'), CUDAExtension('pointops._C', [])])",
    "train.py": "open('ran', 'w')\nimport numpy, MinkowskiEngine.utils as utils\nfrom mmcv.ops import nms",
    "old.py": "print 'Python 2'",
    ".venv/other.py": "import pytorch3d",
    "libs/pointops/__init__.py": "from pointops._C import knn",
    "net/__init__.py": "try:\n  import apex\nexcept ImportError:\n  pass",
    "net/ops/pool.py": "from . import pool_ext\ntry:\n  import MinkowskiEngine\nexcept ImportError:\n  raise",
    "net/scatter.py": "import torch_scatter as ts, pykeops\nts.scatter_max, ts.scatter_median",
    "net/sparse.py": "try:\n  import spconv.pytorch as spconv\nexcept:\n  import spconv\nspconv.SubMConv3d",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def test_compiled_imports_are_listed_and_nothing_runs(project):
    report = json.loads(surefoot("doctor", project, "--json").succeeded().out)
    needs = {need["name"]: need for need in report["packages"]}

    def those(key):
        return [name for name in needs if needs[name][key]]

    assert those("provided") == ["mmcv._ext", "pointops", "spconv", "torch_scatter"]
    assert list(needs)[4:] == ["apex", "MinkowskiEngine", "net.ops.pool_ext", "pykeops"]
    assert (those("own"), those("optional")) == (["net.ops.pool_ext"], ["spconv", "apex"])
    assert [needs[name]["lacking"] for name in those("lacking")] == [["torch_scatter.scatter_median"]]
    assert needs["MinkowskiEngine"]["places"] == ["net/ops/pool.py:3", "train.py:2"]
    assert report["unread"] == ["old.py"] and not (project / "ran").exists()


def test_the_table_says_what_is_missing(project):
    said = " ".join(surefoot("doctor", project).succeeded().out.split())
    assert "net.ops.pool_ext (its own) no net/ops/pool.py:1" in said and "torch_scatter in part" in said


@pytest.mark.parametrize(("name", "problem"), [("train.py", "is not a folder"), ("data", "no Python file")])
def test_what_is_no_source_tree_is_refused(project, name, problem):
    (project / "data").mkdir()
    assert problem in surefoot("doctor", name).failed().err
