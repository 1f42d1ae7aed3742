"""Copying contiguous maps to channels-last, every level in one launch."""

from math import gcd

import torch
import triton.language as tl
from torch import Tensor

from surefoot._runtime.launch import Kernel, blocks
from surefoot.ops._roi_align.gpu_pyramid import locate_tile, padded, pick

_SIDE = 64


def to_channels_last(sources: list[Tensor]) -> list[Tensor]:
    targets = [torch.empty_like(maps, memory_format=torch.channels_last) for maps in sources]
    images, channels = sources[0].shape[:2]
    areas = [maps.shape[2] * maps.shape[3] for maps in sources]
    _transpose.launch(
        images * blocks(channels, _SIDE) * sum(blocks(area, _SIDE) for area in areas),
        *padded(sources),
        *padded(targets),
        *(images, channels, *padded(areas, 0)),
        LEVELS=len(sources),
        AREA_UNIT=8 if gcd(8, *areas) == 8 else 1,
        CHANNEL_UNIT=gcd(channels, 8),
        PIXELS=_SIDE,
        CHANNELS=_SIDE,
    )
    return targets


@Kernel
def _transpose(
    in0: tl.tensor, in1: tl.tensor, in2: tl.tensor, in3: tl.tensor, in4: tl.tensor, in5: tl.tensor,
    out0: tl.tensor, out1: tl.tensor, out2: tl.tensor, out3: tl.tensor, out4: tl.tensor, out5: tl.tensor,
    images: tl.int64, channels: tl.int64,
    area0: tl.int64, area1: tl.int64, area2: tl.int64, area3: tl.int64, area4: tl.int64, area5: tl.int64,
    LEVELS: tl.constexpr, AREA_UNIT: tl.constexpr, CHANNEL_UNIT: tl.constexpr,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    areas = (area0, area1, area2, area3, area4, area5)
    depths = (channels, channels, channels, channels, channels, channels)
    level, tile = locate_tile(tl.program_id(0).to(tl.int64), images, areas, depths, PIXELS, CHANNELS, LEVELS)
    # Rounding to the units changes nothing, but lets the compiler use vectors.
    area = pick(level, areas, LEVELS) // AREA_UNIT * AREA_UNIT
    channels = channels // CHANNEL_UNIT * CHANNEL_UNIT
    channel_tiles, pixel_tiles = tl.cdiv(channels, CHANNELS), tl.cdiv(area, PIXELS)
    strip = tile // channel_tiles
    image = strip // pixel_tiles
    channel = (tile - strip * channel_tiles) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    pixel = (strip - image * pixel_tiles) * PIXELS + tl.arange(0, PIXELS)[:, None]
    inside = (pixel < area) & (channel < channels)
    planar = (image * channels + channel) * area + pixel
    interleaved = (image * area + pixel) * channels + channel
    source = pick(level, (in0, in1, in2, in3, in4, in5), LEVELS)
    target = pick(level, (out0, out1, out2, out3, out4, out5), LEVELS)
    tl.store(target + interleaved, tl.load(source + planar, inside), inside)
