"""`add_layer_norm` in Triton. A program holds a few whole rows.

The width is a constant, so that loads are vectors: a network has only one.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot._runtime.layout import arithmetic_dtype

_TILE = 2048
_MOST_PARTS = 512  # Backward's programs, each of which sums its own rows.
_REALS = {torch.float32: tl.float32, torch.float64: tl.float64}


def _layout(tokens: Tensor) -> tuple[int, dict[str, Any]]:
    """The number of rows, and the constants."""
    width = tokens.shape[2]
    block = 1 << (width - 1).bit_length()
    constants = {
        "WIDTH": width,
        "BLOCK": block,
        "ROWS": max(1, _TILE // block),
        "warps": max(4, block // 512),
    }
    return tokens.numel() // width, constants | {"REAL": _REALS[arithmetic_dtype(tokens)]}


def forward(
    tokens: Tensor, branch: Tensor, scale: Tensor, weight: Tensor, bias: Tensor,
    total: Tensor, normed: Tensor, eps: float,
) -> None:  # fmt: skip
    rows, constants = _layout(tokens)
    programs = blocks(rows, constants["ROWS"])
    _add_and_norm.launch(programs, tokens, branch, scale, weight, bias, total, normed, rows, eps, **constants)


def backward(
    total: Tensor, branch: Tensor, scale: Tensor, weight: Tensor, of_total: Tensor, of_normed: Tensor,
    of_tokens: Tensor, of_branch: Tensor, sums: Tensor, eps: float,
) -> None:  # fmt: skip
    rows, constants = _layout(total)
    parts = sums.new_empty(min(blocks(rows, constants["ROWS"]), _MOST_PARTS), *sums.shape)
    tensors = (total, branch, scale, weight, of_total, of_normed, of_tokens, of_branch, parts)
    _add_and_norm_backward.launch(len(parts), *tensors, rows, len(parts), eps, **constants)
    torch.sum(parts, 0, out=sums)


@triton.jit
def _standardised(
    x: tl.tensor, inside: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    centred = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    inverse = 1 / tl.sqrt(tl.sum(centred * centred, 1)[:, None] / WIDTH + tl.cast(eps, x.dtype))
    return centred * inverse, inverse


@Kernel
def _add_and_norm(
    tokens: tl.tensor, branch: tl.tensor, scale: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    total: tl.tensor, normed: tl.tensor, rows: tl.int64, eps: tl.float64,
    REAL: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = (
        (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None],
        tl.arange(0, BLOCK)[None, :],
    )
    within = column < WIDTH
    inside, place = (row < rows) & within, row * WIDTH + column
    x = tl.load(tokens + place, inside, 0.0).to(REAL)
    x += tl.load(scale + column, within, 0.0).to(REAL) * tl.load(branch + place, inside, 0.0).to(REAL)
    tl.store(total + place, x, inside)
    unit, _ = _standardised(x, inside, eps, WIDTH)
    result = unit * tl.load(weight + column, within).to(REAL) + tl.load(bias + column, within).to(REAL)
    tl.store(normed + place, result, inside)


@Kernel
def _add_and_norm_backward(
    total: tl.tensor, branch: tl.tensor, scale: tl.tensor, weight: tl.tensor, of_total: tl.tensor,
    of_normed: tl.tensor, of_tokens: tl.tensor, of_branch: tl.tensor, parts: tl.tensor,
    rows: tl.int64, programs: tl.int64, eps: tl.float64,
    REAL: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    within = column < WIDTH
    scales, weights = (
        tl.load(scale + column, within, 0.0).to(REAL),
        tl.load(weight + column, within, 0.0).to(REAL),
    )
    of_scale = tl.zeros([ROWS, BLOCK], REAL)
    of_weight = tl.zeros([ROWS, BLOCK], REAL)
    of_bias = tl.zeros([ROWS, BLOCK], REAL)
    first = program * ROWS
    while first < rows:
        row = (first + tl.arange(0, ROWS))[:, None]
        inside, place = (row < rows) & within, row * WIDTH + column
        x = tl.load(total + place, inside, 0.0).to(REAL)
        incoming = tl.load(of_normed + place, inside, 0.0).to(REAL)
        gradient = tl.load(of_total + place, inside, 0.0).to(REAL)
        added = tl.load(branch + place, inside, 0.0).to(REAL)
        unit, inverse = _standardised(x, inside, eps, WIDTH)
        of_unit = incoming * weights
        along = tl.sum(of_unit, 1)[:, None] / WIDTH + unit * (tl.sum(of_unit * unit, 1)[:, None] / WIDTH)
        gradient += (of_unit - along) * inverse
        tl.store(of_tokens + place, gradient, inside)
        tl.store(of_branch + place, gradient * scales, inside)
        of_scale += gradient * added
        of_weight += incoming * unit
        of_bias += incoming
        first += programs * ROWS
    own = parts + program * 3 * WIDTH + column
    tl.store(own, tl.sum(of_scale, 0)[None, :], within)
    tl.store(own + WIDTH, tl.sum(of_weight, 0)[None, :], within)
    tl.store(own + 2 * WIDTH, tl.sum(of_bias, 0)[None, :], within)
