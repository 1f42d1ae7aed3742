import math

import pytest
import torch
import torch.nn.functional as F

from surefoot import InputError
from surefoot.nn import ViewPool
from tests.models.views import random_mapping


def mlp(layers, rows, level, levels):
    for linear, norm in (layers[:2], layers[3:5]):
        weight = linear.weight.view(levels, -1, rows.shape[1])[level]
        state = (norm.running_mean, norm.running_var, norm.weight, norm.bias)
        rows = F.leaky_relu(
            F.batch_norm(rows @ weight.T, *(each.chunk(levels)[level] for each in state)), 0.2
        )
    return rows


def one_point_as_published(pool, values, conditions, level):
    views, levels = len(values), len(pool.content)
    if not views:
        return values.new_zeros(pool.out_channels[level])
    bias, alpha, beta = (
        each.chunk(levels)[level] for each in (pool.score_bias, pool.gate_scale, pool.gate_bias)
    )
    each = mlp(pool.each_view, conditions, level, levels)
    summary = F.pad(each.amax(0, keepdim=True), (0, 1), value=1 / math.sqrt(views + 0.001))
    context = mlp(pool.all_views, summary, level, levels).expand(views, -1)
    scores = (
        mlp(pool.in_context, torch.cat([each, context], 1), level, levels) @ pool.score.weight[level].T + bias
    )
    weights = (scores / math.sqrt(views)).softmax(0) * (alpha * scores.amax(0) + beta).relu().tanh()
    content = mlp(pool.content[level], values, 0, 1)
    return (content * weights.repeat_interleave(content.shape[1] // pool.groups, dim=1)).sum(0)


@pytest.mark.parametrize(("inputs", "outputs"), [([5], [8]), ([5, 3], [8, 4])])
def test_each_level_is_the_published_pool(inputs, outputs, device):
    torch.manual_seed(0)
    pool = ViewPool(inputs, outputs, width=6).to(device, torch.float64).eval()
    for tensor in pool.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.2, 1)
    counts = [3, 0, 1, 4]
    mapping = random_mapping(counts, 4).to(device)
    values = [torch.randn(8, width, dtype=torch.float64, device=device) for width in inputs]
    conditions = mapping.features.double().split(counts)
    expected = torch.stack(
        [
            torch.cat(
                [
                    one_point_as_published(pool, own.split(counts)[point], conditions[point], level)
                    for level, own in enumerate(values)
                ]
            )
            for point in range(len(counts))
        ]
    )
    pooled = pool(values, mapping)
    torch.testing.assert_close(pooled, expected)
    weights = list(pool.parameters())
    ours, right = (torch.autograd.grad(result.square().sum(), weights) for result in (pooled, expected))
    torch.testing.assert_close(ours, right)


def test_unseen_points_change_nothing_for_the_others_in_training():
    pool, values = ViewPool(5, 8), torch.randn(6, 5)
    alone, among_unseen = (pool(values, random_mapping(counts, 3)) for counts in ([2, 1, 3], [2, 0, 1, 0, 3]))
    assert torch.equal(among_unseen[::2], alone)
    assert not among_unseen[1::2].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ViewPool(5, 6), "out_channels is 6, but must be a multiple of the 4 groups"),
        (lambda: ViewPool([5, 5], 8), "as many as in_channels"),
        (lambda: ViewPool(5, 8)(torch.ones(2, 5), random_mapping([3], 1)), r"must have shape \(3, 5\)"),
        (lambda: ViewPool(5, 8)([], random_mapping([3], 1)), "values is 0 tensors"),
        (lambda: ViewPool(5, 8)(torch.ones(2, 5), torch.tensor([0, 2])), "must be a ViewMapping"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
