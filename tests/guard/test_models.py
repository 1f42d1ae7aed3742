"""Other people's models train under the guard exactly as they do without it."""

import copy
from contextlib import nullcontext

import pytest
import torch

from surefoot import InputError, guard
from tests.guard.misuses import assert_same


def assert_trains_the_same(model, loss_of, device):
    steps = []
    for context in (nullcontext(), guard(), guard(deferred=True)):
        trained = copy.deepcopy(model).to(device)
        optimizer = torch.optim.SGD(trained.parameters(), 0.01)
        torch.manual_seed(1)
        with context:
            loss = loss_of(trained)
            loss.backward()
            optimizer.step()
        steps.append((loss.detach(), trained.state_dict(), torch.rand((), device=device)))
    assert steps[0][0].isfinite()
    for guarded in steps[1:]:
        if device.type == "cpu":
            assert_same(guarded, steps[0])
        else:  # Atomics add in any order.
            torch.testing.assert_close(guarded, steps[0], rtol=1e-3, atol=1e-4)


def test_a_torchvision_detector(device):
    from torchvision.models.detection import FasterRCNN, rpn

    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    anchors = rpn.AnchorGenerator(((16, 32),), ((0.5, 1.0),))
    model = FasterRCNN(backbone, 3, 64, 64, rpn_anchor_generator=anchors, box_batch_size_per_image=16)
    images = list(torch.rand(2, 3, 64, 64).to(device))
    boxes, labels = (
        torch.tensor([[4.0, 6, 30, 28], [20, 24, 60, 50]]).to(device),
        torch.tensor([1, 2]).to(device),
    )
    targets = [{"boxes": boxes[:count], "labels": labels[:count]} for count in (2, 0)]
    assert_trains_the_same(model, lambda model: sum(model(images, targets).values()), device)


@pytest.fixture(scope="module")
def gpt2():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 12, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def test_a_transformers_model(gpt2, device):
    tokens = torch.arange(24, device=device).view(2, 12)
    labels = tokens.masked_fill(tokens % 5 == 0, -100)
    assert_trains_the_same(gpt2, lambda model: model(tokens, labels=labels).loss, device)


def test_a_sequence_too_long_for_a_transformers_model_names_the_table(gpt2):
    with guard(), pytest.raises(InputError, match=r"embedding: input\[0, 12\] is 12") as caught:
        gpt2(torch.zeros(1, 13, dtype=torch.int64))
    assert (caught.value.report["module"], caught.value.report["file"]) == ("transformer.wpe", __file__)
