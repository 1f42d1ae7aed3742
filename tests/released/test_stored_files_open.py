"""What a released version stored opens, whole, in this one. `make.py` wrote the archives."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import surefoot
from surefoot._stored import load_tensors
from tests.cli import program
from tests.cli.program import no_report  # noqa: F401
from tests.released.make import INPUTS, outcome

every_task = pytest.mark.parametrize("task", INPUTS)


@pytest.fixture(
    scope="module", params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name
)
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="data")
    return folder


@every_task
def test_a_run_and_its_checkpoint_predict_as_they_did(stored, task):
    run, expected = stored / task / "run", np.load(stored / task / "expected.npz")
    assert len(np.unique(expected["outcome"])) > 1
    for source in (run, max(run.glob("checkpoint*.safetensors"))):
        same = np.isclose(
            outcome(task, source, expected["sample"]), expected["outcome"], rtol=1e-3, atol=1e-5
        )
        assert same.mean() > 0.99


@every_task
@pytest.mark.usefixtures("no_report")
def test_a_run_resumes_with_its_history(stored, task, tmp_path):
    run = shutil.copytree(stored / task / "run", tmp_path / "run")
    before, model = program.history(run), json.loads((run / "run.json").read_text())["model"]
    surefoot.train(model, stored / task / "data", run, device="cpu", resume=True, steps=41)
    assert program.saved_steps(run)[-1] == 41
    assert program.history(run)[: len(before)] == before


@pytest.mark.parametrize(
    ("name", "phrase"), [("fault.replay.safetensors", "is 7"), ("batch.safetensors", "Reproduced")]
)
def test_a_fault_replays(stored, name, phrase):
    replayed = program.surefoot("replay", stored / "replays" / name, "--device", "cpu").failed()
    assert phrase in replayed.out + replayed.err


def test_a_checksum_is_worked_out_as_it_was(tmp_path):
    header = {
        "format": "surefoot-model",
        "version": 2,
        "task": "t",
        "model": "m",
        "checksum": "crc32:ecf37a7e",
    }
    text = json.dumps(header | {"options": {}, "classes": [], "settings": {}})
    save_file({"w": torch.tensor([1.0, 2.0])}, tmp_path / "file", {"surefoot": text})
    assert load_tensors(tmp_path / "file", "model").header.checksum == header["checksum"]
