"""What the shared tester cannot know about the segmentation operators. Here torch is the oracle."""

import math

import pytest
import torch
import torch.nn.functional as F

from surefoot import InputError, ops
from surefoot.ops._resize import reference as resize_reference
from surefoot.ops._segmentation import reference
from tests.ops.specs.segmentation import scored


def stock_loss(logits, target, align_corners=False, **options):
    resized = F.interpolate(logits, target.shape[1:], mode="bilinear", align_corners=align_corners)
    return F.cross_entropy(resized, target.long(), ignore_index=255, **options)


def with_gradient(loss, logits):
    return loss, *torch.autograd.grad(loss, logits)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(24, 40), (7, 33), (2, 3), (1, 1)])
def test_references_equal_torch(size, align_corners):
    logits, target = scored((2, 5, 3, 5), size).cast(torch.float64).args
    options = {"weight": torch.rand(5, dtype=torch.float64), "align_corners": align_corners}
    torch.testing.assert_close(
        resize_reference.resize_bilinear(logits, size, align_corners),
        F.interpolate(logits, size, mode="bilinear", align_corners=align_corners),
    )
    torch.testing.assert_close(
        reference.resize_cross_entropy_with_stats(logits, target, **options)[0],
        stock_loss(logits, target, **options),
    )


def test_every_small_pair_of_sizes(device):
    for source in range(1, 8):
        for output in range(1, 20):
            for align_corners in (False, True):
                logits, target = (
                    scored((2, 3, source, 8 - source), (output, 20 - output), ignored=0).to(device).args
                )
                ours = ops.resize_cross_entropy(logits, target, align_corners=align_corners)
                theirs = stock_loss(logits, target, align_corners)
                torch.testing.assert_close(with_gradient(ours, logits), with_gradient(theirs, logits))


def test_an_all_ignored_batch_gives_exact_zeros(device):
    logits, target = scored((2, 4, 3, 3), (9, 9), ignored=1).to(device).args
    loss, gradient = with_gradient(ops.resize_cross_entropy(logits, target), logits)
    assert loss == 0
    assert not gradient.any()


def test_a_loss_scale_rescues_small_float16_gradients(device):
    logits = torch.tensor([20.0, 0], device=device).view(1, 2, 1, 1).half().requires_grad_()
    loss = ops.resize_cross_entropy(logits, torch.zeros(1, 4, 4, dtype=torch.uint8, device=device))
    (gradient,) = torch.autograd.grad(loss * 2**16, logits)
    assert gradient[0, 1].item() == pytest.approx(math.exp(-20) * 2**16, rel=2e-3)


def test_a_second_derivative_is_refused():
    logits, target = scored((1, 3, 2, 2), (4, 4)).args
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(ops.resize_cross_entropy(logits, target), logits, create_graph=True)


def test_the_error_carries_its_facts(device):
    logits, target = scored((2, 150, 4, 4), (300, 200), label_dtype=torch.int64).to(device).args
    target[1, 250:] = -(2**63)
    target[1, 120, 44] = 150
    with pytest.raises(InputError, match="10,001 labels") as caught:
        ops.resize_cross_entropy(logits, target)
    error = caught.value
    assert (error.source, error.argument) == ("resize_cross_entropy", "target")
    assert (error.value, error.position) == (150, (1, 120, 44))


def test_ohem_keeps_the_hard_pixels(device):
    probabilities = torch.tensor([0.9, 0.6, 0.3, 0.1], device=device)
    logits = torch.stack([probabilities, 1 - probabilities]).log().view(1, 2, 1, 4)
    target = torch.zeros(1, 1, 4, dtype=torch.uint8, device=device)
    for options, kept in (
        ({"ohem_threshold": 0.5}, [0.3, 0.1]),
        ({"ohem_threshold": 0.2, "ohem_min_kept": 3}, [0.6, 0.3, 0.1]),
        ({"ohem_min_kept": 1}, [0.1]),
    ):
        stats = ops.resize_cross_entropy_with_stats(logits, target, **options)
        assert stats.loss.item() == pytest.approx(-sum(map(math.log, kept)) / len(kept))
        assert (stats.weight.item(), stats.accuracy.item()) == (len(kept), 0.5)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_class_masked_with_minus_infinity_is_absent(device, layout):
    logits, target = scored((1, 40, 3, 3), (12, 12)).to(device).args
    masked = F.pad(logits, (0, 0, 0, 0, 0, 1), value=-math.inf).contiguous(memory_format=layout)
    ours = with_gradient(ops.resize_cross_entropy(masked, target), logits)
    torch.testing.assert_close(ours, with_gradient(stock_loss(logits, target), logits))


