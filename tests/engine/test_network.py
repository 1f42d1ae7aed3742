"""The form of a model that predicts gives the model's own results, with no batch norms and no casts."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from surefoot._engine.building import placed
from surefoot._engine.fusing import wide_stem
from surefoot._engine.network import Network
from surefoot._engine.settings import Settings
from surefoot._engine.world import World
from surefoot.models import create_model
from surefoot.models.layers import create_backbone
from surefoot.structures import SparseTensor

CPU = torch.device("cpu")
FLOAT32 = Settings(precision="float32")


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts, self.weights = Counter(), set()

    def __torch_function__(self, function, _, args=(), kwargs=None):
        self.counts[function.__name__] += 1
        if function.__name__ in ("conv2d", "linear"):
            self.weights.add(args[1].dtype)
        return function(*args, **(kwargs or {}))


def trained_looking(model, device=CPU):
    """Fresh norms do nothing, so folding one wrongly would not show."""
    for name, value in model.state_dict().items():
        if name.endswith(("running_mean", "bias")):
            value.uniform_(-0.2, 0.2)
        elif name.endswith("running_var") or (name.endswith("weight") and value.ndim == 1):
            value.uniform_(0.7, 1.4)
    return placed(model.eval(), World(device))


def network_of(model, settings=FLOAT32, device=CPU):
    return Network(model, settings, device)


def compare(model, network, *inputs, pick=lambda output: output):
    """Returns the calls that the network makes once it is ready."""
    before = {name: value.clone() for name, value in model.state_dict().items()}
    first = pick(network(*inputs))
    with Calls() as calls:
        second = pick(network(*inputs))
    with torch.no_grad():
        expected = pick(model(*inputs))
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    tolerance = 1e-2 if expected.is_cuda else 1e-4  # cuDNN computes float32 in TensorFloat.
    torch.testing.assert_close(first, expected, rtol=0, atol=tolerance * expected.abs().max().item())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    return calls


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


# Those left follow a pooling, or a convolution whose weight is used in parts.
@pytest.mark.parametrize(("name", "left"), [("fast_scnn", 1), ("bisenetv2", 1), ("lraspp", 2)])
def test_segmenters_lose_their_norms(name, left, device):
    model = trained_looking(create_model(name, 3), device)
    images = torch.randn(2, 3, 45, 70, device=device)
    calls = compare(model, network_of(model, device=device), images, pick=lambda output: output.logits)
    assert device.type == "cuda" or calls.counts["batch_norm"] == left


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050"])
def test_backbones_lose_their_norms(name, freeze):
    model = trained_looking(create_backbone(name, None, freeze=freeze))
    calls = compare(model, network_of(model), torch.randn(1, 3, 64, 64), pick=lambda maps: maps[-1])
    assert calls.counts["batch_norm"] == calls.counts["rsqrt"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "float16"])
@pytest.mark.parametrize(
    ("name", "freeze"), [("resnet26", False), ("resnet10t", True), ("tf_mobilenetv3_small_075", False)]
)
def test_fused_layers_in_half_precision_are_near_float32(name, freeze, precision):
    cuda = torch.device("cuda", 0)
    model = trained_looking(create_backbone(name, None, freeze=freeze), cuda)
    images = torch.randn(2, 3, 75, 98, device=cuda)
    found = network_of(model, Settings(precision=precision), cuda)(images)
    for ours, right in zip(found, model(images), strict=True):
        assert (ours - right).norm() < 0.03 * right.norm()


def test_sparse_models_lose_their_norms(device):
    options = {"stem_width": 16, "widths": [32], "depths": [1], "decoder_widths": [16, 16]}
    model = trained_looking(create_model("sparse_unet", 3, **options), device)
    coords = F.pad(torch.randint(6, (80, 3)).unique(dim=0), (1, 0)).int().to(device)
    voxels = SparseTensor(torch.rand(len(coords), 1, device=device), coords)
    assert compare(model, network_of(model, device=device), voxels).counts["batch_norm"] == 0


@pytest.mark.parametrize("shape", [(2, 3, 9, 12), (1, 1, 1, 2), (1, 4, 8, 5)])
def test_a_stem_on_blocks_of_pixels_is_the_same_convolution(shape):
    images, weight, bias = torch.randn(shape), torch.randn(5, shape[1], 7, 7), torch.randn(5)
    expected = F.conv2d(images, weight, bias, 2, 3).relu()
    torch.testing.assert_close(wide_stem(weight, bias)(images, None, "relu"), expected, rtol=0, atol=1e-4)


class Squared(nn.Conv2d):
    __module__ = "surefoot.models"

    def forward(self, x):
        return super().forward(x).square()


class Wired(nn.Module):
    __module__ = "surefoot.models"  # Only our own models are folded.

    def __init__(self, wiring):
        super().__init__()
        self.conv, self.other, self.squared = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), Squared(4, 4, 1)
        self.up, self.grouped = nn.ConvTranspose2d(4, 4, 2, 2), nn.ConvTranspose2d(4, 4, 2, 2, groups=2)
        self.norm, self.second, self.plain = (
            nn.BatchNorm2d(4),
            nn.BatchNorm2d(4),
            nn.BatchNorm2d(4, affine=False),
        )
        self.live, self.linear = nn.BatchNorm2d(4, track_running_stats=False), nn.Linear(4, 4)
        self.alias, self.wiring = self.norm, wiring

    def forward(self, x):
        return self.wiring(self, x)


WIRINGS = {
    "a pair": (lambda m, x: m.norm(m.conv(x)), 0),
    "a pair, twice": (lambda m, x: m.norm(m.conv(m.alias(m.conv(x)))), 0),
    "no affine": (lambda m, x: m.plain(m.conv(x)), 0),
    "transposed": (lambda m, x: m.norm(m.up(x)), 0),
    "transposed in groups": (lambda m, x: m.norm(m.grouped(x)), 1),
    "a shortcut": (lambda m, x: m.norm(y := m.conv(x)) + y, 1),
    "a view": (lambda m, x: m.norm(y := m.conv(x)) + y.mT, 1),
    "a number": (lambda m, x: m.norm(y := m.conv(x)) + y.tolist()[0][0][0][0], 1),
    "returned": (lambda m, x: (y := m.conv(x), m.norm(y))[0], 1),
    "changed in place": (lambda m, x: m.norm(m.conv(x).relu_()), 1),
    "two norms": (lambda m, x: m.norm(m.conv(x)) + m.second(m.conv(x)), 2),
    "two convolutions": (lambda m, x: m.norm(m.conv(x)) + m.norm(m.other(x)), 2),
    "the norm alone too": (lambda m, x: m.norm(m.conv(x)) + m.norm(input=x), 2),
    "a borrowed weight": (lambda m, x: m.norm(m.conv(x)) + F.conv2d(x, m.conv.weight), 1),
    "borrowed statistics": (lambda m, x: m.norm(m.conv(x)) + m.norm.running_var, 1),
    "a subclass": (lambda m, x: m.norm(m.squared(x)), 1),
    "the batch's statistics": (lambda m, x: m.live(m.conv(x)), 1),
    "another axis": (lambda m, x: m.norm(m.linear(x)), 1),
}


@pytest.mark.parametrize("name", WIRINGS)
def test_a_norm_is_folded_only_where_that_is_exact(name):
    model = trained_looking(Wired(WIRINGS[name][0]))
    assert compare(model, network_of(model), torch.randn(2, 4, 4, 4)).counts["batch_norm"] == WIRINGS[name][1]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x):
        return self.norm(self.conv(x)) if x.sum() > 0 else self.conv(x)


@pytest.mark.parametrize("inside_ours", [False, True])
def test_the_users_code_may_branch_so_it_is_run_as_it_is(inside_ours):
    model = Branching()
    if inside_ours:
        model = Wired(lambda m, x: m.part(x))
        model.part = Branching()
    network = network_of(trained_looking(model))
    for sign in (1, -1):
        compare(model, network, sign * torch.ones(1, 4, 2, 2))


def test_a_layer_that_is_replaced_between_validations_is_seen():
    model, images = trained_looking(Wired(WIRINGS["a pair"][0])), torch.randn(2, 4, 4, 4)
    network = network_of(model)
    for layer in (model.conv, model.squared):
        model.conv = layer
        with network.renewed():
            compare(model, network, images)


@pytest.mark.parametrize(
    ("gain", "dtype"), [(1, torch.float16), (1e4, torch.bfloat16), (1e9, torch.bfloat16)]
)
def test_float16_stands_in_for_bf16_only_far_from_overflow(gain, dtype, monkeypatch):
    monkeypatch.setattr(Settings, "arithmetic", lambda *_, **__: "bf16")
    model = trained_looking(Wired(lambda m, x: m.second(m.other(m.norm(m.conv(x))))))
    model.norm.weight.data *= gain
    model.second.weight.data /= gain
    for precision, expected in {"auto": dtype, "bf16": torch.bfloat16}.items():
        network = network_of(model, Settings(precision=precision))
        network.probe = torch.randn(2, 4, 4, 4)
        assert network(torch.zeros(1, 4, 2, 2)).dtype == expected
        torch.testing.assert_close(network(network.probe).float(), model(network.probe), rtol=0, atol=0.05)


def test_weights_are_cast_once_but_not_where_autocast_is_off():
    def wiring(m, x):
        x = m.norm(m.conv(x))
        with torch.autocast("cpu", enabled=False):
            return m.linear(x.float())

    model, images = trained_looking(Wired(wiring)), torch.randn(2, 4, 4, 4)
    network = network_of(model, Settings(precision="bf16"))
    network(images)
    with Calls() as calls:
        output = network(images)
    assert calls.weights == {torch.bfloat16, torch.float32} and output.dtype == torch.float32
    torch.testing.assert_close(output, model(images), rtol=0, atol=0.05)
    assert model.conv.weight.dtype == torch.float32
