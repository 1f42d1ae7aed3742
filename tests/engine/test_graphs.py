"""Predicting through CUDA graphs gives what eager calls give, whatever comes before, after or beside it."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import surefoot
from surefoot import InputError, ops
from surefoot._demo.segmentation import generate_streets
from surefoot._engine import network
from surefoot._engine.graphs import Graphs, bucket
from surefoot._runtime.hoisting import hoisted

gpu = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


def test_buckets_are_few_and_pad_little():
    lengths = {count: bucket(count) for count in range(1024, 2**17, 37)}
    assert all(count <= length <= 1.25 * count for count, length in lengths.items())
    assert len(set(lengths.values())) <= 4 * 7 + 1 and bucket(0) == 1024


def test_any_array_goes_in_and_any_nest_comes_out(device):
    def function(stack, backwards, fixed, factor):
        return stack * factor, {"sum": backwards + fixed, "none": None}

    graphs, fixed = Graphs(device, lambda: True), np.broadcast_to(np.int64(1), (3,))
    for factor in (2, 2, 2, 3):
        stack, rest = graphs(function, [np.ones(2), np.zeros(2)], np.arange(3)[::-1], fixed, factor=factor)
        assert stack.tolist() == [[factor] * 2, [0, 0]] and not stack.is_cuda
        assert rest["sum"].tolist() == [3, 2, 1] and rest["none"] is None


class Counted:
    """Python runs in an eager call and in a capture, but not in a replay."""

    def __init__(self, function=lambda x: x * 2):
        self.function, self.calls, self.captures = function, 0, 0

    def __call__(self, *inputs):
        self.calls += 1
        self.captures += torch.cuda.is_current_stream_capturing()
        return self.function(*inputs)


@pytest.fixture
def graphs():
    return Graphs(CUDA, lambda: True)


@gpu
@pytest.mark.parametrize("to_host", [True, False])
def test_replays_never_overwrite_results(graphs, to_host):
    doubled = Counted()
    queued = [graphs.submit(doubled, np.full(2**16, n), to_host=to_host) for n in range(20)]
    assert [one.result().unique().item() for one in queued] == [*range(0, 40, 2)]
    assert (doubled.calls, doubled.captures) == (3, 1)


@gpu
def test_only_shapes_that_recur_are_captured_and_few_of_those(graphs):
    doubled = Counted()
    for size in range(1, 100):
        graphs(doubled, np.ones(size))
    assert doubled.captures == 0
    for size in range(200, 400):
        graphs(doubled, np.ones(size // 2))
    assert 0 < doubled.captures <= 6


@gpu
def test_memory_stays_bounded_while_shapes_come_and_go(graphs):
    widened, held = Counted(lambda x: x.repeat(2**17).sum()), []
    for size in range(64, 164):
        assert {graphs(widened, np.ones(size, np.int32)).item() for _ in range(10)} == {size * 2**17}
        held.append(torch.cuda.memory_reserved())
    assert widened.captures > 80 and max(held[50:]) < 2.5 * max(held[:50])


@gpu
def test_graphs_give_way_to_a_call_that_runs_out_of_memory(graphs):
    def greedy(x):
        if hungry.calls == 1:
            raise torch.OutOfMemoryError
        return x

    doubled, hungry = Counted(), Counted(greedy)
    for function in (doubled, doubled, doubled, hungry, doubled):
        graphs(function, np.ones(1))
    assert (hungry.calls, doubled.captures) == (2, 2)


@gpu
def test_a_bad_value_in_a_replay_is_named_and_then_forgotten(graphs):
    loss, logits = Counted(ops.resize_cross_entropy), torch.zeros(1, 3, 1, 1)
    for _ in range(3):
        good, bad = (graphs.submit(loss, logits, torch.tensor([[[0, label]]])) for label in (1, 7))
        with pytest.raises(InputError, match="7"):
            bad.result()
        assert good.result().item() == pytest.approx(np.log(3))
    assert (loss.calls, loss.captures) == (3, 1)


@gpu
def test_what_is_hoisted_lives_with_its_graph(graphs):
    def steps(count):
        return torch.tensor(range(count), device=CUDA)  # No graph could hold this copy.

    shifted = Counted(lambda x: x + hoisted(steps, len(x)))
    for _ in range(5):
        assert graphs(shifted, np.ones(3, int)).tolist() == [1, 2, 3]
        assert torch.full((3,), -1, device=CUDA).sum() == -3
    assert shifted.captures == 1


@gpu
def test_other_threads_work_during_a_capture(graphs):
    capturing, done = threading.Event(), threading.Event()

    def slow(x):
        if torch.cuda.is_current_stream_capturing():
            capturing.set()
            assert done.wait(30)
        return x + 1

    def meanwhile():
        assert capturing.wait(30)
        own = torch.ones(2**26, device=CUDA).sum().item(), graphs(Counted(), np.ones(2), capture=False).sum()
        torch.rand(2, device=CUDA)
        done.set()
        return own

    with ThreadPoolExecutor() as pool:
        other = pool.submit(meanwhile)
        assert [graphs(slow, np.full(1, n)).item() for n in range(4)] == [1, 2, 3, 4]
        assert other.result() == (2**26, 4)


@gpu
def test_a_failed_capture_costs_a_warning_and_nothing_else(graphs):
    waiting = Counted(lambda x: x * x.sum().item())
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        assert [graphs(waiting, np.full(1, n)).item() for n in range(5)] == [0, 1, 4, 9, 16]
    others, doubled = Graphs(CUDA, lambda: True), Counted()
    assert [others(doubled, np.full(1, n)).item() for n in range(4)] == [0, 2, 4, 6]
    assert waiting.captures == doubled.captures == 1
    held = torch.rand(2**28, device=CUDA).nbytes and torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < held


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    generate_streets(folder / "data", train=8, val=8)
    settings = {"steps": 100, "batch_size": 2, "workers": 0, "eval_every": 50}
    return folder, surefoot.train("fast_scnn", folder / "data", folder / "run", device="cuda", **settings)


def images(*sizes):
    coarse = np.random.default_rng(0).integers(256, size=(len(sizes), 20, 20, 3), dtype=np.uint8)
    return [
        one.repeat(8, 0).repeat(8, 1)[:tall, :wide] for one, (tall, wide) in zip(coarse, sizes, strict=True)
    ]


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (seen.append(1), replay(graph)))
    return seen


@gpu
@pytest.mark.parametrize(
    "settings",
    [{}, {"inference": "sliding", "window": (64, 64)}, {"tta_flip": True}, {"precision": "float32"}],
)
def test_results_do_not_depend_on_graphs(run, settings, replays):
    given = images(*[(96, 128), (70, 101)] * 4)
    eager = surefoot.load(run[0] / "run", cuda_graph=False, **settings)
    expected = [(eager.predict(one), eager.predict(one, probabilities=True)) for one in given]
    assert not replays and len(np.unique(expected[0][0])) > 1
    trained = surefoot.load(run[0] / "run", **settings)
    with torch.inference_mode(), torch.autocast("cuda", torch.float16):
        found = [(trained.predict(one), trained.predict(one, probabilities=True)) for one in given]
    np.testing.assert_equal(found, expected)
    assert replays


@gpu
@pytest.mark.xdist_group("graphs-threads")
def test_threads_on_their_own_streams_share_models(run, replays):
    given = images(*[(64 + 32 * (n % 3), 128) for n in range(60)])
    eager = surefoot.load(run[0] / "run", cuda_graph=False)
    expected, models = [*map(eager.predict, given)], [surefoot.load(run[0] / "run") for _ in range(2)]

    def predict(number):
        with torch.cuda.stream(torch.cuda.Stream() if number % 5 else None):
            return models[number % 2].predict(given[number])

    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_equal([*pool.map(predict, range(len(given)))], expected)
    assert replays


@gpu
@pytest.mark.parametrize("settings", [{}, {"inference": "sliding", "window": (320, 320)}])
@pytest.mark.xdist_group("graphs-threads")
def test_images_that_are_sent_ahead_give_the_same_labels(run, settings):
    given = [one.repeat(5, 0).repeat(5, 1) for one in images(*[(128, 128)] * 24)]
    trained = surefoot.load(run[0] / "run", batch_size=1, **settings)
    np.testing.assert_equal(trained.predict(given), [*map(trained.predict, given)])
    batched = surefoot.load(run[0] / "run", batch_size=4, **settings).predict(given)
    assert np.equal(batched, trained.predict(given)).mean() > 0.99


@gpu
def test_validation_sees_the_latest_weights(run):
    folder, scores = run
    assert surefoot.load(folder / "run", cuda_graph=False).evaluate()["miou"] == scores["miou"]


@gpu
@pytest.mark.xdist_group("graphs-threads")
def test_a_twin_is_whole_before_another_stream_reads_it(run, monkeypatch):
    (image,), rewritten = images((96, 128)), network._rewritten
    expected = surefoot.load(run[0] / "run").predict(image)
    trained = surefoot.load(run[0] / "run")
    monkeypatch.setattr(network, "_rewritten", lambda *given: torch.cuda._sleep(10**9) or rewritten(*given))
    with torch.cuda.stream(torch.cuda.Stream()):
        trained._task.network(torch.zeros(1, 3, 64, 64, device=CUDA))
    np.testing.assert_equal(trained.predict(image), expected)


@gpu
@pytest.mark.xdist_group("graphs-threads")
def test_one_thread_predicts_while_another_evaluates(run):
    trained, (image,) = surefoot.load(run[0] / "run"), images((96, 128))
    expected = trained.predict(image)
    with ThreadPoolExecutor() as pool:
        scores = pool.submit(lambda: [trained.evaluate()["miou"] for _ in range(2)])
        while not scores.done():
            np.testing.assert_equal(trained.predict(image), expected)
    assert scores.result() == [run[1]["miou"]] * 2


@gpu
def test_graphs_go_with_their_model(run):
    trained, (image,) = surefoot.load(run[0] / "run"), images((96, 128))
    for _ in range(3):
        trained.predict(image)
    graphs = weakref.ref(trained._task.graphs)
    del trained
    assert graphs() is None


@gpu
def test_a_module_that_is_lent_after_a_capture_is_followed(run):
    trained, (image,) = surefoot.load(run[0] / "run"), images((96, 128))
    assert [trained.predict(image) for _ in range(3)][-1].min() < len(trained.classes) - 1
    trained.module.head.classifier.bias.data[-1] = 1e4
    assert trained.predict(image).min() == len(trained.classes) - 1


@gpu
@pytest.mark.xdist_group("graphs-export")
def test_a_model_on_the_gpu_exports(run, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    trained, (image,) = surefoot.load(run[0] / "run", device="cuda"), images((96, 128))
    before = [trained.predict(image) for _ in range(3)][-1]
    session = runtime.InferenceSession(trained.export(tmp_path / "model.onnx"))
    assert (session.run(None, {"images": np.stack([image])})[0][0] == before).mean() > 0.95
    np.testing.assert_equal(trained.predict(image), before)


class Waiting(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) * (1 if x.mean().item() > 0 else -1)


@gpu
def test_a_users_model_may_wait_for_the_gpu(tmp_path, replays):
    dark, bright = (np.full((32, 32, 3), level, np.uint8) for level in (0, 255))
    pairs = [(dark, np.zeros((32, 32), np.uint8))] * 2
    surefoot.train(Waiting(3, 2, 1), {"train": pairs}, tmp_path, classes=["a", "b"], steps=1, workers=0)
    trained = surefoot.load(tmp_path, model=Waiting(3, 2, 1))
    found = [trained.predict(image) for image in [dark, bright] * 3]
    np.testing.assert_equal(found, found[:2] * 3)
    assert not replays
