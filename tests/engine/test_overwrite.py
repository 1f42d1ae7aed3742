"""No command destroys its own input, and a run that is replaced lasts until the new one has weights."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from surefoot import InputError, load
from surefoot._engine.optimizer import Optimizer
from surefoot._engine.run_folder import load_weights
from surefoot._stored import load_tensors
from surefoot.compat._weights import importing
from tests.cli.program import assert_same_weights, contents, read_json, saved_steps, surefoot, train
from tests.engine import tiny

pytestmark = pytest.mark.usefixtures("no_report")

OLD, NEW = {"steps": 4, "checkpoint_every": 2, "seed": 1}, {"steps": 2, "checkpoint_every": 1, "seed": 2}


@pytest.fixture
def data(tmp_path):
    return tiny.dataset(tmp_path / "data")


@pytest.fixture
def run(data, tmp_path):
    tiny.train(data, tmp_path / "run", **OLD)
    return tmp_path / "run"


@pytest.fixture
def here(run, monkeypatch):
    """With other ways to the run."""
    monkeypatch.chdir(run.parent)
    Path("link").symlink_to(run)
    Path("weights.safetensors").symlink_to("run/best.safetensors")
    Path("linked").mkdir()
    Path("linked/model.safetensors").symlink_to(run / "model.safetensors")


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("out", "pretrained"),
    [
        ("run", "run"),
        ("link", "./run/"),
        ("run", "link"),
        ("run/new/..", "run"),
        ("run", "run/checkpoint-00000002.safetensors"),
        ("link", "weights.safetensors"),
        ("run", "linked"),
    ],
)
def test_a_run_is_not_fine_tuned_over_itself(out, pretrained, data, run):
    before = contents(run)
    for flags in ([], ["--overwrite"], ["--resume"]):
        outcome = train(data, out, *flags, pretrained=pretrained).failed("is an input", "another --out")
        assert "--overwrite" not in outcome.err
    assert contents(run) == before


def test_a_copy_of_a_run_may_be_fine_tuned_over_it(data, run, tmp_path):
    copy = shutil.copytree(run, run / "copy", copy_function=os.link)
    before = contents(copy)
    tiny.train(data, run, pretrained=copy, overwrite=True, **NEW)
    assert contents(copy) == before


def test_a_run_that_has_replaced_its_own_start_still_resumes(data, run):
    """The first release allowed that."""
    record = read_json(run / "run.json")
    record["settings"]["pretrained"] = str(run)
    (run / "run.json").write_text(json.dumps(record))
    tiny.train(data, run, pretrained=run, resume=True, **OLD | {"steps": 5})
    assert saved_steps(run) == [4, 5]


def test_a_config_or_labels_under_one_of_a_runs_names_are_not_replaced(data, run):
    (run / "scores.json").write_text('{"lr": 0.5}')
    train(data, run, "--overwrite", "--config", run / "scores.json").failed("scores.json: is an input")
    (data / "run.json").write_text('{"images": []}')
    train(data, data, "--overwrite").failed("run.json: is an input")
    assert read_json(run / "scores.json") == {"lr": 0.5}
    assert read_json(data / "run.json") == {"images": []}


def test_a_dataset_inside_the_run_survives(data, run):
    inside = shutil.copytree(data, run / "tensorboard/data")
    tiny.train(inside, run, overwrite=True, **NEW)
    assert contents(inside) == contents(data)


@pytest.mark.parametrize("out", ["results/tiles", "results/new/../tiles"])
def test_merging_does_not_replace_the_tiles_results(out, tmp_path):
    (tmp_path / "results/tiles").mkdir(parents=True)
    (tmp_path / "results/tiles/Task1_ship.txt").write_text("P1__1__100___0 0.9 0 0 9 0 9 9 0 9\n")
    before = contents(tmp_path)
    surefoot("merge", tmp_path / "results", "--out", tmp_path / out).failed("another --out")
    assert contents(tmp_path) == before


def test_a_replacement_that_fails_leaves_the_old_run(data, run, tmp_path):
    before, reference = contents(run), shutil.copytree(run, tmp_path / "reference")
    with pytest.raises(InputError, match="not finite") as caught:
        tiny.train(data, run, overwrite=True, lr=1e30)
    assert {path: content for path, content in contents(run).items() if path in before} == before
    assert f"{next(run.rglob('batch-*'))}," in caught.value.hint
    with pytest.raises(InputError, match="a replacement for it that stopped"):
        tiny.train(data, run, resume=True, **OLD)
    shutil.rmtree(run / ".replacement")
    tiny.train(data, run, resume=True, **OLD)
    assert_same_weights(run, reference)


def test_a_restart_with_resume_starts_a_stopped_replacement_again(data, run, tmp_path, monkeypatch):
    before = contents(run)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Optimizer, "step", Mock(side_effect=KeyboardInterrupt))
        tiny.train(data, run, overwrite=True, **NEW)
    for other in (None, data):
        with pytest.raises(InputError, match="a replacement for it that stopped"):
            tiny.train(other, run, resume=True, **NEW | {"steps": 9})
    assert before.items() <= contents(run).items()
    tiny.train(data, tmp_path / "unbroken", **NEW)
    for copy in [*moments(run, lambda: tiny.train(data, run, resume=True, **NEW), monkeypatch)[:4], run]:
        tiny.train(data, copy, resume=True, **NEW)
        assert_same_weights(copy, tmp_path / "unbroken")


def moments(run, action, monkeypatch):
    """Copies of `run` as a kill would leave it, before each change that `action` makes to its names."""
    copies = {}

    def copying(change):
        def changed(path, *arguments, **options):
            names = frozenset(one for one in run.rglob("*") if one.suffix != ".partial")
            if names not in copies:
                copies[names] = shutil.copytree(run, run.with_name(f"moment{len(copies)}"))
            return change(path, *arguments, **options)

        return changed

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(Path, name, copying(getattr(Path, name)))
        action()
    return list(copies.values())


def seeds(folder):
    stored = [load_tensors(path, "model", "checkpoint").header for path in folder.glob("*.safetensors")]
    records = map(read_json, folder.glob("run.json"))
    return {header["settings"]["seed"] for header in (*stored, *records)}


def test_a_kill_at_any_moment_of_overwriting_leaves_one_run(data, run, monkeypatch):
    (old_events,) = (path.name for path in (run / "tensorboard").iterdir())
    old = contents(run)
    copies = moments(run, lambda: tiny.train(data, run, overwrite=True, **NEW), monkeypatch)
    opened = [load_weights(copy, lambda _: None).header["settings"]["seed"] for copy in copies]
    assert opened == sorted(opened)
    assert set(opened) == {1, 2}
    for copy, seed in zip(copies, opened, strict=True):
        assert len(seeds(copy)) <= 1
        if seed == 1:
            assert old.items() <= contents(copy).items()
            continue
        tiny.train(data, copy, resume=True, **NEW)
        assert_same_weights(copy, run)
        assert seeds(copy) == {2}
        assert not (copy / "tensorboard" / old_events).exists()
        assert {path.name for path in copy.iterdir()} == {path.name for path in run.iterdir()}


@pytest.fixture
def foreign(run, tmp_path, monkeypatch):
    """A checkpoint, with a converter that takes it for the tiny network."""
    header = {**load_weights(run, print).header, "settings": {"seed": 2}}
    monkeypatch.setitem(importing._CONVERTERS, "fast_scnn", lambda *_: (header, tiny.network()))
    torch.save(tiny.network().state_dict(), tmp_path / "foreign.pth")
    return tmp_path / "foreign.pth"


def test_importing_does_not_replace_its_checkpoint(foreign, run):
    inside = shutil.copy(foreign, run / "best.safetensors")
    surefoot("import-weights", "fast_scnn", inside, "--out", run, "--overwrite").failed("is an input")
    assert inside.read_bytes() == foreign.read_bytes()


def test_a_kill_at_any_moment_of_importing_leaves_one_run(foreign, run, monkeypatch):
    words = ("import-weights", "fast_scnn", foreign, "--out", run, "--overwrite")
    for copy in moments(run, lambda: surefoot(*words).succeeded(), monkeypatch):
        load(copy, tiny.network(), device="cpu")
        assert len(seeds(copy)) <= 1
    assert sorted(path.name for path in run.glob("*.*")) == [".lock", "model.safetensors", "run.json"]
