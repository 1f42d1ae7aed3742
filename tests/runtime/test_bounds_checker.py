"""The tester's bounds checker must itself catch an overrun."""

import pytest
import torch

from tests.ops.tester.interpreter import Interpreter

tl = pytest.importorskip("triton.language")


def fill(values: tl.tensor, count: tl.int64, BLOCK: tl.constexpr) -> None:
    tl.store(values + tl.arange(0, BLOCK), 1.0, tl.arange(0, BLOCK) < count)


def fill_five_values(count):
    from surefoot._runtime.launch import Kernel

    Kernel(fill).launch(1, torch.zeros(8)[:5], count, BLOCK=8)


def test_one_element_too_many_is_caught():
    interpreter = Interpreter()
    assert interpreter.run(fill_five_values, 5)
    with pytest.raises(Exception, match="out of bounds"):
        interpreter.run(fill_five_values, 6)
    interpreter.close()
