"""torch_scatter's rules and flash_attn's masks, against what each documents."""

import warnings
from importlib import import_module
from itertools import pairwise

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from surefoot import InputError
from surefoot.compat._flash_attn import functions as flash_attn
from surefoot.compat._torch_scatter import functions as torch_scatter

SRC, INDEX, INDPTR = [-3, -3, -4, 5, 2], [0, 0, 0, 2, 2], [0, 3, 3, 5]
EXPECTED = {"sum": [-10, 0, 7], "mean": [-10 / 3, 0, 3.5], "max": [-3, 0, 5], "min": [-4, 0, 2]}
SLOPES = {"sum": [1] * 5, "mean": [1 / 3] * 3 + [0.5] * 2, "max": [1, 0, 0, 1, 0], "min": [0, 0, 1, 0, 1]}
LAYOUTS = {
    "scatter": lambda src, index, _, reduce: torch_scatter.scatter(src, index, reduce=reduce),
    "coo": lambda src, index, _, reduce: torch_scatter.segment_coo(src, index, reduce=reduce),
    "csr": lambda src, _, indptr, reduce: torch_scatter.segment_csr(src, indptr, reduce=reduce),
    "batched csr": lambda src, _, indptr, reduce: torch_scatter.segment_csr(
        src[None], indptr[None], None, reduce
    )[0],
}


def given(device, dtype=torch.float32):
    return torch.tensor(SRC, dtype=dtype, device=device), *(
        torch.tensor(each).to(device) for each in (INDEX, INDPTR)
    )


@pytest.mark.parametrize("reduce", EXPECTED)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_empty_groups_ties_and_changes_in_place(layout, reduce, device):
    src, index, indptr = given(device)
    result = LAYOUTS[layout](src.requires_grad_(), index, indptr, reduce)
    assert result.tolist() == pytest.approx(EXPECTED[reduce])
    result.add_(1).sum().backward()
    assert src.grad.tolist() == pytest.approx(SLOPES[reduce])


def test_integers_stay_exact(device):
    src, index, indptr = given(device, torch.int64)
    assert torch_scatter.scatter_mean(src, index).tolist() == [-4, 0, 3]
    assert torch_scatter.segment_mean_csr(src, indptr).tolist() == [-3, 0, 3]
    for found in (
        torch_scatter.scatter_min(src + 2**60, index),
        torch_scatter.segment_min_csr(src + 2**60, indptr),
    ):
        assert [each.tolist() for each in found] == [[2**60 - 4, 0, 2**60 + 2], [2, 5, 4]]


def test_each_row_may_have_its_own_index_and_out_takes_part(device):
    src, index = torch.tensor([[[1.0, 7, 3], [4, 5, 6]], [[1, 1, 0], [0, 1, 0]]], device=device)
    out = src.new_full((2, 2), 5.5)
    result, positions = torch_scatter.scatter_max(src, index.long(), out=out)
    assert result is out and (out.tolist(), positions.tolist()) == ([[5.5, 7], [6, 5.5]], [[3, 1], [2, 3]])
    assert torch_scatter.scatter_mul(src, index.long(), dim_size=3).tolist() == [[3, 7, 1], [24, 5, 1]]


def test_nan_wins(device):
    src, index, indptr = given(device)
    src[1] = torch.nan
    for result, positions in (
        torch_scatter.scatter_min(src, index),
        torch_scatter.segment_max_csr(src, indptr),
    ):
        assert result.isnan().tolist() == [True, False, False] and positions[0] == 1


def test_composites(device):
    src, index, indptr = given(device)
    groups = src[:3], src[3:]
    assert_close(torch_scatter.scatter_softmax(src, index), torch.cat([each.softmax(0) for each in groups]))
    assert_close(
        torch_scatter.scatter_log_softmax(src, index).exp(), torch_scatter.scatter_softmax(src, index)
    )
    assert_close(torch_scatter.scatter_std(src, index)[::2], torch.stack([each.std() for each in groups]))
    assert_close(
        torch_scatter.scatter_logsumexp(src, index)[::2], torch.stack([each.logsumexp(0) for each in groups])
    )
    assert_close(torch_scatter.gather_csr(src[2:], indptr), src[2:][index])


def test_a_run_past_the_rows(device):
    src, _, indptr = given(device)
    if device.type == "cuda":
        assert torch_scatter.segment_csr(src[1:], indptr).isnan().tolist() == [False, False, True]
    else:
        with pytest.raises(InputError, match=r"indptr\[3\] is 5"):
            torch_scatter.segment_csr(src[1:], indptr)


def test_callers_may_be_scripted(lend):
    lend("torch_scatter")
    segment_csr, scatter_max = import_module("torch_scatter").segment_csr, torch_scatter.scatter_max

    def caller(src: Tensor, index: Tensor, indptr: Tensor):
        return segment_csr(src, indptr, reduce="max") + scatter_max(src, index, dim=0)[0]

    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        scripted = torch.jit.script(caller)
        for name in set(torch_scatter.__all__) - {"__version__"}:
            torch.jit.script(getattr(torch_scatter, name))
    src, *others = given("cpu")
    scripted(src.requires_grad_(), *others).sum().backward()
    assert src.grad.tolist() == [2, 0, 0, 2, 0]


def attend(q, k, v, scale, sees):
    """One sequence, whose last query is level with its last key."""
    ahead = (
        torch.arange(len(k), device=q.device)
        - torch.arange(len(k) - len(q), len(k), device=q.device)[:, None]
    )
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for each in (k, v))
    scores = torch.einsum("qhc,khc->hqk", q.float(), k).masked_fill(~sees(ahead), -torch.inf)
    return torch.einsum("hqk,khc->qhc", (scores * scale).softmax(2), v)


def assert_same(found, expected, leaves):
    slopes = torch.randn_like(found)
    pairs = [(each.half(), *torch.autograd.grad(each, leaves, slopes.to(each))) for each in (found, expected)]
    assert_close(*pairs, rtol=0, atol=2e-2)


def test_packed_sequences(device):
    qkv, ends = torch.randn(9, 3, 2, 16, device=device).half().requires_grad_(), [0, 2, 9]
    found = flash_attn.flash_attn_varlen_qkvpacked_func(
        qkv, torch.tensor(ends, device=device).int(), max_seqlen=7, dropout_p=0, softmax_scale=0.3
    )
    expected = [attend(*qkv[a:b].unbind(1), 0.3, torch.isfinite) for a, b in pairwise(ends)]
    assert_same(found, torch.cat(expected), qkv)


@pytest.mark.parametrize(
    ("options", "sees"),
    [({"causal": True}, lambda ahead: ahead <= 0), ({"window_size": (1, 1)}, lambda ahead: ahead.abs() <= 1)],
)
def test_masks_with_fewer_queries_shared_heads_and_an_odd_width(options, sees, device):
    q, kv = (
        torch.randn(*shape, 9, device=device).half().requires_grad_() for shape in ((1, 3, 4), (1, 5, 2, 2))
    )
    found = flash_attn.flash_attn_kvpacked_func(q, kv, **options)
    assert_same(found[0], attend(q[0], *kv[0].unbind(1), 1 / 3, sees), (q, kv))
    with pytest.raises(NotImplementedError, match="Install flash-attn"):
        flash_attn.flash_attn_kvpacked_func(q, kv, softcap=1.0)
