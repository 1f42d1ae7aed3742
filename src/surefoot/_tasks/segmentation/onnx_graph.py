"""What `predict` does around a segmenter, as ONNX nodes: normalising, resizing and choosing classes.

They are written out since sizes here depend on rounding, which torch's exporter would fix at the example's.
"""

from collections.abc import Sequence

import numpy as np
import onnx

from surefoot._tasks.pixels import Normalizer
from surefoot._tasks.segmentation.settings import LONGEST_IN_SHORT_SIDES, InferenceSettings

INPUT, OUTPUT = "network_input", "network_logits"
_PREFIX = "around_"

_NORMALISE = """
    floats = Cast<to = 1>(images)
    scaled = Mul(floats, scale)
    shifted = Add(scaled, offset)
    normalised = Transpose<perm = [0, 3, 1, 2]>(shifted)
    size = Shape<start = 1, end = 3>(images)
    sides = Cast<to = 11>(size)
"""
_KEEP_SIDES = "wanted = Identity(sides)"
_FIT_SIDES = """
    short = ReduceMin(sides)
    long = ReduceMax(sides)
    by_short = Div(short_side, short)
    by_long = Div(long_side, long)
    factor = Min(by_short, by_long)
    fitted = Mul(sides, factor)
    rounded = Round(fitted)
    wanted = Max(rounded, one)
"""
_RESIZE = f"""
    units = Div(wanted, unit)
    whole_units = Ceil(units)
    stretched = Mul(whole_units, unit)
    input_size = Cast<to = 7>(stretched)
    batch = Shape<end = 1>(images)
    input_shape = Concat<axis = 0>(batch, colours, input_size)
    {INPUT} = Resize<mode = "linear", antialias = {{shrinks}}, exclude_outside = {{shrinks}}>
        (normalised, , , input_shape)
"""
_CHOOSE = f"""
    classes = Shape<end = 2>({OUTPUT})
    output_shape = Concat<axis = 0>(classes, size)
    enlarged = Resize<mode = "linear", coordinate_transformation_mode = "{{corners}}">
        ({OUTPUT}, , , output_shape)
    best = ArgMax<axis = 1, keepdims = 0>(enlarged)
    masks = Gather(mask_values, best)
"""


def surround(
    network: onnx.GraphProto,
    normalize: Normalizer,
    settings: InferenceSettings,
    align_corners: bool,
    mask_values: Sequence[int],
) -> None:
    """Change `network`, from `INPUT` to `OUTPUT`, into a graph from RGB bytes to masks."""
    scale = 1 / np.array(normalize.std, np.float32)
    constants = {
        "scale": scale,
        "offset": -np.array(normalize.mean, np.float32) * scale,
        "unit": np.array(settings.size_unit, np.float64),
        "colours": np.array([3], np.int64),
        "mask_values": np.array(mask_values, np.int64),
    }
    if fits := isinstance(settings.short_side, int):
        side = np.array(settings.short_side, np.float64)
        constants |= {"short_side": side, "long_side": side * LONGEST_IN_SHORT_SIDES, "one": np.ones(())}
    before = _parse(_NORMALISE + (_FIT_SIDES if fits else _KEEP_SIDES) + _RESIZE.format(shrinks=int(fits)))
    after = _parse(_CHOOSE.format(corners="align_corners" if align_corners else "half_pixel"))
    nodes = [*before.node, *network.node, *after.node]
    for field in ("node", "input", "output"):
        network.ClearField(field)
    network.node.extend(nodes)
    network.input.extend(before.input)
    network.output.extend(after.output)
    network.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value), _PREFIX + name) for name, value in constants.items()
    )


def _parse(nodes: str) -> onnx.GraphProto:
    """With a prefix on each inner name, so that none is also the network's."""
    ends = "(uint8[batch, height, width, 3] images) => (int64[batch, height, width] masks)"
    graph = onnx.parser.parse_graph(f"around {ends} {{ {nodes} }}")
    for names in (each for node in graph.node for each in (node.input, node.output)):
        names[:] = [
            name if name in ("", "images", "masks", INPUT, OUTPUT) else _PREFIX + name for name in names
        ]
    return graph
