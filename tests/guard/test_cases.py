"""Every script in `faults/`, on each device and in each mode."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.guard.cases import CASES, FOLDER, LEGAL, output_of, report_of

MODES = {"default": {}, "deferred": {"deferred": True}, "trace": {"trace": True}}
in_each_mode = pytest.mark.parametrize("options", MODES.values(), ids=MODES)


class Child:
    """One process for all GPU cases, so that a fault which the guard misses costs no other test its GPU."""

    pool = None

    def call(self, function, *arguments):
        self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self.pool.submit(function, *arguments).result()
        except Exception:
            self.stop()
            raise

    def stop(self):
        if self.pool:
            self.pool.shutdown()
        self.pool = None


@pytest.fixture(scope="module")
def child():
    yield (child := Child())
    child.stop()


@pytest.fixture
def on_device(device, child):
    def call(function, name, options):
        arguments = (name, device, options)
        return function(*arguments) if device.type == "cpu" else child.call(function, *arguments)

    return call


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d[\d.]*(?:e[-+]\d+)?", text)]


def test_every_bad_script_has_its_expectations():
    assert sorted(path.name for path in FOLDER.glob("bad_*.py")) == sorted(CASES)


@in_each_mode
@pytest.mark.parametrize("name", CASES)
def test_a_fault_is_named_and_the_device_still_works(name, options, on_device):
    case = CASES[name]
    report, later_sum = on_device(report_of, name, options)
    assert report is not None, "nothing was raised"
    assert any(word in report["op"] for word in case["op_keywords"])
    assert str(report["value"]) == case["bad_value_text"]
    assert (report["file"], report["line"]) == (str(FOLDER / name), case["line"])
    assert all(report[key] for key in ("argument", "allowed", "hint"))
    problem, place = report["message"].splitlines()[:2]
    assert case["bad_value_text"] in problem
    assert f"{name}:{case['line']}" in place
    assert later_sum == 10


@in_each_mode
@pytest.mark.parametrize("name", [*LEGAL, *CASES])
def test_a_legal_or_mended_script_prints_the_same(name, options, on_device, device):
    plain, guarded = on_device(output_of, name, options)
    assert numbers(plain)
    if device.type == "cpu":
        assert guarded == plain
    else:  # Atomic sums vary from run to run.
        assert numbers(guarded) == pytest.approx(numbers(plain), rel=1e-2, abs=2e-3)
