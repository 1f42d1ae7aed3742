"""mmdetection3d's iou3d worked on GPU 0 while its inputs were on GPU 1. Here two GPUs are simulated."""

from types import SimpleNamespace

import pytest
import torch

tl = pytest.importorskip("triton.language")


def copy(source: tl.tensor, result: tl.tensor) -> None:
    tl.store(result, tl.load(source))


def tensor_on(index):
    return SimpleNamespace(
        get_device=lambda: index, data_ptr=lambda: 256, dtype=torch.float32, device=f"cuda:{index}"
    )


class TwoGpus:
    """Stands in for the CUDA runtime, a Triton function and its binary, and notes where launches run."""

    function = packed_metadata = None

    def __init__(self):
        self.current, self.launches, self.failing = 0, [], False

    def exchange(self, index):
        previous, self.current = self.current, index
        return previous

    def __getitem__(self, grid):
        return lambda *arguments, **options: self.run(*grid, 1, 1, "Triton's choice")

    def run(self, x, y, z, stream, *arguments):
        if self.failing:
            raise MemoryError
        self.launches.append((self.current, stream))
        return self


@pytest.fixture
def gpus(monkeypatch):
    from surefoot._runtime import internals, launch

    gpus = TwoGpus()
    gpus.kernel = launch.Kernel(copy)
    gpus.kernel.jit, gpus.kernel.launches_directly = gpus, True
    monkeypatch.setattr(launch, "exchange_device", gpus.exchange)
    monkeypatch.setattr(launch, "restore_device", gpus.exchange)
    monkeypatch.setattr(internals, "raw_stream", "stream of {}".format)
    return gpus


def test_the_launcher_switches_device_and_back(gpus):
    for index in (1, 1, 0):
        gpus.kernel.launch(1, tensor_on(index), tensor_on(index))
        assert gpus.current == 0
    assert gpus.launches == [(1, "Triton's choice"), (1, "stream of 1"), (0, "Triton's choice")]


def test_the_device_is_restored_after_an_error(gpus):
    gpus.failing = True
    with pytest.raises(MemoryError):
        gpus.kernel.launch(1, tensor_on(1), tensor_on(1))
    assert gpus.current == 0


def test_a_tensor_on_another_gpu_never_reaches_a_kernel(gpus):
    with pytest.raises(RuntimeError, match="result is on cuda:0"):
        gpus.kernel.launch(1, tensor_on(1), tensor_on(0))
    assert not gpus.launches
