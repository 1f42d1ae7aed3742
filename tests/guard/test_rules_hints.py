"""The last line of a report counts the bad values and names their likely cause."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

from tests.guard.misuses import x
from tests.guard.test_rules import both_modes, fault_of


def labels(values, classes, **options):
    return lambda: F.cross_entropy(x(len(values), classes), tensor(values), **options)


def rows(values):
    return lambda: x(4, 2).index_select(0, tensor(values))


def predictions(values):
    return lambda: F.binary_cross_entropy(tensor(values), x(len(values)))


HINTS = [
    (
        labels([1, 3, 3], 3),
        "2 of 3 labels are out of range, all equal to the class count: labels that start at 1",
    ),
    (labels([1, 3], 3, ignore_index=255), "reduce_zero_label=True"),
    (
        labels([1, 255], 19),
        "1 of 2 labels is out of range: is 255 the void label? Then pass ignore_index=255",
    ),
    (labels([1, -100], 19, ignore_index=255), "ignore_index=-100"),
    (labels([0, 255], 2), "a mask saved as 0 and 255"),
    (labels([0, 1], 1), "one output for two classes"),
    (labels([0, 254], 19, ignore_index=255), "subtracted from the void label"),
    (labels([26, 7, 33], 19), "2 of 3 labels are out of range, from 26 to 33: a head with too few classes"),
    (lambda: F.one_hot(tensor([255]), 19), "This operator ignores none"),
    (lambda: F.embedding(tensor([7]), x(7, 2)), "tokens added to the vocabulary"),
    (rows([0, -1]), "-1 from a lookup"),
    (rows([0, -100]), "-100 marks labels"),
    (rows([0, -2717]), "int32 arithmetic that overflowed"),
    (rows([0, -(2**63)]), "NaN or infinity cast to an integer"),
    (rows([1, 2, 4]), "out of range: numbers that start at 1?"),
    (rows([0, 4]), "one past the end"),
    (rows([0, 40]), "meant for another tensor"),
    (
        lambda: x(4, 3).gather(0, tensor([[0], [9]]).expand(2, 3)),
        "3 of 6 indices are out of range, all equal to 9",
    ),
    (predictions([0.5, -3.0]), "binary_cross_entropy_with_logits"),
    (predictions([0.5, 1.00001]), "rounding"),
    (predictions([nan, nan]), "2 of 2 predictions are out of range: 0 / 0"),
    (predictions([0.5, inf]), "an overflow"),
    (lambda: torch.full((2, 3), -inf).softmax(1).multinomial(1), "a row that is all -inf"),
    (lambda: x(3).log().multinomial(1), "no softmax"),
    (lambda: torch.zeros(2, 3).multinomial(1), "2 of 2 rows are all zeros"),
]


@pytest.mark.parametrize(("call", "words"), HINTS, ids=[words[-30:] for _, words in HINTS])
@both_modes
def test_hint(call, words, deferred):
    assert words in fault_of(call, deferred=deferred).hint
