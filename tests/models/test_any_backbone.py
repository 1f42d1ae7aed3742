"""Segmenters on the kinds of backbone that timm has."""

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from surefoot import InputError, create_model


@pytest.mark.parametrize(
    ("name", "backbone", "options", "size"),
    [
        ("unet", "test_mambaout", {"decoder_channels": (8,) * 5}, (64, 96)),  # Channels last, from stride 4.
        ("unet", "test_vit", {"decoder_channels": (8,) * 3}, (12, 20)),  # Only stride 16.
        ("upernet", "test_vit_relpos", {"channels": 8}, (16, 24)),  # Only one size.
        ("pspnet", "test_convnext", {}, (6, 9)),
        ("icnet", "test_efficientnet", {}, (6, 9)),
    ],
)
def test_an_odd_image_of_five_bands_reaches_every_trained_parameter(name, backbone, options, size):
    model = create_model(name, 3, backbone=backbone, in_channels=5, **options)
    logits, auxiliary = model(torch.randn(2, 5, 45, 71))
    assert logits.shape == (2, 3, *size)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(sum(each.square().mean() for each in (logits, *auxiliary)), trained)
    assert all(gradient.isfinite().all() for gradient in gradients)


@torch.no_grad()
def test_each_tile_of_a_fixed_size_backbone_lands_in_its_place():
    backbone = create_model("unet", 3, backbone="test_vit_relpos", decoder_channels=(8,)).backbone.eval()
    images = torch.randn(2, 3, 160 + 32, 2 * 160)
    whole = backbone.levels(images)[-1]
    assert whole.shape[2:] == (12, 20)
    assert_close(whole[1:, :, :10, 10:], backbone.body(images[1:, :, :160, 160:])[-1], atol=1e-4, rtol=0)


def test_a_backbone_that_timm_dilates_takes_its_weights_and_icnet_halves_it(tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    save_file(weights, file := tmp_path / "weights")
    backbone = create_model("icnet", 3, backbone="test_resnet", pretrained=file).backbone
    assert_close(list(backbone.state_dict().values()), [weights[key] for key in weights if "fc." not in key])
    assert [maps.shape[3] for maps in backbone(torch.zeros(2, 3, 64, 64))] == [32, 16, 8, 4, 4]


def test_pspnet_takes_resnet34_and_icnet_refuses_what_it_cannot_halve():
    with torch.device("meta"):
        assert create_model("pspnet", 3, backbone="resnet34")(torch.zeros(2, 3, 64, 64)).logits.shape[3] == 8
        with pytest.raises(InputError, match="cannot halve the maps of xception41"):
            create_model("icnet", 3, backbone="xception41")
