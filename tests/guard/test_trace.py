"""Tracing leaves a program as it was, keeps little, and makes its notes."""

import copy
import gc
import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import surefoot
from surefoot._guard.trace import history, notes
from tests.guard.tracing import text_at, traced_report


def train(device):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.ReLU(inplace=True), nn.LazyLinear(8)]
    net = nn.Sequential(*layers, nn.LayerNorm(8), nn.Linear(8, 3)).to(device)
    net(torch.randn(5, 4, device=device))
    optimizer = torch.optim.AdamW(net.parameters(), foreach=True)
    for _ in range(2):
        with torch.autocast(device.type, torch.bfloat16):
            scores = checkpoint(net, torch.randn(5, 4, device=device), use_reentrant=False)
        F.cross_entropy(scores.float(), torch.randint(3, (5,), device=device)).backward()
        optimizer.step()
    return copy.deepcopy(net).state_dict(), torch.rand(1, device=device)


def unusual_tensors(device):
    x = torch.arange(6.0, device=device).view(2, 3)
    saved = io.BytesIO()
    torch.save(x + 1, saved)
    saved.seek(0)
    with FakeTensorMode():
        fake = torch.ones(2, device="cpu") * 2
    assert torch.ops.prim.device(fake).type == "cpu"
    return [
        torch.load(saved),
        (x.to_sparse() * 2).to_dense(),
        (x.to_sparse_csr() @ x.T),
        torch.complex(x, x).conj().imag + 1,
        x.to(torch.float8_e4m3fn).float(),
        torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged).sin().values(),
        torch.func.vmap(torch.func.grad(lambda row: row.square().sum()))(x),
        x[:0] + 1,
        x.view(1, 1, 2, 3).repeat(2, 3, 1, 1).contiguous(memory_format=torch.channels_last) + 1,
        torch.tensor([*fake.shape, *(torch.ones(4, device="meta") + 1).shape]),
    ]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("program", [train, unusual_tensors])
def test_a_legal_program_gives_the_same_bits_and_no_note(program, device, capsys):
    plain = program(device)
    with surefoot.guard(trace=True):
        traced = program(device)
    torch.testing.assert_close(traced, plain, rtol=0, atol=0)
    assert "surefoot" not in capsys.readouterr().err


def test_torchs_own_errors_are_left_alone():
    with pytest.raises(RuntimeError, match="must match") as caught, surefoot.guard(trace=True):
        torch.ones(2) + torch.ones(3)
    assert type(caught.value) is RuntimeError


def test_stopping_leaves_nothing_installed():
    def hooks():
        return threading.Thread._bootstrap_inner, torch._ops.OpOverload.__call__, torch.cuda.CUDAGraph.replay

    before = hooks()
    with surefoot.guard(trace=True):
        assert torch._C._len_torch_dispatch_stack() == 1
    assert (hooks(), torch._C._len_torch_dispatch_stack()) == (before, 0)


def test_no_tensor_is_kept_and_history_does_not_grow():
    def writes():
        return sum(type(each) is history.Write for each in gc.get_objects())

    with surefoot.guard(trace=True):
        before = writes()
        window, total = torch.zeros(8), torch.zeros(8)
        first = weakref.ref(window.untyped_storage())
        for step in range(300):
            window = torch.cat([window[1:], torch.rand(1)])
            total[step % 8] += window.sum()
        assert first() is None
        assert writes() - before < 10 * history.MOST_SOURCES


def test_another_thread_is_traced():
    def make():
        return torch.arange(5)

    def program():
        with ThreadPoolExecutor(1) as pool:
            torch.ones(3)[pool.submit(make).result().clone()]

    assert text_at(traced_report(program)["origin"]) == "return torch.arange(5)"


def test_the_first_nan_is_told_once_and_the_program_goes_on(device, capsys):
    with surefoot.guard(trace=True):
        for _ in range(3):
            loss = (torch.zeros(3, device=device).log() * 0 + 1).mean()
    assert loss.isnan()
    told = capsys.readouterr().err
    assert told.startswith("surefoot: the first NaN was made by mul at")
    assert (told.count("NaN"), told.count("from the -inf of log")) == (1, 1)


def test_a_nan_that_nothing_computes_on_is_not_told(capsys):
    with surefoot.guard(trace=True):
        scores = torch.full((3,), torch.nan)
        scores[0] = 1
        assert scores.clone().nansum() == 1
    assert capsys.readouterr().err == ""


def test_notes_are_few_and_reach_the_report(capsys):
    def program():
        for number in range(20):
            exec(compile("torch.zeros(1) / 0", f"<line {number}>", "exec"))
        torch.ones(1)[torch.tensor([1])]

    assert len(traced_report(program)["notes"]) == notes.MOST_OF_A_TOPIC
    assert capsys.readouterr().err.count("NaN was made by div") == notes.MOST_OF_A_TOPIC


def test_a_size_past_two_to_the_31_is_told(device, capsys):
    with surefoot.guard(trace=True):
        torch.empty(2**31 - 1, dtype=torch.uint8, device=device)  # Its pages are never touched.
        assert capsys.readouterr().err == ""
        torch.empty(2, 2**30 + 1, dtype=torch.uint8, device=device)
    assert "2,147,483,650 elements, [2, 1073741825]. That is past 2^31" in capsys.readouterr().err


def test_compiled_code_runs_eagerly_and_that_is_said_once(capsys):
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def look_up(table, rows):
        return table[rows + 1]

    def program():
        look_up(torch.ones(3), torch.tensor([1]))
        look_up(torch.ones(3), torch.tensor([2]))

    assert traced_report(program)["origin"]["op"] == "add"
    assert (graphs, capsys.readouterr().err.count("runs torch.compile eagerly")) == ([], 1)
    look_up(torch.ones(3), torch.tensor([1]))
    assert len(graphs) == 1


@pytest.mark.gpu
def test_a_cuda_graph_is_captured_and_replayed():
    with surefoot.guard(trace=True):
        x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x * 2 + 1
        x.fill_(3)
        graph.replay()
        assert y.tolist() == [7] * 4
