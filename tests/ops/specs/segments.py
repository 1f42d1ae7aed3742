import torch
import torch.nn.functional as F

from surefoot import ops
from surefoot.ops._segments import reference
from tests.ops.tester.spec import Call, OpSpec

RAGGED = (2, 0, 1, 5, 0)
# Short and long ones together. The third covers a whole chunk, and the last starts and ends on one's edge.
MIXED = (3, 40, 1000, 0, 493, 512)


def segments(lengths, *channels, index=torch.int64):
    indptr = F.pad(torch.tensor(lengths, dtype=index).cumsum(0, dtype=index), (1, 0))
    return torch.randn(sum(lengths), *channels).requires_grad_(), indptr


def rounded(values, indptr):
    return values.detach().round().requires_grad_(), indptr


def samples(*reduce):
    return {
        "ragged": lambda: Call(*segments(RAGGED, 4), *reduce),
        "mixed, with ties": lambda: Call(*rounded(*segments(MIXED, 3)), *reduce),
        "wide": lambda: Call(*segments([1, 2, 0] * 12, 2, 35, index=torch.int32), *reduce),
        "one axis": lambda: Call(*segments(RAGGED), *reduce),
        "all empty": lambda: Call(*segments((0, 0), 4), *reduce),
        "no segments": lambda: Call(*segments((), 4), *reduce),
        "no channels": lambda: Call(*segments(RAGGED, 0), *reduce),
    }


def errors(*reduce):
    def given(indptr, rows=5):
        return lambda: Call(torch.ones(rows, 4), torch.tensor(indptr), *reduce)

    return {
        "late start": (given([1, 3, 5]), r"indptr\[0\] is 1, but must be 0"),
        "negative": (given([-4, 3, 5]), r"indptr\[0\] is -4"),
        "falls": (given([0, 4, 2, 1, 5]), r"indptr\[2\] is 2, but must be at least indptr\[1\]"),
        "past the rows": (given([0, 2**40, 5]), r"indptr\[1\] is 1099511627776.*at most 5"),
        "early end": (given([0, 2, 4]), r"indptr\[2\] is 4, but must be 5, the number of rows"),
        "no rows": (given([3], rows=0), r"indptr\[0\] is 3"),
        "no segments": (given([0]), "indptr is of length 1"),
        "floats": (given([0.0, 5.0]), "indptr is torch.float32"),
        "matrix": (given([[0, 5]]), r"indptr has shape \(1, 2\)"),
        "scalar": (lambda: Call(torch.ones(()), torch.tensor([0, 1]), *reduce), r"values has shape \(\)"),
    }


OTHER_REDUCTIONS = {
    f"{reduce}, {name}": samples(reduce)[name]
    for reduce, name in (
        ("sum", "ragged"),
        ("mean", "ragged"),
        ("mean", "mixed, with ties"),
        ("min", "ragged"),
    )
}
UNKNOWN = {"reduction": (lambda: Call(*segments(RAGGED), "amax"), "Did you mean 'max'")}
# As in torch's softmax, the gradient is made from the rounded result.
ROUNDED_SHARES = {torch.float16: 4e-3, torch.bfloat16: 3e-2}

SPECS = [
    OpSpec(
        ops.segment_reduce,
        reference.segment_reduce,
        samples("max") | OTHER_REDUCTIONS,
        errors("max") | UNKNOWN,
        other_variants=("mean, mixed, with ties",),
    ),
    OpSpec(ops.segment_softmax, reference.segment_softmax, samples(), errors(), tolerances=ROUNDED_SHARES),
]
