"""Given the same weights, each model is the same function as mmsegmentation's."""

from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from benchmarks.peers import mmsegmentation
from surefoot.compat._weights.mmseg_names import rename
from surefoot.models import create_model
from surefoot.models.layers._heads import ChannelDropout

pytestmark = [
    pytest.mark.skipif(
        find_spec("mmseg") is None,
        reason="needs mmsegmentation: pip install --no-deps -r benchmarks/peers/requirements.txt",
    ),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"),
]

VARIANTS = [(name, backbone) for name, backbones in mmsegmentation.CONFIGS.items() for backbone in backbones]


def auxiliary_heads(peer):
    heads = getattr(peer, "auxiliary_head", nn.ModuleList())
    return list(heads) if isinstance(heads, nn.ModuleList) else [heads]


def peer_logits(peer, images):
    features = peer.extract_feat(images)
    return [head(features) for head in (peer.decode_head, *auxiliary_heads(peer))]


def our_logits(model, images):
    model.training = True  # Only the top module: this turns on the auxiliary heads and nothing else.
    logits, auxiliary = model(images)
    return [logits, *auxiliary]


def norms(model):
    return {f"{name}.": module for name, module in model.named_modules() if hasattr(module, "running_mean")}


@torch.no_grad()
def randomise(peer, images):
    """Random norms and biases, with statistics near the real ones so that no layer dies or blows up."""
    for name, parameter in peer.named_parameters():
        if parameter.ndim == 1:
            parameter.uniform_(*((0.3, 0.8) if name.endswith("weight") else (-0.3, 0.3)))
        elif "conv_seg" in name:
            parameter.mul_(10)
    for norm in norms(peer).values():
        norm.momentum = 1.0
    peer_logits(peer.train(), images)
    for norm in norms(peer).values():
        norm.running_mean.add_(torch.randn_like(norm.running_mean) * 0.1 * norm.running_var.sqrt())
        norm.running_var.mul_(torch.rand_like(norm.running_var) + 0.7).add_(
            0.1 * norm.running_var.mean() + 0.01
        )


def assert_same_setup(name, model, peer):
    """Initialisation, norm settings, dropout and loss weights, none of which show in evaluation logits."""
    ours = dict(model.named_parameters())
    for key, theirs in rename(name, dict(peer.named_parameters())).items():
        if theirs.std() == 0:
            assert torch.equal(ours[key], theirs), key
        else:
            tolerance = 0.01 + 5 / theirs.numel() ** 0.5
            assert ours[key].std().item() == pytest.approx(theirs.std().item(), rel=tolerance), key

    def settings(norms):
        return {key: (norm.eps, norm.momentum) for key, norm in norms.items()}

    assert settings(norms(model)) == settings(rename(name, norms(peer)))
    heads = [peer.decode_head, *auxiliary_heads(peer)]
    dropouts = [head.dropout.probability for head in (model.head, *model.auxiliary_heads)]
    assert dropouts == [head.dropout_ratio for head in heads]
    assert [1, *model.auxiliary_weights] == [head.loss_decode.loss_weight for head in heads]
    assert {model.align_corners} == {head.align_corners for head in heads}


@torch.no_grad()
def leave_undrawn(convolution, draw=nn.Conv2d.reset_parameters):
    """Both sides draw all but the classifiers again, so once is enough. A weight left as NaN fails."""
    if convolution.bias is None:
        convolution.weight.fill_(torch.nan)
    else:
        draw(convolution)


@pytest.mark.parametrize(("name", "backbone"), VARIANTS)
def test_same_setup_and_logits(name, backbone, monkeypatch):
    if backbone and backbone.startswith("resnet"):
        monkeypatch.setattr(nn.Conv2d, "reset_parameters", leave_undrawn)
    torch.manual_seed(0)
    peer = mmsegmentation.build(name, 19, backbone)
    model = create_model(name, 19, backbone=backbone)
    assert_same_setup(name, model, peer)

    # The peer's LR-ASPP needs a 49x49 map. The first size gives it 2x2 windows, the second 1x1.
    sizes = {"lraspp": [(521, 555), (392, 400)], "pspnet": [(57, 76)], "upernet": [(64, 96)]}.get(
        name, [(131, 205), (128, 160)]
    )
    if name == "icnet" and backbone != "resnet18c":  # The others differ from it only in the backbone.
        sizes = [(99, 141)]
    randomise(peer, torch.randn(2, 3, *sizes[-1]))
    model.load_state_dict(rename(name, peer.state_dict()))
    for size in sizes:
        images = torch.randn(1, 3, *size)
        with torch.no_grad():
            expected = peer_logits(peer.eval(), images)
            assert_close(our_logits(model.eval(), images), expected, atol=1e-4, rtol=1e-4)
        assert all(logits.std((2, 3)).mean() > 0.01 for logits in expected), "too flat to tell anything"


@pytest.mark.parametrize("name", ["fast_scnn", "bisenetv2"])
def test_same_gradients_and_statistics_in_training(name):
    torch.manual_seed(0)
    peer = mmsegmentation.build(name, 5).double()
    model = create_model(name, 5).double()
    model.load_state_dict(rename(name, peer.state_dict()))
    images = torch.randn(3, 3, 70, 100, dtype=torch.float64)
    for network, run in ((peer, peer_logits), (model, our_logits)):
        for module in network.modules():
            if isinstance(module, nn.Dropout2d | ChannelDropout):
                module.eval()
        sum(logits.square().mean() for logits in run(network, images)).backward()

    def gradients(network):
        return {key: parameter.grad for key, parameter in network.named_parameters()}

    assert_close(gradients(model), rename(name, gradients(peer)))
    assert_close(dict(model.state_dict()), rename(name, peer.state_dict()))


def test_the_peer_trains_on_our_batches_with_a_softmax_loss():
    peer = mmsegmentation.build("fast_scnn", 150).eval()
    images, masks = torch.randn(2, 3, 64, 96), torch.randint(150, (2, 64, 96), dtype=torch.uint8)
    losses = peer.loss(images, mmsegmentation.batch(images, masks))
    logits = nn.functional.interpolate(peer_logits(peer, images)[0], (64, 96), mode="bilinear")
    assert_close(losses["decode.loss_ce"], nn.functional.cross_entropy(logits, masks.long()))
