"""The program as a whole: its start, its demo, and what it shows."""

import os
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest

from surefoot import __version__
from surefoot._demo.segmentation import generate_streets
from tests.cli.program import read_json, surefoot, surefoot_process, train, training
from tests.tasks.parts import shorten_demo


def imported_by(*words):
    done = subprocess.run([sys.executable, "-X", "importtime", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("command", [[], ["train"], ["eval"], ["predict"], ["check"], ["demo"]])
def test_help_imports_nothing_heavy(command):
    modules = imported_by("-m", "surefoot", *command, "--help")
    assert "typer" in modules
    assert not modules & {"torch", "numpy", "cv2", "PIL"}


def test_ops_import_neither_triton_nor_numba():
    modules = imported_by("-c", "import surefoot.ops")
    assert "torch" in modules
    assert not modules & {"triton", "numba", "timm", "cv2"}


def test_version():
    assert surefoot("--version").succeeded().out == f"surefoot {__version__}\n"


def test_a_short_demo_learns_and_leaves_an_earlier_one_alone(tmp_path, monkeypatch):
    shorten_demo(monkeypatch, "segmentation", partial(generate_streets, train=48, val=6))
    (tmp_path / "run").mkdir()
    outcome = surefoot("demo", "--out", tmp_path, "--steps", 50, "--device", "cpu").succeeded()
    assert not list((tmp_path / "run").iterdir())
    demo = tmp_path / "2"
    assert str(demo / "run/report.html") in outcome.out
    scores = read_json(demo / "run/scores.json")["val"]
    assert scores["miou"] > 30  # Always answering the commonest class scores under 10.
    assert len(list(demo.glob("predictions/overlays/*.jpg"))) == len(list(demo.glob("data/images/val/*")))


def test_the_report_stands_alone_and_names_stay_text(streets, tmp_path):
    data, run = shutil.copytree(streets, tmp_path / "data"), tmp_path / "run"
    _, *others = (data / "classes.txt").read_text().split()
    (data / "classes.txt").write_text("\n".join(["<b>[red]sky", *others]))
    assert "<b>[red]sky" in train(data, run).succeeded().out
    page = (run / "report.html").read_text()
    assert f"{read_json(run / 'scores.json')['val']['miou']:.2f}" in page
    assert "&lt;b&gt;[red]sky" in page
    assert page.count('alt="Errors"') == 3
    assert "<svg" not in page  # Each curve has one point.
    assert not re.search(r"""(src|href)=["'](?!data:|#)|<script""", page)


def print_in_ascii():
    sys.stdout.reconfigure(encoding="ascii", errors="strict")


def test_names_are_spelt_out_where_the_terminal_cannot_show_them(streets, tmp_path):
    outcome = surefoot_process(training(streets, tmp_path / "é\x1b[2J"), print_in_ascii).succeeded()
    assert r"\xe9\x1b[2J" in outcome.out


def pose_as_terminal():
    os.environ.update(TTY_COMPATIBLE="1", FORCE_COLOR="1", TERM="xterm", COLUMNS="100")


def test_a_terminal_gets_a_bar_and_a_log_gets_lines(streets, tmp_path, no_report):
    drawn = surefoot_process(training(streets, tmp_path / "a"), pose_as_terminal).succeeded().err
    assert re.search(r"Training .*2/2.* loss", drawn)
    assert "step 2/2: loss" not in drawn
    logged = train(streets, tmp_path / "b").succeeded().err
    assert "step 2/2: loss" in logged
    assert "\x1b" not in logged
