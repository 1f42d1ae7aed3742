import gc
import os
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

SAMPLES = Path(os.environ.get("SUREFOOT_SAMPLES", Path(__file__).parents[2] / "shared" / "data"))
# These start first, so that no worker is left alone with one at the end. While the first compiles the CPU
# kernels, the next few need none.
LONGEST = """
    tasks/test_every_model guard/test_run compat/test_toolboxes guard/test_opinfo guard/test_rules
    test_examples tasks/test_own_code engine/test_stopping engine/test_ranks cli/test_export test_docstrings
    tasks/test_rotated_end_to_end tasks/test_points_end_to_end tasks/test_lidar_end_to_end tasks/test_training
    tasks/test_rotated_training tasks/test_lidar_training tasks/test_points_training
""".split()  # noqa: SIM905


def pytest_configure(config):
    # By default it draws other examples each time, and fails one that a busy machine has delayed.
    settings.register_profile(
        "repeatable", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
    )
    settings.load_profile("repeatable")
    config.option.loadscopereorder = False  # xdist would start the groups with the most tests first.
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # It would ask the network when it is imported.
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # Importing makes a million objects, and little garbage.
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `--dist=loadgroup` a file without groups stays on one worker, so its fixtures run once."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))
    if "PYTEST_XDIST_WORKER" in os.environ:
        places = {f"tests/{name}.py": place for place, name in enumerate(LONGEST)}
        items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Spare each collection, and each search with `gc.get_objects`, all that was imported before."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def drops_large_files(request):
    """Checkpoints would add up to gigabytes, and writing is faster into pages that were just given back."""
    folder = request.getfixturevalue("tmp_path") if "tmp_path" in request.fixturenames else None
    failures = request.session.testsfailed
    yield
    if folder and request.session.testsfailed == failures:
        with suppress(OSError):
            for path in list(folder.rglob("*.safetensors")):
                path.unlink()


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
