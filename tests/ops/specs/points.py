import math

import torch

from surefoot import ops
from surefoot.ops._points import reference
from tests.ops.tester.spec import Call, OpSpec

RAGGED = {"query_lengths": [1, 1, 0, 1], "lengths": [5, 0, 3, 2]}


def lattice(*shape, side=4):
    """Distances are exact in every dtype, and many are equal."""
    return torch.randint(side, (*shape, 3)).float()


def spoiled(value, count=4):
    return lattice(count).index_put((torch.tensor(2), torch.tensor(1)), torch.tensor(value))


def searches(*options):
    """Samples and errors for an operator that takes `options` after its clouds."""

    def call(queries, points, **batch):
        return lambda: Call(queries(), points(), *options, **batch)

    def of(*shape):
        return lambda: lattice(*shape)

    def ragged(**changes):
        return call(of(3), of(10), **RAGGED | changes)

    samples = {
        "few": call(of(2), of(9)),
        "batch": call(of(2, 1), of(2, 5)),
        "ragged": ragged(),
        "no points": call(of(2), of(0)),
        "no queries": call(of(0), of(3)),
    }
    errors = {
        "point": (call(of(1), lambda: spoiled(math.nan)), r"points\[2, 1\] is nan, but must be finite"),
        "query": (call(lambda: spoiled(-math.inf, 3), of(1)), r"queries\[2, 1\] is -inf"),
        "huge": (call(of(1), lambda: spoiled(1e20)), r"between -1e\+18 and 1e\+18"),
        "columns": (call(of(1), lambda: torch.ones(3, 4)), r"points has shape \(3, 4\)"),
        "one batched": (call(of(1), of(2, 3)), r"must have shape \(2, M, 3\)"),
        "one ragged": (ragged(query_lengths=None), "must be given along with lengths"),
        "offsets": (ragged(lengths=[5, 5, 8, 10]), "the sum of lengths is 28, but must be 10"),
        "negative": (ragged(query_lengths=torch.tensor([3, -1, 0, 1])), r"query_lengths\[1\] is -1"),
        "clouds": (ragged(query_lengths=[3]), r"must have shape \(4\)"),
    }
    return samples, errors


def features(*shape):
    return torch.randn(shape, requires_grad=True)


SAMPLE = OpSpec(
    ops.farthest_point_sample,
    reference.farthest_point_sample,
    {
        "few": lambda: Call(lattice(9), 5),
        "batch": lambda: Call(lattice(2, 6), 3),
        "ragged": lambda: Call(lattice(10), [3, 2, 0, 3], lengths=torch.tensor(RAGGED["lengths"])),
        "repeated points": lambda: Call(lattice(2).repeat(3, 1), 7),
        "no points": lambda: Call(lattice(0), 2),
        "none wanted": lambda: Call(lattice(3), 0),
    },
    {
        "point": (lambda: Call(spoiled(math.nan), 3), r"points\[2, 1\] is nan"),
        "count": (lambda: Call(lattice(3), 0.5), "count is 0.5"),
        "counts": (lambda: Call(lattice(3), [1], lengths=[1, 2]), "one number, or 2"),
        "lengths": (lambda: Call(lattice(3), 1, lengths=[1, 3]), "the sum of lengths is 4"),
    },
)
KNN = OpSpec(ops.knn, reference.knn, *searches(4), other_variants=("ragged",))
BALL = OpSpec(ops.ball_query, reference.ball_query, *searches(3.0, 4))
GROUP = OpSpec(
    ops.group_points,
    reference.group_points,
    {
        "few": lambda: Call(features(5, 3), torch.tensor([[0, 0, -1], [4, 2, 0]])),
        "batch": lambda: Call(features(3, 4, 34), torch.randint(-1, 4, (3, 13), dtype=torch.int32)),
        "no points": lambda: Call(features(0, 2), torch.tensor([-1])),
        "no indices": lambda: Call(features(3, 2), torch.zeros(0, 4, dtype=torch.int64)),
    },
    {
        "index": (lambda: Call(features(3, 2), torch.tensor([[0, 3]])), r"indices\[0, 1\] is 3.* -1 to 2"),
        "batch": (lambda: Call(features(3, 2, 2), torch.tensor([[0]])), r"must have shape \(3, 1\)"),
    },
)
INTERPOLATE = OpSpec(
    ops.knn_interpolate,
    reference.knn_interpolate,
    {
        "few": lambda: Call(lattice(2), lattice(4), features(4, 3)),
        "batch": lambda: Call(lattice(2, 1), lattice(2, 3), features(2, 3, 2), 2),
        "ragged": lambda: Call(lattice(3), lattice(10), features(10, 2), **RAGGED),
    },
    {"features": (lambda: Call(lattice(2), lattice(4), features(2, 3)), r"must have shape \(4, C\)")},
)
SPECS = [SAMPLE, KNN, BALL, GROUP, INTERPOLATE]
