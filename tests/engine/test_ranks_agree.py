"""Ranks wait for each other, stop together, and refuse different copies of their inputs."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch.distributed as dist

from surefoot import InputError
from surefoot._engine import setup, world
from surefoot._engine.signals import RankError
from surefoot._engine.trainer import Trainer
from surefoot._tasks import jobs
from tests.cli.program import (
    assert_same_weights,
    before_call,
    die,
    saved_steps,
    surefoot_process,
    training,
)
from tests.data.tasks import add_sample
from tests.engine import tiny
from tests.engine.test_last_good_step import Trap, trapped
from tests.engine.test_ranks import become_rank, free_port

pytestmark = pytest.mark.usefixtures("no_report")


def on_both(program, *words):
    """`program` makes its own checks. Each `join_world` in it keeps to the one group."""
    ranks = [partial(become_rank, rank, port, _join_once) for port in [free_port()] for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        for outcome in pool.map(partial(surefoot_process, words, program=program), ranks):
            outcome.succeeded()


def _join_once():
    world._join_ranks("gloo")
    world._join_ranks = dist.destroy_process_group = lambda *_: None
    tiny.without_pauses()


def is_main():
    return os.environ["RANK"] == "0"


def meet_other_copies(words):
    data, relabelled, grown, out = words
    for other, phrase in ((relabelled, "val: 1 with other labels: 6"), (grown, "train: 1 added: 9")):
        with pytest.raises(InputError, match=f"on rank 1 differs from rank 0's in its {phrase}"):
            tiny.train(data if is_main() else other, out / "refused", steps=None, epochs=1)
    for seed in range(2):
        tiny.train(data if is_main() else out / "copy", out / f"run{seed}", seed=seed)
    with world.join_world("cpu") as both:
        with pytest.raises(InputError, match="is not the same on every rank"):
            jobs.load_task(out / f"run{both.rank}", {}, both, tiny.network())
        task = jobs.load_task(out / "run0", {}, both, tiny.network())
        jobs.evaluate(task, data if is_main() else grown, None, "val")
        with pytest.raises(InputError, match="differs from rank 0's in its val"):
            jobs.evaluate(task, data if is_main() else relabelled, None, "val")
        with pytest.raises(InputError, match="does not exist") as caught:
            jobs.evaluate(task, data if is_main() else out / "absent", None, "val")
        assert ("That happened on rank 1" in caught.value.hint) == is_main()
    dist.barrier()


def test_ranks_with_different_copies_are_refused(tmp_path):
    data = tiny.dataset(tmp_path / "data")
    relabelled, grown, _ = (
        shutil.copytree(data, tmp_path / name) for name in ("relabelled", "grown", "copy")
    )
    add_sample("segmentation", relabelled, 6, "val", shifted=True)
    add_sample("segmentation", grown, 9, "train")
    on_both(meet_other_copies, data, relabelled, grown, tmp_path)


def armed(place, call):
    """Only the main rank calls a callback."""
    trap = Trap(call)
    before_call(Trainer, "run", 1, partial(trap.on_start, None))
    return trapped(place, trap)


def fail_on_one_rank(words):
    data, out = words
    train = partial(tiny.train, data, accumulate=2)
    train(out / "unbroken", **trapped("loading", Trap()))
    for place, on_main, call in (("loading", False, 8), ("loading", True, 7), ("callback", True, 3)):
        run, is_at_fault = out / f"{place}{call}", on_main == is_main()
        with pytest.raises(MemoryError if is_at_fault else RankError, match="trapped"):
            train(run, **armed(place, call if is_at_fault else None))
        assert saved_steps(run) == [3]
        train(run, resume=True, **trapped(place, Trap()))
        assert_same_weights(run, out / "unbroken")
    # This one leaves the main rank in a collective, until the other has gone.
    with pytest.raises(RuntimeError if is_main() else MemoryError):
        train(out / "forward", **armed("forward", None if is_main() else 8))


def resume_after_the_loss_of_a_rank(words):
    tiny.train(*words, accumulate=2, resume=True, **trapped("forward", Trap()))


def test_an_error_on_one_rank_loses_no_whole_step(tmp_path):
    data = tiny.dataset(tmp_path / "data")
    on_both(fail_on_one_rank, data, tmp_path)
    assert saved_steps(tmp_path / "forward") == [3]
    on_both(resume_after_the_loss_of_a_rank, data, tmp_path / "forward")
    assert_same_weights(tmp_path / "forward", tmp_path / "unbroken")


def check_slowly_then_die():
    """The check lasts until the other rank has been met thrice, each of which restarts its timeout."""
    met, all_reduce = threading.Semaphore(0), dist.all_reduce

    def counting(*arguments):
        all_reduce(*arguments)
        met.release()

    def check():
        dist.all_reduce = counting
        assert all(met.acquire(timeout=60) for _ in range(3))
        die()

    world._SECONDS_BETWEEN_BEATS = 0.01
    before_call(setup, "checked", 1, check)


def test_ranks_wait_for_a_long_check_but_not_for_a_dead_rank(streets, tmp_path):
    port = free_port()
    ranks = [partial(become_rank, 0, port, check_slowly_then_die), partial(become_rank, 1, port, None)]
    with ThreadPoolExecutor(2) as pool:
        main, other = pool.map(partial(surefoot_process, training(streets, tmp_path)), ranks)
    assert main.code == -9, main.err
    other.failed("[rank 1]", "another rank has stopped", code=1)
