"""The convolution in Triton: a tile gathers its neighbours into matrix products, and writes its rows once."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot.ops._sparse_conv.gpu_matrices import CHANNELS_A_GROUP, GROUP, dot_setup, whole_groups, zero_sums
from surefoot.ops._sparse_conv.plan import TILE, Epilogue


class _Blocks(NamedTuple):
    inputs: int
    outputs: int
    stages: int
    warps: int


def _blocks(inputs: int, outputs: int, element_bytes: int) -> _Blocks:
    """Five stages hold three tiles, since a load waits for its rows' numbers. All fit in 99 KB."""
    if element_bytes > 2:
        return _Blocks(128 // element_bytes, 32 if outputs <= 32 else 64, 3, 4)
    width = 32 if outputs <= 32 else 64 if outputs <= 64 else 128
    return _Blocks(64 if inputs % 64 == 0 else 32, width, 5, 4)


def convolve(
    features: Tensor, weight: Tensor, rows: Tensor, offsets: Tensor, count: int, mirrored: bool,
    epilogue: Epilogue | None = None, real: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """With `real`, tiles that are all padding are left unwritten."""
    wanted, after = weight.shape[2], [*epilogue.norm, epilogue.residual] if epilogue else [None] * 5
    if (weight.shape[1] | wanted) % GROUP:
        features, weight = whole_groups(features), whole_groups(weight, 2)
        after = [None if one is None else whole_groups(one) for one in after]
    volume, inputs, outputs = weight.shape
    output, size = features.new_empty((count, outputs)), _blocks(inputs, outputs, features.element_size())
    _convolve.launch(
        rows.shape[0] * blocks(outputs, size.outputs),
        *(features, weight, rows, offsets, output, real, *after),
        *(volume, int(mirrored), inputs // GROUP, outputs // GROUP, epilogue.eps if epilogue else 0.0),
        TILE=TILE,
        INPUTS=size.inputs,
        OUTPUTS=size.outputs,
        warps=size.warps,
        **dot_setup(features, size.stages),
    )
    return output if outputs == wanted else output[:, :wanted].clone()


@Kernel
def _convolve(
    features: tl.tensor, weight: tl.tensor, rows: tl.tensor, offsets: tl.tensor, output: tl.tensor,
    real: tl.tensor, scale: tl.tensor, shift: tl.tensor, mean: tl.tensor, variance: tl.tensor,
    residual: tl.tensor,
    volume: tl.int32, mirrored: tl.int32, input_groups: tl.int32, output_groups: tl.int32, eps: tl.float64,
    TILE: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    STAGES: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    inputs, outputs = input_groups * CHANNELS_A_GROUP, output_groups * CHANNELS_A_GROUP
    slices, strips = tl.cdiv(inputs, INPUTS), tl.cdiv(outputs, OUTPUTS)
    program = tl.program_id(0)
    tile, column = (program // strips).to(tl.int64), program % strips * OUTPUTS + tl.arange(0, OUTPUTS)
    if real is not None:  # noqa: SIM102  The first is decided when it compiles.
        if tile * TILE >= tl.load(real):
            return
    rows, offsets = rows + tile * (1 + volume) * TILE + tl.arange(0, TILE), offsets + tile * (1 + volume)
    sums = zero_sums(features, TILE, OUTPUTS)
    for turn in tl.range(0, tl.load(offsets) * slices, num_stages=STAGES):
        step, channel = 1 + turn // slices, turn % slices * INPUTS + tl.arange(0, INPUTS)
        read, offset = tl.load(rows + step * TILE)[:, None], tl.load(offsets + step)
        offset = tl.where(mirrored != 0, volume - 1 - offset, offset).to(tl.int64)
        source = features + read.to(tl.int64) * inputs + channel[None, :]
        values = tl.load(source, (read >= 0) & (channel < inputs)[None, :], 0.0)
        source = weight + (offset * inputs + channel[:, None]) * outputs + column[None, :]
        matrix = tl.load(source, (channel < inputs)[:, None] & (column < outputs)[None, :], 0.0)
        sums = tl.dot(values, matrix, sums, input_precision=PRECISION, out_dtype=sums.dtype)
    written = tl.load(rows)[:, None]
    place, given = written.to(tl.int64) * outputs + column[None, :], column < outputs
    wanted = (written >= 0) & given[None, :]
    if scale is not None:
        spread = tl.load(variance + column, given, 1).to(sums.dtype) + tl.full([], eps, sums.dtype)
        factor = tl.load(scale + column, given, 0).to(sums.dtype) / tl.sqrt(spread)
        centre = tl.load(mean + column, given, 0).to(sums.dtype)
        bias = tl.load(shift + column, given, 0).to(sums.dtype) - centre * factor
        sums = sums * factor[None, :] + bias[None, :]
        if residual is not None:
            sums += tl.load(residual + place, wanted, 0).to(sums.dtype)
        sums = tl.where(sums < 0, 0, sums)  # NaN stays.
    tl.store(output + place, sums.to(output.dtype.element_ty), wanted)
