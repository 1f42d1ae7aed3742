"""Checks that run in other processes: in the interpreter, or as `python -m` under compute-sanitizer."""

import re
import sys

import torch

from surefoot import InputError
from tests.ops.specs import SPECS
from tests.ops.tester.spec import assert_matches_reference, results


def check_sample(op, sample, dtype=torch.float32, strided=False):
    call = SPECS[op].sample(sample).cast(dtype)
    assert_matches_reference(SPECS[op], call.strided() if strided else call)


def check_errors(op, device="cpu"):
    spec = SPECS[op]
    for name, (make, message) in spec.errors.items():
        torch.manual_seed(0)
        call = make().to(device)
        try:
            spec.function(*call.args, **call.kwargs)
        except InputError as error:
            assert re.search(message, str(error)), f"{name}: {error}"
        else:
            raise AssertionError(f"{name} was accepted")


def run_on_the_gpu(ops):
    for spec in map(SPECS.get, ops):
        print(spec.name, flush=True)
        for sample in spec.samples:
            results(spec.function, spec.sample(sample).to("cuda"))
        check_errors(spec.name, "cuda")
    torch.cuda.synchronize()


if __name__ == "__main__":
    run_on_the_gpu(sys.argv[1:])
