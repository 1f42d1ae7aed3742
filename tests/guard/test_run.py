"""Faults under `surefoot run`, in the script and in the processes that it starts."""

import pytest

from tests.cli.program import read_json
from tests.engine.test_ranks import LOOPBACK, free_port
from tests.guard.cases import CASES, FOLDER
from tests.guard.scripts import RUN, python, write


def test_an_uncaught_fault_ends_the_script_with_its_report(tmp_path):
    line = write(
        tmp_path / "train.py",
        """
        import os, sys
        import torch

        print(torch.cuda.is_initialized(), {"numba", "triton", "torch._dynamo"} & set(sys.modules))
        os.chdir("..")
        torch.nn.functional.cross_entropy(torch.zeros(2, 3), torch.tensor([1, 3]))  # FAULT
        """,
    )
    code, out, err = python(tmp_path, *RUN, "--report", "out/fault.json", "train.py")
    report = read_json(tmp_path / "out/fault.json")
    assert (code, out) == (1, "False set()\n")
    assert err.startswith("Traceback")
    assert "_guard" not in err
    assert f"surefoot.InputError: {report['message']}" in err
    assert f"surefoot replay {tmp_path.name}/out/fault.replay.safetensors" in err
    assert (report["file"], report["line"], report["uncaught"]) == (str(tmp_path / "train.py"), line, True)


def test_a_deferred_fault_is_raised_at_exit_after_the_scripts_own_ending(tmp_path):
    line = write(
        tmp_path / "evaluate.py",
        """
        import atexit, sys
        import surefoot.ops, torch

        log = open("log.txt", "w")
        atexit.register(log.write, "never flushed")
        torch.zeros(3).index_select(0, torch.tensor([3]))  # FAULT
        print("went on")
        sys.exit(0)
        """,
    )
    # As `torchrun -m surefoot run` starts it.
    code, out, err = python(tmp_path, "-u", *RUN, "--deferred", "-m", "evaluate", RANK="1", WORLD_SIZE="2")
    assert (code, out) == (1, "went on\n")
    assert f"at evaluate.py:{line}, on rank 1" in err
    assert (tmp_path / "log.txt").read_text() == "never flushed"


def test_a_deferred_fault_that_the_script_catches_still_fails_it(tmp_path):
    line = write(
        tmp_path / "train.py",
        """
        import multiprocessing, os
        from concurrent.futures import ProcessPoolExecutor
        import torch
        from surefoot._guard import session

        def pick(index):
            return torch.zeros(3)[torch.tensor([index])].item()  # FAULT

        forks = multiprocessing.get_context("fork")
        with ProcessPoolExecutor(1, forks) as pool:
            print(pool.submit(pick, 4).exception().value)
        leaving = forks.Process(target=lambda: (pick(5), os._exit(0)))
        leaving.start()
        leaving.join()
        pick(6)
        try:
            session.raise_pending()  # As an optimizer's step does, but that would import the compiler.
        except Exception:
            print("caught")
        """,
    )
    code, out, err = python(tmp_path, *RUN, "--deferred", "train.py")
    assert (code, out.split()) == (1, ["4", "caught"])
    assert f"index[0] is 5, but dimension 0 of size 3 allows -3..2\n  at train.py:{line}" in err
    assert "surefoot.InputError: index: index[0] is 6" in err


def test_spawned_forked_and_loader_workers_are_guarded(tmp_path):
    line = write(
        tmp_path / "train.py",
        """
        import multiprocessing
        import torch

        def pick(index):
            return torch.zeros(3)[torch.tensor(index)]  # FAULT

        if __name__ == "__main__":
            for method, index in [("spawn", 11), ("fork", 12)]:
                worker = multiprocessing.get_context(method).Process(target=pick, args=([index],))
                worker.start()
                worker.join()
                print(worker.exitcode)
            options = {"num_workers": 1, "multiprocessing_context": "fork"}
            try:
                list(torch.utils.data.DataLoader([13], collate_fn=pick, **options))
            except IndexError as error:
                print(type(error).__name__)
        """,
    )
    outcome = python(tmp_path, *RUN, "--deferred", "--report", "fault.json", "train.py").succeeded()
    reports = [read_json(path) for path in tmp_path.glob("fault.pid*.json")]
    assert outcome.out.split() == ["1", "1", "InputError"]
    assert {report["value"]: report["line"] for report in reports} == {11: line, 12: line, 13: line}
    assert read_json(tmp_path / "fault.json") in reports


def test_under_torchrun_the_report_names_the_rank(tmp_path):
    line = write(
        tmp_path / "train.py",
        """
        import os

        if os.environ["RANK"] == "1":
            import torch

            torch.nn.Embedding(4, 2)(torch.tensor([4]))  # FAULT
        """,
    )
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    outcome = python(
        tmp_path, *RUN, "--report", "fault.json", *torchrun, "train.py", GLOO_SOCKET_IFNAME=LOOPBACK
    )
    report = read_json(tmp_path / "fault.json")
    assert outcome.code == 1
    assert f"at train.py:{line} (module Embedding), on rank 1" in outcome.err
    assert (report["rank"], report["value"]) == (1, 4)
    assert read_json(tmp_path / "fault.rank1.json") == report


def test_a_notebook_names_the_cell_and_goes_on(tmp_path):
    write(
        tmp_path / "notebook.py",
        r"""
        from IPython import InteractiveShell

        shell = InteractiveShell.instance(colors="nocolor", xmode="Plain")
        for cell in [
            "import surefoot, torch",
            "def pick(index):\n    return torch.ones(3)[torch.tensor([index])]",
            "with surefoot.guard():\n    pick(3)",
            "with surefoot.guard():\n    print('then', pick(2))",
        ]:
            shell.run_cell(cell, store_history=True)
        """,
    )
    out = python(tmp_path, "notebook.py", IPYTHONDIR=str(tmp_path)).succeeded().out
    assert "at Cell In[2], line 2 in pick" in out
    assert "_guard" not in out
    assert out.endswith("then tensor([1.])\n")


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--deferred"]], ids=["default", "deferred"])
def test_a_fault_in_the_gpus_backward_thread_names_the_call_of_backward(tmp_path, flags):
    name = "bad_index_buffer_reused_before_backward.py"
    outcome = python(tmp_path, *RUN, *flags, "--report", "fault.json", FOLDER / name)
    report = read_json(tmp_path / "fault.json")
    assert outcome.code == 1
    assert "device-side assert triggered" not in outcome.err
    assert (report["line"], report["value"]) == (CASES[name]["line"], -1)
