"""A fault's inputs are saved within a cap, and `surefoot replay` finds the fault in them again."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

from surefoot import InputError, guard
from surefoot._guard import replay
from surefoot._stored import load_tensors
from tests.cli.program import surefoot
from tests.guard.cases import CASES, report_of

CPU = torch.device("cpu")


def fault_of(work, folder):
    with pytest.raises(InputError) as caught, guard(report=folder / "fault.json"):
        work()
    return caught.value


def saved(work, folder):
    error = fault_of(work, folder)
    assert error.report["replay"], str(error)
    return Path(error.report["replay"])


@pytest.fixture
def file(tmp_path):
    return saved(lambda: torch.ones(3, 4).gather(1, torch.tensor([[0], [7]])), tmp_path)


def rewrite(path, **changes):
    _, header, tensors = load_tensors(path, "replay")
    save_file(tensors, path, {"surefoot": json.dumps(header | changes)})


@pytest.mark.parametrize("name", CASES)
def test_every_case_replays_on_either_device(name, device, tmp_path):
    for made_on, replayed_on in {(device, CPU), (CPU, device)}:
        report, _ = report_of(name, made_on, {"report": tmp_path / "fault.json"})
        outcome = surefoot("replay", report["replay"], "--device", replayed_on)
        outcome.failed(f"error: {report['op']}: {report['argument']}", report["problem"].rpartition("]")[2])
        assert report["problem"] in outcome.err or "the shape that torch gave" in outcome.out
        assert f"{name}:{CASES[name]['line']}" in outcome.out
        assert f"Reproduced on {replayed_on}" in outcome.out


def test_a_deferred_fault_replays(device, tmp_path):
    report, _ = report_of(
        "bad_token_past_vocab.py", device, {"deferred": True, "report": tmp_path / "f.json"}
    )
    surefoot("replay", report["replay"]).failed(report["problem"])


def test_small_inputs_come_back_exactly(device, tmp_path):
    table = torch.randn(5, 4, dtype=torch.bfloat16, device=device).requires_grad_().T
    both = torch.tensor([1, 70_000, 2], device=device)
    rows, columns = both[:2].expand(3, 2), both[1:]
    call = replay.load(load_tensors(saved(lambda: table[rows, columns], tmp_path), "replay"), device)
    assert call.operator is torch.ops.aten.index.Tensor
    torch.testing.assert_close(call.args, (table, [rows, columns]), rtol=0, atol=0)


@pytest.mark.parametrize(
    "work",
    [
        lambda: torch.zeros(3).scatter_(0, torch.tensor([3]), math.nan),
        lambda: torch.zeros(3, dtype=torch.complex128).index_fill_(0, torch.tensor([3]), 1j),
        lambda: torch.zeros(3, 2)[:, torch.tensor([3])],
        lambda: torch.take(torch.zeros(3), torch.tensor(3), out=torch.empty(())),
        lambda: torch.bernoulli(torch.tensor([3.0]), generator=torch.Generator()),
        lambda: torch.sparse_coo_tensor(torch.tensor([[3]]), torch.ones(1), (2,), dtype=torch.float64),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_every_kind_of_argument_is_saved(work, tmp_path):
    surefoot("replay", saved(work, tmp_path)).failed(" is 3, but")


def test_over_the_cap_the_values_that_matter_come_first(tmp_path, monkeypatch):
    monkeypatch.setenv(replay.CAP_VARIABLE, "1")
    logits, labels = torch.zeros(1, 3, 300, 290), torch.zeros(1, 300, 290, dtype=torch.int64)
    labels[0, 200, 5:9] = 3
    path = saved(lambda: functional.cross_entropy(logits, labels), tmp_path)
    assert logits.nbytes < 2**20 < logits.nbytes + labels.numel()
    assert path.stat().st_size < labels.numel() + 4096
    outcome = surefoot("replay", path).failed("target[0, 200, 5] is 3", "4 of 87,000")
    assert "self: float32 [1, 3, 300, 290] on cpu, without its values" in outcome.out


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1.1])
def test_of_values_too_many_to_save_the_bad_one_is_kept(bad, device, tmp_path, monkeypatch):
    monkeypatch.setenv(replay.CAP_VARIABLE, "1")
    chances = torch.rand(600, 500, device=device).T
    chances[123, 456] = bad
    path = saved(lambda: torch.bernoulli(chances), tmp_path)
    assert path.stat().st_size < 4096
    assert "over the size cap" in surefoot("replay", path).failed(f"[123, 456] is {bad}").out


def test_a_bad_cap_does_not_hide_the_fault(tmp_path, monkeypatch):
    monkeypatch.setenv(replay.CAP_VARIABLE, "1 GB")
    message = str(fault_of(lambda: torch.ones(2)[torch.tensor([5])], tmp_path))
    assert " is 5, but" in message
    assert f"not saved: {replay.CAP_VARIABLE} must be a whole number of MiB, not '1 GB'" in message


def test_sound_values_are_not_a_fault(file):
    scores, index = load_tensors(file, "replay").header["tensors"]
    rewrite(file, tensors=[scores | {"shape": [3, 10**12], "kept": "shape"}, index])
    assert "Not reproduced on cpu" in surefoot("replay", file, "--device", "cpu").succeeded().out


def test_a_file_cannot_choose_what_runs(file, tmp_path):
    rewrite(file, operator="aten.from_file.default", args=[str(tmp_path / "made"), True, 8])
    surefoot("replay", file).failed(file, "aten.from_file.default", "does not check")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"operator": ["gather"]},
        {"args": []},
        {"args": [{"tensor": 9}]},
        {"args": [{"dtype": "load"}]},
        {"args": [{"tensor": 0}, "one", {"tensor": 1}]},
        {"kwargs": None},
        {"tensors": [{"shape": [-1], "dtype": "int64", "kept": "shape"}]},
        {"tensors": [{"shape": [5], "dtype": "int64", "kept": "all"}]},
        {"report": {}},
    ],
)
def test_a_header_that_makes_no_sense_is_named(changes, file):
    rewrite(file, **changes)
    surefoot("replay", file).failed(file, "cannot be replayed")


def test_other_files_are_named(file, tmp_path):
    surefoot("replay", tmp_path / "absent").failed("absent: cannot be read")
    surefoot("replay", tmp_path / "fault.json").failed(f"Did you mean {file}?")
    surefoot("replay", tmp_path).failed("is a folder", f"Did you mean {file}?")
    surefoot("replay", file, "--device", "tpu").failed("unknown device")
    rewrite(file, version=99)
    surefoot("replay", file).failed("version 99", "Upgrade")
    file.write_bytes(file.read_bytes()[:-9])
    surefoot("replay", file).failed("cut short")
    torch.save({}, file)
    surefoot("replay", file).failed("is a pickle")
    save_file({"weight": torch.ones(1)}, file)
    surefoot("replay", file).failed("is not a replay file")


def test_a_file_of_version_1_still_replays(tmp_path):
    header = {
        "format": "surefoot-replay",
        "version": 1,
        "operator": "aten.index_select.default",
        "args": [{"tensor": 0}, 0, {"tensor": 1}],
        "kwargs": {},
        "tensors": [
            {"shape": [9, 2], "dtype": "float32", "device": "cuda:3", "kept": "shape"},
            {"shape": [5], "dtype": "int64", "device": "cuda:3", "kept": "excerpt"}
            | {"excerpt_of": [5], "excerpt_at": 3},
        ],
        "report": {"op": "index_select", "position": [3], "message": "the first time"},
    }
    save_file(
        {"1": torch.tensor([4, -1], dtype=torch.int8)}, tmp_path / "old", {"surefoot": json.dumps(header)}
    )
    assert "Recorded: the first time" in surefoot("replay", tmp_path / "old").failed("index[3] is -1").out
