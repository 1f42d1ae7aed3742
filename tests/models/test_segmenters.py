"""The contract that every segmenter keeps."""

import copy
import json
from functools import cache

import pytest
import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.testing import assert_close

from surefoot import InputError
from surefoot.models import Segmenter, create_model, list_models
from surefoot.nn import SyncBatchNorm

# For a 64x96 image: the size of the logits, then of each auxiliary head's.
SIZES = {
    "bisenetv2": [(8, 12), (16, 24), (8, 12), (4, 6), (2, 3)],
    "fast_scnn": [(8, 12), (2, 3), (8, 12)],
    "icnet": [(8, 12), (5, 7), (8, 12)],
    "lraspp": [(32, 48)],
    "pspnet": [(8, 12), (8, 12)],
    "unet": [(32, 48)],
    "upernet": [(16, 24), (4, 6)],
    "vit_segmenter": [(64, 96)],
}
every_model = pytest.mark.parametrize("name", SIZES)


@cache
def small(name):
    options = {
        "pspnet": {"backbone": "resnet18c"},
        "unet": {"backbone": "test_efficientnet", "decoder_channels": (8, 8, 8, 8)},
        "upernet": {"backbone": "test_efficientnet", "channels": 8},
        "vit_segmenter": {"backbone": "test_vit"},
    }
    return create_model(name, 7, **options.get(name, {}))


def outline(name, num_classes, **options):
    with torch.device("meta"):
        return create_model(name, num_classes, **options)


def loss_of(output):
    return sum(logits.float().square().mean() for logits in (output.logits, *output.auxiliary))


def test_the_list_of_models():
    assert list_models("segmentation") == sorted(SIZES)


@pytest.mark.parametrize(
    ("name", "without", "with_auxiliary"),
    [
        ("fast_scnn", 1.40, 1.46),
        ("bisenetv2", 3.36, 14.80),
        ("icnet", 24.87, 25.17),
        ("lraspp", 3.28, 3.28),
        ("pspnet", 46.61, 48.98),
        ("unet", 14.39, 14.39),
        ("upernet", 64.03, 66.40),
    ],
)
def test_millions_of_parameters(name, without, with_auxiliary):
    for auxiliary, expected in ((False, without), (True, with_auxiliary)):
        parameters = outline(name, 19, auxiliary=auxiliary).parameters()
        assert round(sum(parameter.numel() for parameter in parameters) / 1e6, 2) == expected


@every_model
def test_logits_stay_at_each_heads_resolution(name):
    model, images = small(name), torch.randn(2, 3, 64, 96)
    assert isinstance(model, Segmenter)
    with torch.no_grad():
        logits, auxiliary = model.train()(images)
        assert model.eval()(images).auxiliary == ()
    assert [each.shape for each in (logits, *auxiliary)] == [(2, 7, *size) for size in SIZES[name]]
    assert len(model.auxiliary_weights) == len(auxiliary)


@every_model
@pytest.mark.parametrize("size", [(1, 1), (2, 35), (33, 47)])
def test_a_batch_of_one_of_any_size_reaches_every_parameter(name, size):
    model, images = small(name).train(), torch.randn(1, 3, *size)
    gradients = torch.autograd.grad(loss_of(model(images)), list(model.parameters()))
    assert all(gradient.sum().isfinite() for gradient in gradients)
    assert model.eval()(images).logits.isfinite().all()


@every_model
def test_without_auxiliary_heads_no_parameter_is_left_unused(name):
    model = outline(name, 7, auxiliary=False)
    output = model(torch.empty(2, 3, 32, 32, device="meta"))
    loss_of(output).backward()
    assert output.auxiliary == model.auxiliary_weights == ()
    assert [key for key, parameter in model.named_parameters() if parameter.grad is None] == []


@every_model
def test_autocast_stays_in_bfloat16_and_channels_last(name, device):
    model = copy.deepcopy(small(name)).train().to(device, memory_format=torch.channels_last)
    seen = []
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            assert isinstance(module, SyncBatchNorm)
            module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    images = torch.randn(2, 3, 40, 72, device=device).contiguous(memory_format=torch.channels_last)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        logits, auxiliary = model(images)
    for tensor in (*seen, logits, *auxiliary):
        assert tensor.dtype == torch.bfloat16
        assert tensor.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.gpu
@every_model
def test_channels_last_gradients_on_the_gpu_equal_the_cpus(name):
    on_cpu = copy.deepcopy(small(name)).double().train()
    for head in (on_cpu.head, *on_cpu.auxiliary_heads):
        head.dropout.eval()
    on_gpu = copy.deepcopy(on_cpu).to("cuda", memory_format=torch.channels_last)
    images = torch.randn(4, 3, 97, 130, dtype=torch.float64)
    loss_of(on_cpu(images)).backward()
    loss_of(on_gpu(images.to("cuda", memory_format=torch.channels_last))).backward()
    for (key, expected), actual in zip(on_cpu.named_parameters(), on_gpu.parameters(), strict=True):
        assert_close(actual.grad.cpu(), expected.grad, atol=1e-5, rtol=1e-3, msg=key)


def test_torchs_own_norms_can_take_the_place_of_ours():
    model, images = small("icnet").eval(), torch.randn(1, 3, 32, 32)
    converted = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    assert_close(converted(images).logits, model(images).logits)


@every_model
def test_options_rebuild_the_architecture(name):
    model = small(name)
    rebuilt = outline(name, model.num_classes, **json.loads(json.dumps(model.options)))
    assert rebuilt.options == model.options
    assert str(rebuilt) == str(model)


@every_model
def test_backbone_parameters_are_those_of_the_timm_network(name):
    model = small(name)
    expected = [id(value) for key, value in model.named_parameters() if key.startswith("backbone.")]
    assert [id(parameter) for parameter in model.backbone_parameters()] == expected
    assert bool(expected) == (name not in ("bisenetv2", "fast_scnn"))


@pytest.mark.parametrize(
    ("name", "num_classes", "options", "message"),
    [
        ("fastscnn", 3, {}, "Did you mean 'fast_scnn'"),
        ("pspnet", 3, {"backbon": "resnet50"}, "Did you mean 'backbone'"),
        ("pspnet", 3, {"backbone": "resnet18cc"}, "Did you mean 'resnet18c'"),
        ("icnet", 3, {"backbone": "test_vit"}, "test_vit cannot be dilated.*\n.*unet or upernet"),
        ("unet", 3, {"decoder_channels": ()}, "1 to 5 widths"),
        ("unet", 3, {"decoder_channels": (8, 0)}, "decoder_channels is 0"),
        ("fast_scnn", 3, {"pretrained": "resnet18"}, "a model that has it: icnet, lraspp, pspnet"),
        ("icnet", 3, {"pretrained": True}, "pretrained must be of type str"),
        ("icnet", 3, {"auxiliary": "no"}, "auxiliary must be of type bool"),
        ("icnet", 0, {}, "positive integer"),
        ("icnet", 2.0, {}, "positive integer"),
    ],
)
def test_bad_arguments_are_named(name, num_classes, options, message):
    with pytest.raises(InputError, match=message):
        create_model(name, num_classes, **options)


@pytest.mark.parametrize(
    "images", [torch.zeros(3, 8, 8), torch.zeros(1, 8, 8, 3), torch.zeros(1, 3, 8, 8, dtype=torch.uint8)]
)
def test_bad_images_are_named(images):
    with pytest.raises(InputError, match=r"images must be floating point, \(N, 3, H, W\)"):
        small("fast_scnn")(images)
