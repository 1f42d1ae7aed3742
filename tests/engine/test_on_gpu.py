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
from surefoot._tasks.segmentation import SegmentationData
from surefoot.data._synthetic.segmentation import generate_streets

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


def test_two_nccl_ranks_in_a_graph_match_one_process(streets, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [f"{name}={value}" for name, value in (SHORT | {"log_every": 1, "cuda_graph": True}).items()]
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
        alone = train(streets, tmp_path / "one")
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert losses(tmp_path / "two") == pytest.approx(alone, rel=5e-3)
