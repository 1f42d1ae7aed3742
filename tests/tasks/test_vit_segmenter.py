"""What `vit_segmenter` does besides the contract of every segmenter."""

from unittest.mock import Mock

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import surefoot
from surefoot import InputError, create_model
from surefoot._engine.setup import Request, set_up
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World
from surefoot._tasks.jobs import check_settings
from surefoot._tasks.segmentation import Segmentation
from surefoot.models._spec import model_spec
from tests.cli.program import read_json, weights

ONE_STEP = {"steps": 1, "batch_size": 2, "crop": 32, "stride": 16, "pictures": False, "device": "cpu"}


def randomised(model):
    """Norms, scales and biases start as constants, which would hide a mix-up of them."""
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim != 2)
    return model.eval()


@pytest.mark.parametrize("kind", ["Dinov2", "Dinov2WithRegisters"])
@torch.no_grad()
def test_dinov2_in_transformers_format_gives_transformers_features(kind, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{kind}Config")(hidden_size=384, num_attention_heads=6, patch_size=14)
    theirs = randomised(getattr(transformers, f"{kind}Model")(config))
    positions = theirs.embeddings.position_embeddings
    positions[:, 1:] = positions[:, 1].clone()  # The two libraries resize these with different filters.
    theirs.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [0, 0.2, 1], "image_std": [1, 1, 1]}')

    ours, images = create_model("vit_segmenter", 2, pretrained=tmp_path).backbone, torch.randn(1, 3, 28, 42)
    states = theirs(images, output_hidden_states=True).hidden_states
    expected = torch.cat([theirs.layernorm(states[depth][:, -6:]) for depth in (3, 6, 9, 12)], dim=2)
    assert_close(ours.eval()(images).flatten(2).mT, expected, atol=1e-3, rtol=1e-3)
    assert ours.pixel_mean == (0, 51, 255)


@pytest.mark.parametrize(("name", "size"), [("vit_tiny_patch16_dinov3_qkvb", 48), ("test_vit_relpos", 160)])
@torch.no_grad()
def test_timms_features_are_kept(name, size, tmp_path):
    """DINOv3 has registers and rotary embeddings. The other takes one size, so it sees tiles."""
    if not timm.is_model(name):
        pytest.skip(f"this timm has no {name}")
    theirs, tile = randomised(timm.create_model(name)), torch.randn(2, 3, size, 160)
    save_file(theirs.state_dict(), tmp_path / "weights")
    ours = create_model("vit_segmenter", 2, backbone=name, pretrained=tmp_path / "weights").backbone.eval()
    (expected,) = theirs.forward_intermediates(tile, indices=1, norm=True, intermediates_only=True)
    beside = torch.randn(2, 3, size, 32 * (size == 160))
    found = ours(torch.cat([tile, beside], dim=3))
    assert_close(found[:, -expected.shape[1] :, :, :10], expected, atol=1e-4, rtol=1e-4)
    assert found.shape[3] == 10 + beside.shape[3] // 16


@pytest.fixture
def tiny(tmp_path):
    save_file(timm.create_model("test_vit").state_dict(), file := tmp_path / "tiny.safetensors")
    return {"backbone": "test_vit", "pretrained": str(file)}


def test_other_bands_adapt_the_patch_embedding(tiny):
    rgb, five = (create_model("vit_segmenter", 2, **tiny, in_channels=count).backbone for count in (3, 5))
    grey = torch.randn(1, 1, 32, 48)
    assert_close(five(grey.expand(-1, 5, -1, -1)), rgb(grey.expand(-1, 3, -1, -1)), atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("freeze", [False, True])
def test_each_layer_learns_at_its_own_rate(freeze, tiny, streets, tmp_path):
    """AdamW's first step moves a weight by its learning rate."""
    rates = {"lr": 0.1, "backbone_lr_scale": 0.1, "layer_decay": 0.5, "weight_decay": 0, "warmup": 0}
    surefoot.train("vit_segmenter", streets, tmp_path / "run", **ONE_STEP | tiny | rates, freeze=freeze)
    before, after = create_model("vit_segmenter", 2, **tiny).state_dict(), weights(tmp_path / "run")
    for layer, rate in {
        "blocks.5.mlp.fc2": 0.01,
        "blocks.3.mlp.fc2": 0.0025,
        "patch_embed.proj": 0.01 / 64,
    }.items():
        key = f"backbone.body.{layer}.weight"
        assert (after[key] - before[key]).abs().max() == pytest.approx(0 if freeze else rate, rel=0.01)
    assert read_json(tmp_path / "run/run.json")["mean"] == [127.5] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "test_resnet"}, "not a plain vision transformer"),
        ({"stride": 0}, "stride"),
        ({"pretrained": "dinov2"}, "Did you mean 'vit_small_patch14_dinov2'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        create_model("vit_segmenter", 2, **options)


@pytest.mark.gpu
@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    "name", ["vit_small_patch16_dinov3", "eva02_tiny_patch14_224", "deit3_small_patch16_224"]
)
def test_steps_and_predictions_are_captured(name, streets, tmp_path):
    settings = ONE_STEP | {"steps": 6, "device": "cuda", "cuda_graph": True, "workers": 0}
    surefoot.train("vit_segmenter", streets, tmp_path, **settings, backbone=name, pretrained=None)
    image = torch.randint(256, (70, 90, 3), dtype=torch.uint8).numpy()
    expected = surefoot.load(tmp_path, device="cpu").predict(image, probabilities=True)
    trained = surefoot.load(tmp_path, device="cuda")
    for _ in range(3):
        assert_close(trained.predict(image, probabilities=True), expected, atol=0.03, rtol=0)


@pytest.mark.usefixtures("no_report")
def test_only_large_images_are_slid_over(tiny, streets, tmp_path):
    surefoot.train("vit_segmenter", streets, tmp_path / "run", **ONE_STEP | tiny, window=192, eval_every=0)
    usual = surefoot.load(tmp_path / "run", device="cpu")
    for side, inference in ((256, "whole"), (288, "sliding")):
        image = torch.randint(256, (side, side, 3), dtype=torch.uint8).numpy()
        forced = surefoot.load(tmp_path / "run", device="cpu", inference=inference)
        assert_close(usual.predict(image, probabilities=True), forced.predict(image, probabilities=True))


@pytest.mark.parametrize("freeze", [False, True])
def test_the_usual_length_has_a_floor_and_a_cpu_is_warned(freeze, tiny, streets):
    spec, terminal = model_spec("vit_segmenter"), Mock(wraps=Terminal(quiet=True))
    values = check_settings(spec, tiny | {"freeze": freeze})
    training = set_up(
        Request(Segmentation, spec, streets, None, values), None, World(torch.device("cpu")), terminal
    )
    assert training.task.settings.total_steps(7) == (81 if freeze else 601)
    assert ("freeze=true" in str(terminal.warn.call_args_list)) != freeze
