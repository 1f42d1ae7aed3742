import torch

from surefoot import ops
from surefoot.ops._deform_attn import reference
from tests.ops.tester.spec import Call, OpSpec


def attention(shapes=((3, 2), (1, 2)), batch=1, queries=2, heads=2, channels=2, points=2, shift=0):
    shapes = torch.tensor(shapes)
    cells = shapes.prod(1)
    each = (batch, queries, heads, len(shapes), points)
    # Sixty-fourths are exact in every dtype, and odd ones are on no cell's edge. Some lie outside.
    locations = (torch.randint(-8, 40, (*each, 2)) * 2 + 1) / 64
    floats = torch.randn(batch, int(cells.sum()), heads, channels), locations, torch.rand(each)
    value, locations, weights = (one.requires_grad_() for one in floats)
    return Call(value, shapes, cells.cumsum(0) - cells + shift, locations, weights)


def changed(index, change):
    def sample():
        given = list(attention().args)
        given[index] = change(given[index].detach()).requires_grad_(given[index].requires_grad)
        return Call(*given)

    return sample


def not_finite(locations):
    locations.view(-1)[:6:2] = torch.tensor([torch.nan, torch.inf, -1e30])
    return locations


SAMPLES = {
    "small": attention,
    "odd sizes": lambda: attention(((4, 5),), batch=2, queries=70, heads=1, channels=5, points=3),
    "not finite": changed(3, not_finite),
    "no queries": lambda: attention(queries=0),
    "no points": lambda: attention(points=0),
}
ERRORS = {
    "past the end": (lambda: attention(shift=1), "level 1 is misplaced, ending at row 9.* the 8 rows"),
    "before the start": (lambda: attention(shift=-1), "level 0 is misplaced"),
    "negative": (changed(1, torch.neg), "level 0 is misplaced"),
    "huge": (changed(1, lambda shapes: shapes + 2**32), "level 0 is misplaced"),
    "other heads": (changed(4, lambda weights: weights[:, :, :1]), "attention_weights has shape"),
}

SPECS = [OpSpec(ops.ms_deform_attn, reference.ms_deform_attn, SAMPLES, ERRORS)]
