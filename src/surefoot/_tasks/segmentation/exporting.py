"""Writing a segmenter as an ONNX file that needs neither Surefoot nor torch."""

import json
import logging
import warnings
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame
from torch import Tensor, nn

from surefoot._files import atomic_path
from surefoot._stored import Stored, stamped, writing
from surefoot._tasks.pixels import Normalizer
from surefoot._tasks.segmentation.predictor import inference_settings
from surefoot._tasks.segmentation.training import NAME
from surefoot._tasks.trained import trained_model
from surefoot.errors import InputError
from surefoot.models._segmentation.depthwise import SamePaddedDepthwiseConv

_OPSET = 18  # The first whose Resize can shrink without aliasing.
_EXAMPLE = (2, 3, 1231, 1363)  # No axis reaches 1 inside a network, which would fix it.


def export_onnx(stored: Stored, source: Path, overrides: Mapping[str, object], out: Path) -> None:
    header = stored.header
    if header["task"] != NAME:
        hint = "Run the others from Python, with surefoot.load."
        raise InputError(f"holds {header['model']}, but only segmenters export", source=source, hint=hint)
    settings = inference_settings(stored, overrides)
    if settings.inference != "whole":
        hint = "Add inference=whole, and cut large images up before giving them to the file."
        raise InputError("uses sliding windows, which cannot be exported", source=source, hint=hint)
    if out.suffix.lower() != ".onnx":
        raise InputError("is not the name of an ONNX file", source=out, hint="End --out with .onnx.")
    if not find_spec("onnxscript"):
        raise InputError("exporting needs onnxscript", hint="Run: pip install onnxscript")
    import onnx

    from surefoot._tasks.segmentation import onnx_graph

    cpu = torch.device("cpu")
    model = trained_model(stored, cpu).to(memory_format=torch.contiguous_format).requires_grad_(False)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with writing(out, "onnx"):
        out.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # From torch, about itself.
        program = torch.onnx.export(
            _Logits(model).eval(),
            (torch.zeros(_EXAMPLE),),
            dynamic_shapes=(dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),),
            input_names=[onnx_graph.INPUT],
            output_names=[onnx_graph.OUTPUT],
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    file = program.model_proto
    for node in file.graph.node:
        node.ClearField("metadata_props")  # Stack traces, with this machine's paths.
    normalize = Normalizer(cpu, header["mean"], header["std"])
    onnx_graph.surround(file.graph, normalize, settings, model.align_corners, header["mask_values"])
    facts = {name: header[name] for name in ("model", "classes", "mask_values", "palette")}
    onnx.helper.set_model_props(file, {"surefoot": json.dumps(stamped("onnx", facts))})
    with writing(out, "onnx"), atomic_path(out) as scratch:
        scratch.write_bytes(file.SerializeToString())


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        for layer in (each for each in model.modules() if isinstance(each, nn.Conv2d)):
            is_same = isinstance(layer, Conv2dSame | SamePaddedDepthwiseConv)
            if is_same and layer.stride == (2, 2) and layer.dilation == (1, 1) and layer.kernel_size[0] % 2:
                layer.forward = partial(_halve_with_same_padding, layer)  # type: ignore[method-assign]

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).logits


def _halve_with_same_padding(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """TensorFlow's padding, with a constant total. The usual formula takes the exporter minutes."""
    reach, across, down = layer.kernel_size[0] // 2, 1 - x.shape[3] % 2, 1 - x.shape[2] % 2
    x = F.pad(x, (reach - across, reach + across, reach - down, reach + down))
    return F.conv2d(x, layer.weight, layer.bias, layer.stride, 0, layer.dilation, layer.groups)
