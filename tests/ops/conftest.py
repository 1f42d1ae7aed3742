import pytest

from tests.ops.tester.interpreter import Interpreter


@pytest.fixture(scope="session")
def interpreter():
    pytest.importorskip("triton")
    child = Interpreter()
    yield child
    child.close()
