"""What rotated RoIAlign promises beyond the checks of every operator."""

import math
from functools import partial

import pytest
import torch
import torchvision

from surefoot import InputError, deferred_checks, nn, ops
from surefoot.ops._roi_align import reference
from tests.ops.specs.resize import maps
from tests.ops.specs.roi_align import GOOD, SCALES, SPECS, pyramid, random_rois
from tests.ops.tester.spec import Call, assert_matches_reference, results

(SPEC,) = SPECS
either_layout = pytest.mark.parametrize("channels_last", [False, True])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("function", [ops.roi_align_rotated, reference.roi_align_rotated])
@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("ratio", [0, 2])
def test_upright_boxes_equal_torchvision(function, aligned, ratio):
    features, rois = maps(2, 3, 11, 13), random_rois(40, 2, 60, (0.5, 50))
    rois[:, 5] = 0
    if not aligned:  # torchvision grows a box under one cell from its corner, not from its centre.
        rois[:, 3:5] += 4
    call = Call(features, rois, (3, 4), 0.25, ratio, aligned=aligned).cast(torch.float64)

    def upright(features, rois, *args, **kwargs):
        corners = torchvision.ops.box_convert(rois[:, 1:5], "cxcywh", "xyxy")
        return torchvision.ops.roi_align(features, torch.cat([rois[:, :1], corners], 1), *args, **kwargs)

    torch.testing.assert_close(results(function, call), results(upright, call))


def test_bins_follow_the_corner_convention(device):
    centres = torch.arange(40.0) + 0.5
    ramps = torch.stack(torch.meshgrid(centres, centres, indexing="xy"))[None]
    rois = torch.tensor([[0, 20, 18, 16, 8, 0.5]])
    pooled = ops.roi_align_rotated(ramps.to(device), rois.to(device), 2, 1.0, 2)
    turn = torch.tensor([[math.cos(0.5), -math.sin(0.5)], [math.sin(0.5), math.cos(0.5)]])
    expected = torch.tensor([[20], [18]]) + turn @ torch.tensor([[-4.0, 4, -4, 4], [-2, -2, 2, 2]])
    torch.testing.assert_close(pooled.cpu().view(2, 4), expected)


def test_default_levels_follow_the_fpn_rule(device):
    features = [
        torch.full((1, 1, 256 >> level, 256 >> level), level, device=device).float() for level in range(2, 6)
    ]
    sides = (1, 111, 112, 223, 224, 447, 448, 2000)
    rois = torch.tensor([[0, 128, 128, 2 * side, side / 2, 1] for side in sides], device=device)
    pooled = ops.roi_align_rotated(features, rois, 1, [1 / 4, 1 / 8, 1 / 16, 1 / 32], 1)
    assert pooled.flatten().round().tolist() == [2, 2, 3, 3, 4, 4, 5, 5]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_rounds_neither_rois_nor_sums(dtype, device):
    features = torch.zeros(1, 1, 1, 4200, dtype=dtype, device=device)
    features[..., 4099] = 1
    rois = torch.tensor([[0, 4099.5, 0.5, 0, 0, 0]], device=device).repeat(4096, 1)
    pooled = ops.roi_align_rotated(features.requires_grad_(), rois, 1, 1.0, 1)
    pooled.sum().backward()
    assert pooled.dtype == dtype and (pooled == 1).all()
    assert features.grad[0, 0, 0, 4099] == 4096


@either_layout
def test_results_keep_the_memory_format(channels_last):
    call = Call(maps(2, 4, 5, 6, channels_last=channels_last), torch.tensor([GOOD]), 3, 0.5, 2)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    assert all(result.is_contiguous(memory_format=layout) for result in results(ops.roi_align_rotated, call))


def test_the_thread_count_changes_no_bit():
    call = Call(maps(2, 83, 20, 20), random_rois(200, 2, 20, (2, 15)), 7, 1.0, 2)
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            found.append(results(ops.roi_align_rotated, call))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(found[1:], [found[0]] * 2, rtol=0, atol=0)


