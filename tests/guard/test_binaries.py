"""Reading compiled libraries, against what the compilers were asked for."""

import pytest

from surefoot._guard import binaries
from tests.guard.libraries import build

SOURCE = """
int wanted(void);
int optional(void) __attribute__((weak));
int offered(void) { return wanted() + optional(); }
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("elf") / "own.so", SOURCE, "-lm", "-Wl,-rpath,$ORIGIN/lib:/opt/x")


def test_what_a_library_needs_and_offers(library):
    assert "libm.so.6" in binaries.needed_libraries(library)
    assert binaries.needed_symbols(library) == {"wanted"}
    assert binaries.defined_symbols(library) & {"offered", "wanted", "optional"} == {"offered"}
    assert list(map(str, binaries.library_folders(library))) == [str(library.parent / "lib"), "/opt/x"]
    assert binaries.architectures(library) == set()


def test_the_architectures_are_those_given_to_nvcc(tmp_path):
    targets = ["-gencode=arch=compute_80,code=[sm_80,compute_80]", "-gencode=arch=compute_90a,code=sm_90a"]
    path = build(tmp_path / "gpu.so", "__global__ void kernel() {}", *targets, compiler="nvcc")
    assert binaries.architectures(path) == {"sm_80", "compute_80", "sm_90a"}


@pytest.mark.parametrize("kept", [0, 5, 40, 2000, None])
def test_a_cut_or_missing_file_holds_nothing(kept, library, tmp_path):
    path = tmp_path / "cut.so"
    if kept is not None:
        path.write_bytes(library.read_bytes()[:kept])
    assert not binaries.needed_libraries(path)
    assert not binaries.needed_symbols(path)
    assert not binaries.architectures(path)


@pytest.mark.parametrize(
    ("built", "capability", "runs"),
    [
        ("sm_80", (8, 6), True),
        ("sm_86", (8, 0), False),
        ("sm_80", (9, 0), False),
        ("compute_80", (12, 0), True),
        ("compute_90", (8, 9), False),
        ("sm_90a", (9, 0), True),
        ("compute_90a", (10, 0), False),
        ("sm_100a", (10, 3), False),
        ("sm_100f", (10, 3), True),
        ("compute_100f", (12, 0), False),
        ("gfx90a", (9, 0), False),
    ],
)
def test_which_gpus_run_which_code(built, capability, runs):
    assert binaries.runs_on([built], capability) is runs
