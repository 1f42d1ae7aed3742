import multiprocessing
import threading

import numba
import numpy as np
import pytest
import torch

from surefoot._runtime.pool import parallel_for
from surefoot._runtime.vector_math import exp_of_nonpositive


@pytest.fixture
def three_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


def spans(count, nanoseconds_each):
    seen = []
    parallel_for(
        lambda *span: seen.append((*span, threading.get_ident())), count, nanoseconds_each=nanoseconds_each
    )
    return sorted(seen)


def test_large_work_is_shared_out_once(three_threads):
    seen = spans(10, 1e6)
    assert [span[:2] for span in seen] == [(0, 3), (3, 6), (6, 10)]
    assert len({span[2] for span in seen}) > 1


def test_small_work_runs_inline(three_threads):
    assert spans(10, 1) == [(0, 10, threading.get_ident())]


def test_an_error_on_another_thread_reaches_the_caller(three_threads):
    with pytest.raises(ZeroDivisionError):
        parallel_for(lambda start, stop: 1 / (stop - 9), 9, nanoseconds_each=1e6)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_pool_works_in_a_forked_child(three_threads):
    spans(10, 1e6)
    child = multiprocessing.get_context("fork").Process(target=spans, args=(10, 1e6), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_the_vector_exponential_has_float32_precision():
    exp = numba.vectorize(["float32(float32)"])(lambda x: exp_of_nonpositive(x))
    x = np.linspace(-87, 0.01, 100_001, dtype=np.float32)
    np.testing.assert_allclose(exp(x), np.exp(x.astype(np.float64)), rtol=2.5e-7)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(exp(np.float32([-np.inf, -1e30, 0, np.nan])), [0, 0, 1, np.nan])
