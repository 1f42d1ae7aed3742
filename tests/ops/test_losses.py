"""`segmentation_loss` beside other libraries' definitions, and what the shared tester cannot know."""

import math
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from benchmarks.peers.mmcv_ext import extension
from surefoot import deferred_checks, ops
from surefoot.ops._segmentation import lovasz, reference
from tests.ops.specs.segmentation import EVERY_TERM, FUSED, scored
from tests.ops.test_segmentation import seeded, stock_loss, with_gradient  # noqa: F401
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def assert_defined_as(theirs, loss, *, images=2, absent=0, **options):
    logits, target = scored((images, 4, 3, 5), (9, 14)).cast(torch.float64).args
    logits = F.pad(logits, (0, 0, 0, 0, 0, absent))
    expected = with_gradient(theirs(F.interpolate(logits, (9, 14), mode="bilinear"), target.long()), logits)
    ours = with_gradient(ops.segmentation_loss(logits, target, loss, **options), logits)
    assert_close(ours, expected, rtol=1e-5, atol=1e-7, check_dtype=False)


def test_label_smoothing_is_torchs():
    options = {"weight": torch.rand(4, dtype=torch.float64), "label_smoothing": 0.2}
    assert_defined_as(partial(stock_loss, **options), "ce", **options)


def test_the_terms_are_those_of_segmentation_models_pytorch():
    losses = pytest.importorskip("segmentation_models_pytorch.losses")
    options, weight = {"mode": "multiclass", "ignore_index": 255}, torch.tensor([1, 0, 2, 0.5, 3])
    assert_defined_as(losses.DiceLoss(**options), "dice", absent=1)
    assert_defined_as(losses.DiceLoss(**options, class_weights=weight), "dice", absent=1, weight=weight)
    assert_defined_as(losses.TverskyLoss(**options, alpha=0.3, beta=0.7), "tversky", absent=1)

    def focal(logits, target):
        rows = logits.movedim(1, -1)[target != 255]
        return losses._functional.softmax_focal_loss_with_logits(rows, target[target != 255])

    assert_defined_as(focal, "focal")
    lovasz_loss = losses.LovaszLoss(**options)
    assert_defined_as(lambda logits, target: lovasz_loss(logits.float(), target), "lovasz", absent=1)


def test_tversky_and_lovasz_are_mmsegmentations():
    pytest.importorskip("mmengine")
    extension()
    from mmseg.models import losses

    assert_defined_as(losses.TverskyLoss(smooth=0), "tversky", images=1)  # It takes each image on its own.
    lovasz_loss = partial(losses.LovaszLoss(reduction="none"), ignore_index=255)
    assert_defined_as(lambda logits, target: lovasz_loss(logits.float(), target), "lovasz", absent=1)


def test_lovasz_is_the_same_in_parts(monkeypatch):
    logits, target = scored((2, 5, 3, 3), (6, 6)).args
    whole = with_gradient(ops.segmentation_loss(logits, target, "lovasz"), logits)
    monkeypatch.setattr(lovasz, "_ERRORS_AT_ONCE", 2 * target.numel())
    assert_close(with_gradient(ops.segmentation_loss(logits, target, "lovasz"), logits), whole)


def compare_with_the_joined_batch(rank, device):
    torch.manual_seed(0)
    logits, target = scored((3, 4, 2, 2), (5, 6)).cast(torch.float64).args
    options = {"weight": torch.rand(4), "label_smoothing": 0.1, "ohem_threshold": 0.5}
    for first in (1, 0):  # The second time, one rank has no image.
        own = slice(first, None) if rank else slice(first)
        loss = ops.segmentation_loss(logits[own], target[own], FUSED, **options, across_ranks=True)
        means = [each.detach() / 2 for each in with_gradient(loss, logits)]
        for each in means:
            torch.distributed.all_reduce(each)
        assert_close(means, with_gradient(ops.segmentation_loss(logits, target, FUSED, **options), logits))


def test_ranks_share_the_loss_of_their_joined_batch():
    run_on_ranks(compare_with_the_joined_batch, 2)


def test_a_class_masked_with_minus_infinity_gives_no_nan(device):
    logits, target = scored((1, 5, 3, 3), (12, 12)).to(device).args
    masked = F.pad(logits, (0, 0, 0, 0, 0, 1), value=-math.inf)
    weight = torch.tensor([1.0] * 5 + [0], device=device)
    assert_close(
        with_gradient(ops.segmentation_loss(masked, target, EVERY_TERM, weight=weight), logits),
        with_gradient(ops.segmentation_loss(logits, target, EVERY_TERM), logits),
    )


@pytest.mark.parametrize("loss", ["focal", "dice", "lovasz"])
def test_logits_that_are_not_finite_show_in_the_loss(device, loss):
    logits, target = scored((1, 3, 3, 3), (12, 12)).to(device).args
    for bad in (math.nan, math.inf):
        logits.detach()[0, 1, 1, 1] = bad
        assert not ops.segmentation_loss(logits, target, loss).isfinite()


@pytest.mark.parametrize(
    "op",
    [
        "segmentation_loss",
        "resize_cross_entropy",
        "resize_cross_entropy_with_stats",
        "resize_confusion_matrix",
    ],
)
def test_the_default_ignore_index_warns_when_it_hides_a_class(op):
    function, (logits, target) = getattr(ops, op), scored((1, 256, 1, 1), (2, 2)).args
    with pytest.warns(UserWarning, match="class 255 of these 256 is ignored") as caught:
        function(logits, target)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        function(logits, target, ignore_index=255)
        function(logits[:, :255], target)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "size", "channels_last"),
    [
        ((1, 150, 18, 18), (144, 144), False),
        ((2, 70, 37, 71), (73, 143), True),
        ((3, 11, 88, 120), (88, 120), True),
    ],
)
def test_training_sizes_equal_the_reference(shape, size, channels_last):
    logits, target = scored(shape, size, channels_last=channels_last).args
    options = {"loss": FUSED, "label_smoothing": 0.1}
    expected = with_gradient(reference.segmentation_loss(logits, target, **options), logits)
    ours = with_gradient(ops.segmentation_loss(logits.cuda(), target.cuda(), **options), logits)
    for mine, right in zip(ours, expected, strict=True):
        assert (mine.cpu() - right).norm() <= 1e-5 * right.norm()


@pytest.mark.gpu
def test_a_cuda_graph_repeats_every_term_exactly():
    first, second = (scored((2, 7, 16, 16), (64, 64)).to("cuda") for _ in range(2))

    def step(logits, target):
        return with_gradient(ops.segmentation_loss(logits, target, EVERY_TERM, ohem_min_kept=900), logits)

    with deferred_checks():
        expected, graph = step(*second.args), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = step(*first.args)
        for captured, new in zip(first.args, second.args, strict=True):
            captured.detach().copy_(new)
        graph.replay()
    assert_close(replayed, expected, rtol=0, atol=0)
