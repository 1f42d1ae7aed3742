"""The checks sit in torch's dispatcher: they reach every thread, and leave its other machinery alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from surefoot import InputError, guard
from surefoot._guard import interception, rules
from tests.guard.misuses import assert_same, x
from tests.guard.test_rules import both_modes, fault_of


def lookup(table, ids):
    picked = table.take_along_dim(ids[:, None], 0) + F.embedding(ids, table) + table[ids]
    return (picked * F.one_hot(ids, 4)).sum()


class Listing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator)
        return operator(*args, **(kwargs or {}))


@both_modes
def test_other_threads_are_checked(deferred, device):
    def in_a_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: x(3).to(device)[tensor([3], device=device)]).result()

    assert fault_of(in_a_thread, deferred=deferred).value == 3


@both_modes
def test_removing_the_checks_restores_every_kernel(deferred):
    def kernels():
        dumps = [torch._C._dispatch_dump(entry.operator.name()) for entry in rules.guarded().values()]
        return dumps, torch.cuda.CUDAGraph.replay, torch.cuda.CUDAGraph.capture_begin

    before = kernels()
    handle = interception.install(deferred)
    assert kernels() != before
    handle.remove()
    assert kernels() == before


@both_modes
def test_a_dispatch_mode_sees_the_same_operators_and_faults_are_still_found(deferred):
    table, ids = x(4, 4), tensor([0, 3])
    with Listing() as plain:
        lookup(table, ids)
    with guard(deferred=deferred), Listing() as guarded:
        lookup(table, ids)
    assert guarded.seen == plain.seen
    with Listing():
        assert fault_of(F.one_hot, ids, 3, deferred=deferred).source == "one_hot"


def test_a_tensor_subclass_keeps_its_class_and_is_checked():
    class Mask(torch.Tensor):
        pass

    ids = tensor([0, 3]).as_subclass(Mask)
    with guard():
        assert type(lookup(x(4, 4), ids)) is Mask
        with pytest.raises(InputError, match="one_hot"):
            F.one_hot(ids, 3)


@both_modes
def test_function_transforms_give_the_same_results(deferred):
    def per_sample(table, ids):
        return torch.func.grad(lookup)(table, ids[0]), torch.vmap(lookup, in_dims=(None, 0))(table, ids)

    arguments = x(4, 4), tensor([[0, 3], [1, 1]])
    with guard(deferred=deferred):
        guarded = per_sample(*arguments)
    assert_same(guarded, per_sample(*arguments))


def test_tensors_without_values_pass():
    with guard():
        assert lookup(x(4, 4).to("meta"), tensor([0, 3], device="meta")).is_meta
        with FakeTensorMode():
            assert lookup(torch.empty(4, 4), torch.empty(2, dtype=torch.int64)).shape == ()


@pytest.mark.parametrize(("tracing_mode", "inference"), [("symbolic", False), ("fake", True)])
def test_a_traced_graph_holds_no_check(tracing_mode, inference):
    def trace():
        with torch.inference_mode(inference):
            return make_fx(lookup, tracing_mode=tracing_mode)(x(4, 4), tensor([0, 3])).code

    with guard():
        guarded = trace()
    assert guarded == trace()


@both_modes
def test_compiling_takes_the_programs_frames_and_none_of_the_guards(deferred):
    def broken_in_two(table, ids):
        return lookup(table, ids) + table.repeat_interleave(ids.repeat(2), 0).sum()

    def compiled():
        graphs = []
        torch.compiler.reset()

        def backend(graph, inputs):
            graphs.append(graph.code)
            return graph

        return torch.compile(broken_in_two, backend=backend)(x(4, 4), tensor([0, 3])).item(), graphs

    with guard(deferred=deferred):
        guarded = compiled()
    assert guarded == compiled()


@pytest.mark.parametrize("inference", [False, True])
def test_operators_that_torch_takes_apart_still_compile_whole(inference):
    torch.compiler.reset()
    with guard(), torch.inference_mode(inference):
        result = torch.compile(lookup, backend="aot_eager", fullgraph=True)(x(4, 4), tensor([0, 3]))
    assert_same(result, lookup(x(4, 4), tensor([0, 3])))
