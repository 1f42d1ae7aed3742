"""Writing a segmenter as an ONNX file that needs neither Surefoot nor torch."""

import json
import logging
import math
import warnings
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxscript  # noqa: F401 (torch needs it, and would say so only later.)
import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame
from torch import Tensor, nn

from surefoot._engine.user_code import blaming
from surefoot._engine.world import World
from surefoot._files import atomic_path
from surefoot._stored import stamped, writing
from surefoot._tasks.inputs import Normalizer
from surefoot.data import Sample
from surefoot.errors import InputError
from surefoot.models._spec import is_built_in

_OPSET = 18  # The first whose Resize can shrink without aliasing.
# No axis reaches 1 inside a network, which would fix it. Some layers take minutes to export when large.
_EXAMPLE_SIDES, _USERS_EXAMPLE_SIDES = (1231, 1363), (201, 265)
_CHECKED_SIDES, _LEAST_AGREEMENT = (601, 777), 0.995
_EXPECTED = (
    "To be exported, a model must treat images of any size alike, and be one that torch.export can trace."
)


def export_segmenter(task: Any, out: Path, longest: int) -> None:
    """`longest` is the limit on an image's long side, in short sides."""
    header, settings, cpu = task.description, task.settings, torch.device("cpu")
    if out.suffix.lower() != ".onnx":
        raise InputError("is not the name of an ONNX file", source=out, hint="End --out with .onnx.")
    with blaming(task.spec.name, _EXPECTED):
        model = deepcopy(task.model).to(cpu, memory_format=torch.contiguous_format).requires_grad_(False)
    # Some networks take only sides that are multiples of this. Ours must stay free to take any.
    unit, sides = (1, _EXAMPLE_SIDES) if is_built_in(model) else (settings.size_unit, _USERS_EXAMPLE_SIDES)
    example = torch.zeros(2, 3, *(math.ceil(side / unit) * unit for side in sides))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with writing(out, "onnx"):
        out.parent.mkdir(parents=True, exist_ok=True)
    # The warnings are from torch, about itself.
    with blaming(task.spec.name, _EXPECTED), warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            _Logits(model, task.output).eval(),
            (example,),
            dynamic_shapes=(dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),),
            input_names=[INPUT],
            output_names=[OUTPUT],
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    file = program.model_proto
    for node in file.graph.node:
        node.ClearField("metadata_props")  # Stack traces, with this machine's paths.
    normalize = Normalizer(cpu, header["mean"], header["std"])
    _surround(file.graph, normalize, settings, longest, task.align_corners, header["mask_values"])
    facts = {name: header[name] for name in ("model", "classes", "mask_values", "palette")}
    onnx.helper.set_model_props(file, {"surefoot": json.dumps(stamped("onnx", facts))})
    content = file.SerializeToString()
    if not is_built_in(model):
        exact = replace(settings, precision="float32")
        _check(content, type(task)(task.spec, model, exact, header, World(cpu), task.terminal))
    with writing(out, "onnx"), atomic_path(out) as scratch:
        scratch.write_bytes(content)


def _check(content: bytes, task: Any) -> None:
    """The exporter silently fixes whatever a network decides by the size of its example."""
    if not find_spec("onnxruntime"):
        task.terminal.warn("the file was not checked against the model: that needs onnxruntime")
        return
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised too.
    for height, width in (task.settings.window, _CHECKED_SIDES):
        image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
        with blaming(f"{task.spec.name}, exported and run on {height} x {width}", _EXPECTED):
            expected = np.take(task.description["mask_values"], task.predict(Sample(image)))
            session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
            agreement = (session.run(None, {"images": image[None]})[0][0] == expected).mean()
        if agreement < _LEAST_AGREEMENT:
            problem = f"exported, it labels {1 - agreement:.1%} of a {height} x {width} image differently"
            raise InputError(problem, source=task.spec.name, hint=_EXPECTED)


class _Logits(nn.Module):
    def __init__(self, model: nn.Module, output: Any) -> None:
        super().__init__()
        self.model, self._output = model, output
        for layer in (each for each in model.modules() if isinstance(each, nn.Conv2d)):
            is_same = isinstance(layer, Conv2dSame) or getattr(layer, "pads_same", False)
            if is_same and layer.stride == (2, 2) and layer.dilation == (1, 1) and layer.kernel_size[0] % 2:
                layer.forward = partial(_halve_with_same_padding, layer)  # type: ignore[method-assign]

    def forward(self, images: Tensor) -> Tensor:
        return self._output(self.model(images), images).logits


def _halve_with_same_padding(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """TensorFlow's padding, with a constant total. The usual formula takes the exporter minutes."""
    reach, across, down = layer.kernel_size[0] // 2, 1 - x.shape[3] % 2, 1 - x.shape[2] % 2
    x = F.pad(x, (reach - across, reach + across, reach - down, reach + down))
    return F.conv2d(x, layer.weight, layer.bias, layer.stride, 0, layer.dilation, layer.groups)


# The steps around the network are written out, since their sizes depend on rounding, which torch's exporter
# would fix at the example's.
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


def _surround(
    network: onnx.GraphProto,
    normalize: Normalizer,
    settings: Any,
    longest: int,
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
        constants |= {"short_side": side, "long_side": side * longest, "one": np.ones(())}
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
