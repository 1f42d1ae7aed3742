"""The parts of the trainer that only a GPU runs: CUDA graphs, late checks and NCCL."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import surefoot
from surefoot import InputError
from surefoot._demo.segmentation import generate_streets
from surefoot._tasks.segmentation import SegmentationData

pytestmark = pytest.mark.gpu

# A small rate keeps rounding differences from growing, while every step still moves the weights.
SHORT = {"steps": 16, "batch_size": 4, "workers": 0, "precision": "float32", "optimizer": "sgd", "lr": 1e-5}


@pytest.fixture(scope="module")
def streets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streets")
    generate_streets(folder, train=12, val=4)
    return folder


def losses(run):
    checkpoint = load_file(max(run.glob("checkpoint-*")))
    return [
        row["train/loss"]
        for row in json.loads(checkpoint["history"].numpy().tobytes())
        if "train/loss" in row
    ]


def train(streets, run, resume=False, **settings):
    surefoot.train(
        "fast_scnn", streets, run, **{**SHORT, "log_every": 1, **settings}, device="cuda", resume=resume
    )
    return losses(run)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_graph_and_a_resume_train_as_eager_steps_do(streets, tmp_path, optimizer):
    settings = {
        "optimizer": optimizer,
        "lr": 1e-3,
        "clip_norm": 5,
        "ohem_min_kept": 5000,
        "ohem_threshold": 0.7,
    }
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        eager = train(streets, tmp_path / "eager", cuda_graph=False, **settings)
        graph = train(streets, tmp_path / "graph", checkpoint_every=9, **settings)
        max((tmp_path / "graph").glob("checkpoint-*")).unlink()
        resumed = train(streets, tmp_path / "graph", resume=True, **settings)
    assert graph == pytest.approx(eager, rel=1e-4)
    assert resumed == pytest.approx(eager, rel=1e-4)


def test_batches_of_several_shapes_train_as_eager_steps_do(streets, tmp_path, monkeypatch):
    batch = SegmentationData.batch

    def one_of_three_sizes(self, draws):
        return batch(self, draws[: 2 + draws[0][0] % 3])

    monkeypatch.setattr(SegmentationData, "batch", one_of_three_sizes)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        eager = train(streets, tmp_path / "eager", lr=1e-3, cuda_graph=False)
        assert train(streets, tmp_path / "graphs", lr=1e-3) == pytest.approx(eager, rel=1e-4)


def test_a_bad_label_in_a_graph_stops_at_its_own_step(streets, tmp_path, monkeypatch):
    made, batch = [], SegmentationData.batch

    def spoiled(self, draws):
        made.append(batch(self, draws))
        if len(made) == 7:
            made[-1]["labels"][2, 5, 6] = 77
        return made[-1]

    monkeypatch.setattr(SegmentationData, "batch", spoiled)
    with pytest.raises(InputError, match=r"(?s)target\[2, 5, 6\] is 77.*step 7"):
        train(streets, tmp_path, checkpoint_every=4)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-00000004.safetensors"]
    assert load_file(next(tmp_path.glob("batch-*")))["labels"][2, 5, 6] == 77
    assert len(train(streets, tmp_path, resume=True)) == 16


@pytest.mark.parametrize("accumulate", [1, 2])
def test_two_nccl_ranks_in_a_graph_match_one_process(streets, tmp_path, accumulate):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [
        f"{name}={value}"
        for name, value in (SHORT | {"log_every": 1, "cuda_graph": True, "accumulate": accumulate}).items()
    ]
    command = [
        sys.executable,
        "-m",
        "surefoot",
        "train",
        "fast_scnn",
        "--data",
        streets,
        "--out",
        tmp_path / "two",
    ]
    ranks = []
    for rank in range(2):
        place = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_RANK": rank % torch.cuda.device_count()}
        # Posing as two hosts lets NCCL put both ranks on one GPU.
        network = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "NCCL_HOSTID": rank}
        loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        environment = {name: str(value) for name, value in (place | network | loopback).items()}
        ranks.append(subprocess.Popen([*command, *words], env=os.environ | environment))
    try:
        alone = train(streets, tmp_path / "one", accumulate=accumulate)
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert losses(tmp_path / "two") == pytest.approx(alone, rel=5e-3)


def test_accumulation_ema_and_float16_train_in_a_graph_as_eager_steps_do_and_resume(streets, tmp_path):
    settings = {"accumulate": 2, "ema": 0.9, "precision": "float16", "lr": 1e-3, "eval_every": 9}
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        eager = train(streets, tmp_path / "eager", cuda_graph=False, **settings)
        graph = train(streets, tmp_path / "graph", **settings)
        max((tmp_path / "graph").glob("checkpoint-*")).unlink()
        resumed = train(streets, tmp_path / "graph", resume=True, **settings)
    assert graph == pytest.approx(eager, rel=2e-3)
    assert resumed == pytest.approx(eager, rel=2e-3)
    models = (load_file(tmp_path / name / "model.safetensors") for name in ("graph", "eager"))
    torch.testing.assert_close(*models, rtol=0.02, atol=0.02)


def test_a_graph_around_code_that_waits_for_the_gpu_is_refused(streets, tmp_path):
    code = (
        "import sys, torch, surefoot\n"
        "loss = lambda logits, labels: logits.square().mean() / max(1, labels.sum().item())\n"
        "for graph in ('auto', True):\n"
        "    surefoot.train(torch.nn.Conv2d(3, 7, 1), *sys.argv[1:], steps=5, workers=0, loss=loss,\n"
        "                   cuda_graph=graph, overwrite=True)\n"
        "    print(graph)\n"
    )
    outcome = subprocess.run([sys.executable, "-c", code, streets, tmp_path], capture_output=True, text=True)
    assert outcome.stdout == "auto\n"
    assert "Set cuda_graph=False" in outcome.stderr.rpartition("InputError")[2]
