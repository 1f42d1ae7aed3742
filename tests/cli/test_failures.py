"""Other libraries' errors, as the program explains them."""

import errno
import os
import signal
import sys

import cv2
import numpy as np
import pytest

from surefoot._cli.failures import exit_on_known_failures
from surefoot._engine.memory import advising
from tests.cli.program import surefoot_process

CUDA_OOM = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1.00 GiB free. Of the allocated memory"


def raising(text):
    def fail():
        raise RuntimeError(text)

    return fail


def fail_again_in_tidying_up():
    try:
        raise RuntimeError(CUDA_OOM)
    finally:
        raise RuntimeError("operation failed due to a previous error during capture")


def explained(fail, capsys):
    with pytest.raises(SystemExit) as stop, exit_on_known_failures(), advising("Lower this."):
        fail()
    return stop.value.code, capsys.readouterr().err


@pytest.mark.parametrize(
    ("fail", "phrase"),
    [
        (raising(CUDA_OOM), "1.00 GiB free"),
        (fail_again_in_tidying_up, "2.00 GiB"),
        (raising("CUDA error: out of memory\nFor debugging consider"), "CUDA error"),
        (raising("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "CUBLAS"),
        (raising("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), "CUDNN"),
        (raising("Caught MemoryError in DataLoader worker process 0.\n  File\nUnable to allocate"), "Unable"),
        (lambda: np.empty(2**60, np.uint8), "Unable to allocate"),
        (lambda: cv2.resize(np.zeros((1, 1, 3)), (2**26, 2**26)), "Failed to allocate"),
    ],
)
def test_a_lack_of_memory_is_seen_through_its_disguise(fail, phrase, capsys):
    code, err = explained(fail, capsys)
    problem, advice = err.splitlines()
    assert (code, advice) == (1, "  Lower this.")
    assert problem.startswith("error: out of memory: ")
    assert phrase in problem


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("Failed to find C compiler. Please specify via CC environment variable.", "surefoot doctor"),
        ("CUDA error: no kernel image is available for execution on the device", "surefoot doctor"),
        ("operator torchvision::nms does not exist", "surefoot doctor"),
        ("Timed out waiting 1800000ms for recv operation to complete", "another rank has stopped"),
        ("The server socket has failed to listen on any local network address.", "--master-port"),
    ],
)
def test_a_fault_of_the_machine_gets_its_remedy(text, phrase, capsys, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    code, err = explained(raising(text), capsys)
    assert code == 1
    assert phrase in err


def test_an_unknown_fault_keeps_its_traceback_and_gets_no_advice():
    with pytest.raises(KeyError) as raised, exit_on_known_failures(), advising("Lower this."):
        raise KeyError("a bug")
    assert not hasattr(raised.value, "__notes__")


def test_a_signal_is_reported_even_if_an_import_disguises_it(capsys):
    def fail():
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException as error:
            raise ImportError("initialization failed") from error

    assert explained(fail, capsys) == (143, "Stopped by SIGTERM.\n")


def print_to_a_full_disk():
    sys.stdout = open("/dev/full", "w")  # noqa: PTH123, SIM115


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_results_that_cannot_be_printed_are_an_error():
    outcome = surefoot_process(["--version"], print_to_a_full_disk)
    outcome.failed("standard output: cannot be written", os.strerror(errno.ENOSPC))