@pytest.mark.parametrize("options", [{}, {"ohem_threshold": 0.7}, {"ohem_min_kept": 3}], ids=str)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_logits_that_are_not_finite_show_in_the_loss(device, bad, options):
    logits, target = scored((1, 33, 3, 3), (12, 12), channels_last=True).to(device).args
    logits.detach()[0, 7, 1, 1] = bad
    assert not ops.resize_cross_entropy(logits, target, **options).isfinite()
    assert ops.resize_argmax(logits * math.nan, (5, 5)).max() < 33


def test_the_result_repeats_with_any_number_of_threads(device):
    logits, target = scored((3, 19, 16, 16), (128, 128), channels_last=True).to(device).args
    threads, runs = torch.get_num_threads(), []
    for count in (1, 5, threads):
        torch.set_num_threads(count)
        runs.append(with_gradient(ops.resize_cross_entropy(logits, target), logits))
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((4, 150, 64, 64), (512, 512)),
        ((2, 19, 97, 131), (193, 263)),
        ((2, 11, 11, 15), (352, 480)),
        ((1, 4000, 9, 9), (36, 36)),
    ],
)
def test_training_sizes_equal_torch(shape, size, channels_last):
    call = scored(shape, size, channels_last=channels_last, label_dtype=torch.int64)
    logits, target = call.to("cuda").args
    ours = with_gradient(ops.resize_cross_entropy(logits, target), logits)
    theirs = with_gradient(stock_loss(logits.double(), target), logits)
    for mine, right in zip(ours, theirs, strict=True):
        assert (mine - right).norm() <= 1e-5 * right.norm()


def needs_gigabytes(count):
    if torch.cuda.mem_get_info()[0] < count * 1e9:
        pytest.skip(f"needs {count} GB of free GPU memory")


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_more_than_two_billion_logits(layout):
    needs_gigabytes(20)
    logits = torch.empty(15, 150, 1024, 1024, dtype=torch.bfloat16, device="cuda", memory_format=layout)
    logits.normal_().requires_grad_()
    target = torch.full((15, 1024, 1024), 255, dtype=torch.uint8, device="cuda")
    target[-1].random_(150)
    assert logits[:-1].numel() > 2**31
    loss, gradient = with_gradient(ops.resize_cross_entropy(logits, target), logits)
    last = logits[-1:].detach().requires_grad_()
    torch.testing.assert_close(
        (loss, gradient[-1:]),
        with_gradient(ops.resize_cross_entropy(last, target[-1:]), last),
        rtol=1e-5,
        atol=0,
    )
    assert torch.equal(ops.resize_argmax(logits, (1024, 1024))[-1], last[0].argmax(0))
    del logits, gradient, last, loss
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_more_than_two_billion_pixels():
    needs_gigabytes(30)
    logits = torch.randn(1, 2, 1024, 1024, device="cuda", requires_grad=True)
    target = torch.full((1, 47000, 47000), 255, dtype=torch.uint8, device="cuda")
    target[0, -1, -1] = 1
    corner = F.cross_entropy(logits[:, :, -1, -1], torch.tensor([1], device="cuda"))
    ours = with_gradient(ops.resize_cross_entropy(logits, target), logits)
    torch.testing.assert_close(ours, with_gradient(corner, logits))
    target[0, -1, -2] = 9
    with pytest.raises(InputError, match=r"target\[0, 46999, 46998\] is 9"):
        ops.resize_confusion_matrix(logits, target)

    features = logits[:, :1].detach().requires_grad_()
    resized = ops.resize_bilinear(features, target.shape[1:])
    assert resized[0, 0, -1, -1] == features[0, 0, -1, -1]
    (gradient,) = torch.autograd.grad(resized, features, torch.ones_like(resized))
    assert gradient[0, 0, -2, -2].item() == pytest.approx((47000 / 1024) ** 2, rel=1e-3)
    del resized, target, ours
    torch.cuda.empty_cache()
