"""Tracing names a NaN that matters, and not one that the program masks."""

from math import inf

import pytest
import torch
from torch import nn, tensor

from surefoot import guard


def ratios():
    return tensor([1.0, 0.0]) / tensor([2.0, 0.0])


def by_assignment():
    values = ratios() * 100
    values[values != values] = 0
    return values


def by_writing_a_slice():
    values = ratios()
    values[1:].zero_()
    return values


def gathered_class_by_class():
    scores = torch.zeros(3)
    for index in range(3):
        scores[index] = tensor(float(index == 1)) / float(index == 1)
    return torch.stack([scores[0], scores[1], ratios()[1], ratios().mean()]).nanmean()


def attention_with_an_empty_row():
    scores, hidden = torch.ones(2, 2, requires_grad=True), tensor([[False, True], [True, True]])
    weights = scores.masked_fill(hidden, -inf).softmax(1)
    weights.masked_fill(hidden, 0).sum().backward()
    return scores.grad


def padded_queries():
    attention, tokens = nn.MultiheadAttention(4, 1, batch_first=True), torch.ones(2, 3, 4)
    padding = tensor([[False] * 3, [True] * 3])
    with torch.no_grad():
        return nn.LayerNorm(4)(attention(tokens, tokens, tokens, key_padding_mask=padding)[0])[0] + 1


def overflow_that_the_scaler_skips():
    weight = nn.Parameter(torch.ones(2))
    optimizer, scaler = torch.optim.SGD([weight], 1.0), torch.amp.GradScaler("cpu", 2.0**20)
    scaler.scale((weight.half() * tensor([0, 1]).half()).float().sum()).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_([weight], 1)
    scaler.step(optimizer)
    scaler.update()
    return weight


@pytest.mark.parametrize(
    "program",
    [
        lambda: ratios().nan_to_num(),
        lambda: ratios().nan_to_num_(),
        lambda: torch.where(tensor([True, False]), ratios().sqrt(), 0),
        lambda: (values := ratios())[~values.isnan()].mean(),
        lambda: (values := ratios()[1:] + 1)[values.isfinite()],
        lambda: ratios().double().nansum(),
        lambda: tensor([0.0, 1]).log().exp(),
        lambda: torch.ones_like(ratios()),
        by_assignment,
        by_writing_a_slice,
        gathered_class_by_class,
        attention_with_an_empty_row,
        padded_queries,
        overflow_that_the_scaler_skips,
    ],
)
def test_a_masked_nan_is_not_told(program, capsys):
    with guard(trace=True):
        assert "nan" not in repr(program())
    assert capsys.readouterr().err == ""


def into_a_parameter():
    with torch.no_grad():
        nn.Parameter(torch.ones(2)).add_(ratios())


@pytest.mark.parametrize(
    "harm",
    [
        lambda: (ratios() * torch.ones(2, requires_grad=True)).sum().backward(),
        lambda: ratios().mean().item(),
        lambda: f"{ratios()}",
        lambda: nn.BatchNorm1d(1)(ratios()[:, None]).nan_to_num(),
        into_a_parameter,
    ],
)
def test_a_nan_that_does_harm_is_told_at_once_though_others_were_masked(harm, capsys):
    with guard(trace=True):
        (torch.zeros(1) * inf).nan_to_num()
        harm()
        told = capsys.readouterr().err
    assert told.startswith("surefoot: the first NaN was made by div")
    assert "another" not in told + capsys.readouterr().err


def where_hides_it_only_going_forward():
    values = torch.zeros(2, requires_grad=True)
    torch.where(values > 0, 1 / values, 0).sum().backward()


def masked_only_the_second_time():
    for mask in (torch.clone, torch.nan_to_num):
        mask(ratios())


def beside_a_clean_write():
    values = ratios()
    values[0] = 3


@pytest.mark.parametrize(
    "program",
    [
        lambda: ratios().argmax(),
        lambda: (ratios() > 0.5).float().mean(),
        lambda: ratios().isnan().any().item(),
        lambda: torch.where(tensor([False, True]), ratios(), 0),
        lambda: ((values := ratios()).nan_to_num(), values.sum()),
        where_hides_it_only_going_forward,
        masked_only_the_second_time,
        beside_a_clean_write,
    ],
)
def test_a_nan_that_is_never_masked_is_told_at_the_end(program, capsys):
    with guard(trace=True):
        program()
    assert capsys.readouterr().err.startswith("surefoot: the first NaN was made by")
