import math

import torch

from surefoot import ops
from surefoot.ops._roi_align import reference
from tests.ops.specs.resize import maps
from tests.ops.tester.spec import Call, OpSpec


def random_rois(count, images, extent, sides):
    """Boxes at any angle, with centres anywhere in a square image."""
    return torch.cat(
        [
            torch.randint(images, (count, 1)).float(),
            torch.rand(count, 2) * extent,
            torch.empty(count, 2).uniform_(*sides),
            torch.empty(count, 1).uniform_(-math.pi, math.pi),
        ],
        dim=1,
    )


def pyramid(channels_last=False):
    return [maps(2, 4, *size, channels_last=channels_last) for size in ((8, 9), (4, 5), (2, 3))]


def one_map(*rois, size=(2, 3), ratio=2, **options):
    return Call(maps(2, 3, 6, 7), torch.tensor(rois, dtype=torch.float32), size, 0.5, ratio, **options)


SCALES = (1 / 4, 1 / 8, 1 / 16)
GOOD = (1, 6.3, 5.2, 7, 4, 0.4)
NO_AREA = ((0, 5, 5, 0, 4, 1), (1, 5, 5, 4, 0, 1), (1, 7, 3, 0, 0, 0))


def with_bad(column, value, **options):
    return lambda: one_map(GOOD, GOOD, (*GOOD[:column], value, *GOOD[column + 1 :]), **options)


def on_levels(*levels, channels_last=False):
    rois = random_rois(len(levels), 2, 32, (4, 30))
    return Call(pyramid(channels_last), rois, 2, SCALES, 2, levels=torch.tensor(levels, dtype=torch.int32))


def by_size():
    rois = random_rois(5, 2, 32, (4, 30))
    rois[:, 3:5] = torch.tensor([[3, 5], [8, 8], [7.9, 8], [32, 8], [40, 50]])
    return Call(pyramid(), rois, 3, SCALES, 0, canonical_size=16)


SPECS = [
    OpSpec(
        ops.roi_align_rotated,
        reference.roi_align_rotated,
        samples={
            "typical": lambda: Call(maps(2, 4, 5, 6), random_rois(4, 2, 12, (2, 9)), (2, 3), 0.5, 2),
            "channels last": lambda: Call(
                maps(2, 8, 9, 6, channels_last=True), random_rois(3, 2, 20, (4, 24)), 3, 0.3, 2
            ),
            "odd depth": lambda: Call(
                maps(1, 131, 3, 4, channels_last=True), torch.tensor([[0, *GOOD[1:]]]), 2, 0.25, 1
            ),
            "few rois": lambda: Call(maps(1, 3, 13, 17), random_rois(1, 1, 13, (4, 9)), (1, 2), 1.0, 2),
            "many bins": lambda: one_map(GOOD, size=(9, 8), ratio=1),
            "adaptive": lambda: one_map(GOOD, (0, 7, 5, 19, 13, -2), *NO_AREA, ratio=0),
            "no area": lambda: one_map(*NO_AREA),
            "not aligned": lambda: one_map(GOOD, *NO_AREA, ratio=0, aligned=False),
            "on the border": lambda: one_map(
                (0, -1, -1, 0, 0, 0), (1, 15, 13, 0, 0, 0), (0, -1.5, 4, 0, 0, 0)
            ),
            "huge and far": lambda: one_map(
                (0, 6, 5, 3e38, 3e38, 1), (1, -3e38, 3e38, 4, 4, 1e30), size=3, ratio=1
            ),
            "levels given": lambda: on_levels(2, 0, 2, channels_last=True),
            "levels by size": by_size,
            "mixed layouts": lambda: Call(
                [maps(1, 4, 5, 6), maps(1, 4, 3, 3, channels_last=True), maps(1, 4, 1, 1)],
                *(random_rois(3, 1, 16, (4, 20)), 1, SCALES, 2),
                levels=torch.arange(3),
            ),
            "one cell": lambda: Call(maps(2, 3, 1, 1), random_rois(3, 2, 4, (1, 9)), 2, 0.25, 2),
            "no rois": lambda: Call(maps(2, 3, 4, 5), torch.zeros(0, 6), 7, 0.5, 2),
            "no images": lambda: Call(maps(0, 3, 4, 5), torch.zeros(0, 6), 7, 0.5, 2),
            "no channels": lambda: Call(maps(2, 0, 4, 5), torch.tensor([GOOD]), 2, 0.5, 2),
            "no bins": lambda: one_map(GOOD, size=(0, 2)),
        },
        errors={
            "nan": (with_bad(1, math.nan), r"rois\[2, 1\] is nan, but the cx of row 2 must be finite"),
            "infinite angle": (with_bad(5, math.inf), "theta of row 2 must be finite"),
            "negative side": (with_bad(4, -2.5), "is -2.5, but the h of row 2 must be 0 or more"),
            "past the batch": (with_bad(0, 2), r"batch index of row 2 must be a whole number in 0\.\.1"),
            "negative image": (with_bad(0, -1), r"rois\[2, 0\] is -1"),
            "fractional image": (with_bad(0, 0.5), r"rois\[2, 0\] is 0.5"),
            "no image": (lambda: Call(maps(0, 3, 4, 5), torch.tensor([GOOD]), 2, 1, 2), "features has none"),
            "too large to sample": (with_bad(3, 1e30, ratio=0), "w of row 2 must be at most the map's"),
            "level": (lambda: on_levels(0, 3), r"levels\[1\] is 3, but must be in 0\.\.2"),
            "negative level": (lambda: on_levels(-1, 3), r"levels\[0\] is -1"),
            "float levels": (lambda: one_map(GOOD, levels=torch.tensor([0.5])), "levels is torch.float32"),
            "level count": (lambda: one_map(GOOD, levels=torch.arange(2)), r"levels has shape \(2,\)"),
            "five columns": (lambda: one_map(GOOD[1:]), r"rois has shape \(1, 5\)"),
            "no rows": (lambda: Call(maps(2, 3, 0, 5), torch.tensor([GOOD]), 2, 1, 2), "at least one row"),
            "depths": (
                lambda: Call([maps(2, 3, 4, 4), maps(2, 4, 2, 2)], torch.tensor([GOOD]), 2, SCALES[:2], 2),
                r"features\[1\] has shape \(2, 4, 2, 2\)",
            ),
            "no maps": (lambda: Call([], torch.tensor([GOOD]), 2, [], 2), "1 to 6 maps"),
            "scale count": (lambda: Call(pyramid(), torch.tensor([GOOD]), 2, 0.25, 2), "each of the 3 maps"),
            "strides": (lambda: Call(pyramid(), torch.tensor([GOOD]), 2, (4, 8, 16), 2), "decreasing"),
            "zero scale": (lambda: Call(maps(2, 3, 4, 5), torch.tensor([GOOD]), 2, 0, 2), "above 0"),
            "size": (lambda: one_map(GOOD, size=2.5), "output_size is 2.5"),
            "ratio": (lambda: one_map(GOOD, ratio=-1), "Pass 0 for adaptive"),
        },
        other_variants=("levels given", "levels by size", "few rois"),
    )
]
