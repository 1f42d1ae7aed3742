"""mmcv's rarer operators, over our adapters, against their definitions."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch.testing import assert_close

from surefoot import InputError, ops
from surefoot.compat._mmcv import extension
from surefoot.ops._boxes import reference
from surefoot.ops._roi_align.reference import roi_align_rotated
from tests.compat.test_mmcv_layers import assert_same_function, leaves

SQUARE = [0.0, 0, 2, 0, 2, 2, 0, 2]


def boxes(count, device):
    low, high = torch.tensor([[0, 0, 2, 2, -3], [12, 12, 9, 9, 3]], dtype=torch.float64, device=device)
    return low.lerp(high, torch.rand(count, 5, dtype=torch.float64, device=device))


def nine_points(rectangles):
    """The corners in no order, one of them twice, the middle of a side, and points inside."""
    corners = ops.box_corners(rectangles)
    inside = (torch.rand(3, 4).softmax(1).to(corners)[:, :, None] * corners[:, None]).sum(2)
    points = torch.cat([corners, corners[:, :1], corners[:, :2].mean(1, keepdim=True), inside], 1)
    return points[:, torch.randperm(9)].flatten(1)


def test_the_iou_and_nms_of_rectangles_as_quadrilaterals(mmcv, device, monkeypatch):
    monkeypatch.setattr("surefoot.ops._polygons._TESTED", 200)
    rotated, scores = boxes(30, device), torch.rand(30, dtype=torch.float64, device=device)
    quads = ops.box_corners(rotated).flip(1).flatten(1)
    for mode in ("iou", "iof"):
        expected = reference.box_iou_rotated(rotated[:9].cpu(), rotated[9:].cpu(), mode=mode)
        assert_close(mmcv.box_iou_quadri(quads[:9], quads[9:], mode).cpu(), expected)
        assert_close(mmcv.box_iou_quadri(quads[:9], quads[9:18], mode, True).cpu(), expected.diagonal())
    assert_close(mmcv.nms_quadri(quads, scores, 0.2)[1], ops.nms_rotated(rotated, scores, 0.2))
    assert mmcv.box_iou_quadri(quads[:0], quads).shape == (0, 30)


def test_convex_hulls(mmcv, device):
    rotated = boxes(20, device)
    sets, quads = nine_points(rotated), ops.box_corners(rotated).flip(1).flatten(1)
    assert_close(mmcv.convex_iou(sets, quads).cpu(), reference.box_iou_rotated(rotated.cpu(), rotated.cpu()))
    least = mmcv.min_area_polygons(sets).view(-1, 4, 2)
    assert torch.cdist(least, quads.view(-1, 4, 2)).amin(1).max() < 1e-6
    assert ((least[:, 0] - least[:, 1]) >= 0).all()  # The first side points into the first quadrant.
    assert mmcv.convex_iou(sets[:0], quads).shape == (0, 20) and mmcv.convex_iou(sets, quads[:0]).shape == (
        20,
        0,
    )
    assert mmcv.min_area_polygons(sets[:0]).shape == (0, 8)


def test_convex_giou_and_its_gradient(mmcv, device):
    quads = ops.box_corners(boxes(6, device)).flatten(1)
    sets, step = torch.rand(2, 6, 18, dtype=torch.float64, device=device) * 12
    ahead, behind = (mmcv.convex_giou(sets + side * step, quads)[0] for side in (1e-7, -1e-7))
    with torch.inference_mode():
        assert_close((mmcv.convex_giou(sets, quads)[1] * step).sum(1), (ahead - behind) / 2e-7)
    apart, nothing = nine_points(quads.new_tensor([[5, 1, 2, 2, 0]])), sets[:1] * 0
    giou, gradient = mmcv.convex_giou(torch.cat([apart, nothing]), quads.new_tensor([SQUARE] * 2))
    assert_close(giou, giou.new_tensor([-1 / 3, 0]))
    assert gradient.isfinite().all()


def test_points_in_polygons(mmcv, device):
    rotated, points = boxes(7, device).float(), torch.rand(50, 2, device=device) * 12
    found = mmcv.points_in_polygons(points, ops.box_corners(rotated).flatten(1))
    assert_close(found, ops.points_in_boxes(points, rotated).float())


def test_chamfer_distance(mmcv, device):
    a, b = inputs = leaves(device, (2, 5, 2), (2, 7, 2))
    squares = (a[:, :, None] - b[:, None]).square().sum(-1)
    found = mmcv.chamfer_distance(a, b)
    assert_same_function(torch.cat(found[:2], 1), torch.cat([squares.amin(2), squares.amin(1)], 1), inputs)
    assert_close(found[2].long(), squares.argmin(2))
    with pytest.raises(InputError, match=r"xyz1 has shape \(1, 4, 3\), but must have shape \(B, N, 2\)"):
        mmcv.chamfer_distance(*torch.rand(2, 1, 4, 3, device=device))


@pytest.mark.parametrize("kind", ["collect", "distribute"])
def test_psa_mask(mmcv, device, kind):
    (windows,) = leaves(device, (2, 3 * 4, 3, 4))
    expected = windows.new_zeros(2, 3, 4, 3, 4)
    for y, x in product(range(3), range(4)):
        placed = F.pad(windows[:, :, y, x].view(2, 3, 4), (x, 4, y, 3))[:, 1:4, 1:5]
        expected[(..., y, x) if kind == "collect" else (slice(None), y, x)] = placed
    assert_same_function(mmcv.PSAMask(kind, (3, 4))(windows), expected.flatten(1, 2), [windows])


@pytest.mark.filterwarnings("ignore:This overload of addmm")
def test_masked_convolution(mmcv, device):
    layer = mmcv.MaskedConv2d(3, 2, (3, 5), padding=(1, 2)).to(device, torch.float64)
    (maps,), mask = leaves(device, (1, 3, 5, 6)), torch.rand(1, 5, 6, device=device) > 0.5
    assert_close(layer(maps, mask), layer(maps) * mask)
    with pytest.raises(InputError, match="Pad by half the kernel"):
        mmcv.masked_conv2d(maps, mask | True, layer.weight, layer.bias, 0)


def test_carafe(mmcv, device):
    maps, weights = inputs = leaves(device, (2, 6, 3, 4), (2, 2 * 9, 6, 8))
    windows = F.interpolate(F.unfold(maps, 3, padding=1).view(2, -1, 3, 4), scale_factor=2)
    expected = (windows.view(2, 2, 3, 9, 6, 8) * weights.view(2, 2, 1, 9, 6, 8)).sum(3).flatten(1, 2)
    assert_same_function(mmcv.carafe(maps, weights, 3, 2, 2), expected, inputs)


@pytest.mark.parametrize("ratio", [0, 2])
def test_deformable_roi_pooling(mmcv, device, ratio):
    maps, offset = leaves(device, (2, 3, 12, 14), (2, 2, 2, 3))
    rois = maps.new_tensor([[1, 6.2, 5.1, 19.3, 15.9], [0, 8, 7, 11.7, 17]])
    expected = torchvision.ops.roi_align(maps, rois, (2, 3), 0.5, ratio, True)
    assert_same_function(mmcv.deform_roi_pool(maps, rois, None, (2, 3), 0.5, ratio), expected, [maps])

    def pool(shifts):
        return mmcv.deform_roi_pool(maps, rois, shifts, (2, 3), 0.5, ratio, 0.05)

    moved = rois + F.pad((0.05 * (rois[:, 3:] - rois[:, 1:3]) * offset[:, :, 1, 2]).repeat(1, 2), (1, 0))
    assert_close(
        pool(offset)[..., 1, 2], torchvision.ops.roi_align(maps, moved, (2, 3), 0.5, ratio, True)[..., 1, 2]
    )
    assert torch.autograd.gradcheck(pool, offset, fast_mode=True)
    assert mmcv.deform_roi_pool(maps, rois[:0], None, 2).shape == (0, 3, 2, 2)
    with pytest.raises(InputError, match=r"deform_roi_pool.* the batch index of row 0"):
        mmcv.deform_roi_pool(maps[:1], rois, None, 2)


@pytest.mark.parametrize("points", [1, 5])
def test_rotated_feature_align(mmcv, device, points):
    (maps,), best = leaves(device, (2, 3, 5, 6)), boxes(60, device)
    swapped = best[:, [1, 0, 2, 3, 4]]
    places = torch.cat([swapped[:, None, :2], ops.box_corners(swapped)], 1)[:, :points].flatten(0, 1)
    images = torch.arange(2, device=device).repeat_interleave(30 * points)[:, None]
    samples = torchvision.ops.roi_align(maps, torch.cat([images, places + 1, places + 1], 1), 1, 0.5, 1, True)
    expected = maps + samples.view(2, 5, 6, points, 3).sum(3).permute(0, 3, 1, 2)
    assert_same_function(
        mmcv.rotated_feature_align(maps, best.view(2, 5, 6, 5), 0.5, points), expected, [maps]
    )


def test_riroi_align(mmcv, device):
    (maps,) = leaves(device, (1, 8, 9, 11))
    rois = maps.new_tensor([[0, 9, 7, 12, 5, -1.25 * math.pi / 2]])  # A quarter of the way from -1 to -2.
    groups = roi_align_rotated(maps, rois, (2, 2), 0.5, 2, aligned=False).view(1, 2, 4, 2, 2)
    expected = (0.25 * groups.roll(-2, 2) + 0.75 * groups.roll(-3, 2)).flatten(1, 2)
    assert_same_function(mmcv.riroi_align_rotated(maps, rois, 2, 0.5, 2, 4, True), expected, [maps])


def test_active_rotated_filter(mmcv, device):
    (filters,), places = leaves(device, (2, 3, 1, 3, 3)), torch.arange(1, 10, device=device).view(1, 3, 3)
    indices = torch.stack([places.rot90(-turns, (1, 2)) for turns in range(4)], -1).int()
    expected = torch.stack([filters[:, :, 0].rot90(turns, (2, 3)) for turns in range(4)], 1).flatten(0, 1)
    assert_same_function(mmcv.active_rotated_filter(filters, indices), expected, [filters])
    with pytest.raises(InputError, match=r"indices is 0, but must be in 1\.\.9"):
        mmcv.active_rotated_filter(filters, indices - 1)


def test_the_calls_of_mmcv_1(device):
    rotated, scores = boxes(12, device), torch.linspace(1, 0, 12, device=device)
    kept = ops.nms_rotated(rotated, scores, 0.2)
    assert_close(extension.nms_rotated(rotated, scores, None, None, 0.2, False), kept)
    half = rotated[:, 2:4] / 2
    corners = torch.cat([rotated[:, :2] - half, rotated[:, :2] + half, rotated[:, 4:]], 1)
    keep, count, ious = torch.zeros(12, dtype=torch.long), torch.tensor(0), rotated.new_zeros(12, 12)
    extension.iou3d_nms_forward(corners, keep, count, nms_overlap_thresh=0.2)
    extension.iou3d_boxes_iou_bev_forward(corners, corners, ious)
    assert_close(
        (keep[:count], ious), (kept.cpu(), ops.box_iou_rotated(rotated, rotated)), check_device=False
    )

    maps, rois = torch.rand(1, 2, 9, 9, device=device), F.pad(rotated, (1, 0)).float()
    settings = {
        "pooled_height": 2,
        "pooled_width": 2,
        "spatial_scale": 1.0,
        "aligned": True,
        "clockwise": True,
    }
    extension.roi_align_rotated_forward(
        maps, rois, pooled := maps.new_zeros(12, 2, 2, 2), sample_num=1, **settings
    )
    assert_close(pooled, ops.roi_align_rotated(maps, rois, (2, 2), 1.0, 1))

    a, b, nearest = maps.new_zeros(1, 1, 2), maps.new_ones(1, 1, 2), maps.new_zeros(1, 1).int()
    extension.chamfer_distance_backward(a, b, of_a := a + 0, a + 0, b[..., 0], b[..., 0], nearest, nearest)
    assert of_a.tolist() == [[[-4, -4]]]
