import os
from pathlib import Path

import pytest
import torch

SAMPLES = Path(os.environ.get("SUREFOOT_SAMPLES", Path(__file__).parents[2] / "shared" / "data"))


def pytest_configure(config):
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # It would ask the network when it is imported.
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `--dist=loadgroup` a file without groups stays on one worker, so its fixtures run once."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SUREFOOT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def sample_data():
    """Look up a folder of real samples by name, skipping the test where it is absent."""

    def find(name):
        if not (SAMPLES / name).exists():
            pytest.skip(f"the {name} sample is not in {SAMPLES}; its licence keeps it out of the repository")
        return SAMPLES / name

    return find


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def forgets_added_models():
    from surefoot.models._spec import _MODELS, list_models

    before = {name: _MODELS[name] for name in list_models()}
    yield
    _MODELS.clear()
    _MODELS.update(before)