def test_the_module_passes_on_its_settings():
    features, rois = pyramid(), random_rois(9, 2, 32, (4, 30))
    options = {"aligned": False, "canonical_size": 8, "canonical_level": 3}
    module = nn.RoIAlignRotated((2, 3), SCALES, 1, **options)
    for levels in (None, torch.arange(9) % 3):
        expected = ops.roi_align_rotated(features, rois, (2, 3), SCALES, 1, levels=levels, **options)
        assert torch.equal(module(features, rois, levels), expected)
    assert "output_size=(2, 3)" in repr(module)


def test_a_pyramid_compiles_with_changing_sizes():
    compiled = torch.compile(ops.roi_align_rotated, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (3, 5):
        call = Call(pyramid(), random_rois(count, 2, 32, (4, 30)), 2, SCALES, 2, canonical_size=16)
        torch.testing.assert_close(results(compiled, call), results(ops.roi_align_rotated, call))


def check_bad_rois_are_harmless(device="cpu"):
    features = maps(2, 3, 6, 7).to(device)
    bad = [(9, *GOOD[1:]), (0, math.nan, 1, 1, 1, 0), (0, 1, 1, math.inf, 1, 0), (0, 1, 1, 1e30, 1, 0)]
    rois = torch.tensor([GOOD, *bad], device=device)
    pool = partial(ops.roi_align_rotated, features, output_size=2, spatial_scale=0.5, sampling_ratio=0)
    with pytest.raises(InputError, match="row 1") as caught, deferred_checks():
        pooled = pool(rois)
        gradient = torch.autograd.grad(pooled.sum(), features)
    assert caught.value.position == (1, 0)
    assert not pooled[1:].any()
    torch.testing.assert_close(gradient, torch.autograd.grad(pool(rois[:1]).sum(), features))


def test_bad_rois_are_harmless(device):
    check_bad_rois_are_harmless(device)


def test_bad_rois_are_harmless_in_interpreted_triton(interpreter):
    interpreter.run(check_bad_rois_are_harmless)


def check_more_rois_than_one_scan():
    rois = random_rois(140, 2, 8, (1, 3))
    rois[2:126, 1] += 100  # Off the map, which keeps the interpreter quick.
    assert_matches_reference(SPEC, Call(maps(2, 2, 4, 8), rois, 1, 1.0, 1))


def test_interpreted_triton_takes_many_rois(interpreter):
    interpreter.run(check_more_rois_than_one_scan)


@pytest.mark.gpu
@either_layout
def test_a_crowded_pyramid_equals_the_cpu(channels_last):
    features = [maps(2, 136, side, side + 8, channels_last=channels_last) for side in (48, 24, 12)]
    call = Call(features, random_rois(600, 2, 200, (2, 150)), 7, SCALES, 0, canonical_size=100)
    expected = results(ops.roi_align_rotated, call.cast(torch.float64))
    first, second = (results(ops.roi_align_rotated, call.to("cuda")) for _ in range(2))
    for ours, again, right in zip(first, second, expected, strict=True):
        assert (ours.cpu() - right).abs().max() < 5e-5 * right.abs().max()
        assert torch.equal(ours, again)


@pytest.mark.gpu
@either_layout
def test_more_than_two_billion_elements(channels_last):
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB")
    layout = torch.channels_last if channels_last else torch.contiguous_format
    features = torch.empty(
        33, 256, 512, 512, dtype=torch.float16, device="cuda", memory_format=layout
    ).zero_()
    features[-1].normal_()
    rois = random_rois(33 * 1024, 1, 512, (8, 30)).cuda()
    rois[:, 0] = torch.arange(len(rois)) // 1024
    last, last_rois = features[-1:].clone().requires_grad_(), rois[-1024:].clone()
    last_rois[:, 0] = 0
    pooled = ops.roi_align_rotated(features.requires_grad_(), rois, 16, 1.0, 1)
    (gradient,) = torch.autograd.grad(pooled, features, pooled.detach())
    assert min(pooled.numel(), features.numel()) > 2**31
    expected = ops.roi_align_rotated(last, last_rois, 16, 1.0, 1)
    close = partial(torch.testing.assert_close, rtol=2e-3, atol=1e-2)
    close(pooled[-1024:], expected)
    close(gradient[-1:], torch.autograd.grad(expected, last, expected.detach())[0])
    assert not pooled[:-1024].any() and not gradient[:-1].any()
