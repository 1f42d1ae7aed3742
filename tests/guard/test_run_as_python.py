"""A script cannot tell `surefoot run` from `python`."""

import os
import signal

import pytest

from tests.cli.program import surefoot
from tests.guard.scripts import RUN, finish, python, started, write

SELF_PORTRAIT = """
    import atexit, sys

    atexit.register(print, "bye")
    print(sys.argv, sys.path, __name__, __package__, __spec__ and __spec__.name, sorted(globals()))
    print(vars(sys.modules["__main__"]) is globals(), "torch" in sys.modules, sys.stdin.read())
    print(sys.flags, sys.warnoptions, sys.stdout.write_through)
    sys.exit(7)
"""
ARGUMENTS = ["--trace", "-m", "--", "two words", "", "--help", "*"]


def as_python(folder, *words, flags=(), **options):
    plain = python(folder, *flags, *words, **options)
    assert python(folder, *flags, *RUN, *words, **options) == plain
    return plain


@pytest.mark.parametrize("target", [["tool/main.py"], ["-m", "tool.main"], ["tool"]], ids=" ".join)
def test_arguments_globals_paths_input_and_exit_code(tmp_path, target):
    write(tmp_path / "tool/main.py", SELF_PORTRAIT)
    write(tmp_path / "tool/__main__.py", SELF_PORTRAIT)
    code, out, _ = as_python(tmp_path, *target, *ARGUMENTS, given="typed")
    assert code == 7
    assert "True False typed" in out
    assert out.endswith("bye\n")


def test_the_interpreters_flags_and_the_users_sitecustomize_are_kept(tmp_path):
    write(tmp_path / "site/sitecustomize.py", "import sys; sys.customized = True")
    write(tmp_path / "main.py", "\n    import sys; print(sys.customized)" + SELF_PORTRAIT)
    outcome = as_python(tmp_path, "main.py", flags=["-u", "-W", "once"], PYTHONPATH=str(tmp_path / "site"))
    assert outcome.out.startswith("True\n")


def test_a_script_on_standard_input_and_its_traceback(tmp_path):
    outcome = as_python(tmp_path, "-", given="def divide():\n    1 / 0\ndivide()")
    assert outcome.code == 1
    assert "line 2, in divide" in outcome.err


@pytest.mark.parametrize(
    ("prelude", "sent", "code"),
    [
        ("pass", signal.SIGTERM, -signal.SIGTERM),
        ("signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))", signal.SIGTERM, 5),
        ("import torch; signal.signal(signal.SIGINT, signal.default_int_handler)", signal.SIGINT, -2),
    ],
    ids=["default", "handled", "interrupt"],
)
def test_signals_reach_the_script_itself(tmp_path, prelude, sent, code):
    waiting = "print(os.getpid(), flush=True)\nwhile True: time.sleep(0.01)"
    write(tmp_path / "main.py", f"import os, signal, sys, time\n{prelude}\n{waiting}")
    with started(tmp_path, *RUN, "--deferred", "main.py") as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(sent)
        outcome = finish(process)
    assert outcome.code == code
    assert "_guard" not in outcome.err


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["missing.py"], "missing.py: there is no such script"),
        (["tools.train"], "surefoot run -m tools.train"),
        (["torchrun", "main.py"], "surefoot run -m torch.distributed.run"),
        (["--deferred", "--trace", "main.py"], "cannot be combined"),
        (["--report", ".", "main.py"], "must be an ordinary file"),
        (["--report", "main.py/fault.json", "main.py"], "cannot be written here"),
        (["--report", "main.py", "main.py"], "would replace this file"),
        (["--report", "fault.json", "missing.py"], "no such script"),
    ],
)
def test_a_bad_command_is_refused_and_nothing_is_lost(tmp_path, monkeypatch, words, phrase):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("the script was started"))
    for name in ("main.py", "fault.json"):
        write(tmp_path / name, "{}")
    surefoot("run", *words).failed(phrase)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "main.py": "{}",
        "fault.json": "{}",
    }
