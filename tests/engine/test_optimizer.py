import pytest
import torch

from surefoot._engine.optimizer import Optimizer
from surefoot._engine.settings import Settings


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_no_update_follows_a_step_that_is_not_finite(name, device):
    model = torch.nn.Linear(3, 1, device=device)
    optimizer = Optimizer(model, Settings(optimizer=name))
    optimizer.set_rate(0.1)

    def moves(value):
        before = model.weight.detach().clone()
        loss = model(torch.full((3,), value, device=device)).sum()
        optimizer.backward(loss)
        optimizer.step(loss)
        return not torch.equal(model.weight, before), optimizer.halted

    assert [moves(value) for value in (1.0, torch.nan, 1.0)] == [(True, False), (False, True), (False, True)]
