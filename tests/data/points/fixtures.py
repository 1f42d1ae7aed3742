"""Generated datasets that tests share, and copies of them to spoil."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from surefoot._demo.points import generate_yards
from surefoot.data._points import check
from surefoot.data._points.voxels import Preparation, Prepared
from surefoot.data._registry import read_dataset
from tests.data.points import trees


def checked(root, **options):
    return check(read_dataset(root, "points", None), **options)


def prepare(scene, table=None, voxel_size=0.15, max_range=20.0):
    how = Preparation(voxel_size, (), max_range, table)
    voxels = how.voxels(scene, scene.cloud())
    return Prepared(scene, voxels, how.views(scene, voxels, torch.device("cpu")))


@pytest.fixture(scope="session")
def windows(tmp_path_factory):
    return trees.kitti360(tmp_path_factory.mktemp("kitti360"))


@pytest.fixture(scope="session")
def sequences(tmp_path_factory):
    return trees.semantickitti(tmp_path_factory.mktemp("semantickitti"))


@pytest.fixture(scope="session")
def yards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yards")
    generate_yards(folder, train=3, val=2)
    return folder


@pytest.fixture
def disk(monkeypatch):
    """With room for a cache, whatever the real one has."""
    usage = SimpleNamespace(free=2**50)
    monkeypatch.setattr("shutil.disk_usage", lambda path: usage)
    return usage


@pytest.fixture
def copy_of(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / "mes données")
