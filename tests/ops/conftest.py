import pytest

from tests.ops.tester.interpreter import Interpreter


@pytest.fixture(scope="session")
def interpreter():
    pytest.importorskip("triton")
    child = Interpreter()
    yield child
    child.close()


@pytest.fixture(params=["cpu", "interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def anywhere(request):
    """Runs a module's `check(device)` on the CPU kernels, the interpreted Triton ones, or a GPU."""
    if request.param == "interpreted":
        return lambda check: request.getfixturevalue("interpreter").run(check, "cpu")
    return lambda check: check(request.param)
