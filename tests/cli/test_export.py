"""ONNX Runtime gives the masks that `surefoot predict` does."""

import json
import os

import numpy as np
import pytest
import torch
from timm.layers import Conv2dSame

import surefoot
from surefoot._tasks.exporting.segmenter import _halve_with_same_padding
from surefoot.data._io.images import read_image
from surefoot.models import Segmenter, SegmenterOutput, add_segmenter
from surefoot.models.layers._necks import PyramidPooling
from tests.cli import program

onnxruntime = pytest.importorskip("onnxruntime")
slow = pytest.mark.skipif(
    "SUREFOOT_SLOW" not in os.environ, reason="set SUREFOOT_SLOW=1 to export every model"
)
SIZES = [(64, 96), (33, 47), (131, 40), (32, 300)]


class Tiny(Segmenter):
    """With the parts of our models that depend on the input's size."""

    align_corners = True

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.stem, self.head = torch.nn.Conv2d(3, 8, 3, stride=2), PyramidPooling(8, 2, num_classes)

    def forward(self, images):
        return SegmenterOutput(self.head(self.stem(images)), ())


@pytest.mark.usefixtures("no_report", "forgets_added_models")
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("tiny", {"short_side": 50, "size_multiple": 8}),
        *(pytest.param(name, {}, marks=slow) for name in surefoot.list_models("segmentation")),
    ],
)
def test_masks_are_the_same_at_any_size(model, settings, streets, tmp_path):
    add_segmenter("tiny", Tiny)
    run, file = tmp_path / "run", tmp_path / "new folder/model.onnx"
    program.train(streets, run, model=model, steps=60, eval_every=0).succeeded()
    program.surefoot("export", run, "--out", file, *(f"{k}={v}" for k, v in settings.items())).succeeded()
    session, ours = onnxruntime.InferenceSession(file), surefoot.load(run, device="cpu", **settings)
    assert json.loads(session.get_modelmeta().custom_metadata_map["surefoot"])["classes"] == list(
        ours.classes
    )
    assert b"site-packages" not in file.read_bytes()
    tiled = np.tile(read_image(min((streets / "images/val").iterdir())), (3, 4, 1))
    for count, (height, width) in enumerate(SIZES, 1):
        images = np.stack([tiled[shift : shift + height, :width] for shift in range(count)])
        (masks,), expected = session.run(None, {"images": images}), np.stack(list(map(ours.predict, images)))
        assert len(np.unique(expected)) > 1 and (masks == expected).mean() > 0.9995


@pytest.mark.parametrize("size", [3, 5])
def test_same_padding_is_timms(size):
    layer = Conv2dSame(2, 3, size, stride=2)
    for x in (torch.randn(1, 2, 7, 10), torch.randn(1, 2, 2, 1)):
        torch.testing.assert_close(_halve_with_same_padding(layer, x), layer(x))


@pytest.mark.usefixtures("no_report")
def test_what_cannot_be_exported_is_named(streets, tmp_path):
    program.train(streets, tmp_path, eval_every=0).succeeded()
    program.surefoot("export", tmp_path, "--out", tmp_path / "model.safetensors").failed(
        "End --out with .onnx"
    )
    program.surefoot("export", tmp_path, "--out", tmp_path / "a.onnx", "inference=sliding").failed(
        "inference=whole"
    )
