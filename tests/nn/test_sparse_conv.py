import gc
import math
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from surefoot import InputError, nn, ops
from surefoot.ops._sparse_conv import maps
from surefoot.structures import SparseTensor
from surefoot.structures._sparse import birds_eye, padded_voxels

SIDE = 12  # Every stride here divides half of it, so moving the origin to a corner moves no cell's edge.


def cloud(count, channels, device="cpu", dtype=torch.float32, side=SIDE):
    torch.manual_seed(0)
    cells = torch.stack(torch.unravel_index(torch.randperm(2 * side**3)[:count], (2, side, side, side)), 1)
    cells[:, 1:] -= side // 2
    features = torch.randn(count, channels).to(device, dtype).requires_grad_()
    return SparseTensor(features, cells.int().to(device))


def places(voxels):
    corner = torch.tensor([0, *(SIDE // 2 // stride for stride in voxels.stride)])
    return tuple((voxels.coords.cpu() + corner).T)


def densely(layer, voxels, output):
    """The layer's result by torch's dense convolution, in float64."""
    grid = torch.zeros(2, *(SIDE // stride for stride in voxels.stride), layer.in_channels).double()
    grid = grid.index_put(places(voxels), voxels.features.cpu().double()).movedim(-1, 1)
    weight = layer.weight.cpu().double().unflatten(0, layer.kernel_size)
    grid, padding = F.pad(grid, (0, 3) * 3), [(size - 1) // 2 for size in layer.kernel_size]
    if layer.transposed:
        result = F.conv_transpose3d(grid, weight.permute(3, 4, 0, 1, 2), None, layer.stride, padding)
    else:
        result = F.conv3d(grid, weight.permute(4, 3, 0, 1, 2), None, layer.stride, padding)
    return result.movedim(1, -1)[places(output)] + layer.bias.cpu()


def assert_equals_dense(layer, voxels, tolerance):
    output = layer(voxels)
    expected, inputs = densely(layer, voxels, output), [voxels.features, *layer.parameters()]
    slopes = torch.randn_like(output.features)
    ours = [output.features, *torch.autograd.grad(output.features, inputs, slopes)]
    theirs = [expected, *torch.autograd.grad(expected, inputs, slopes.cpu().double())]
    for actual, right in zip(ours, theirs, strict=True):
        assert (actual.cpu() - right.cpu()).abs().max() <= tolerance * right.abs().max()
    return output


@pytest.mark.parametrize(
    ("size", "stride"),
    [(3, 1), (1, 1), (2, 1), (5, 1), (2, 2), (3, 2), (1, 2), (4, 3), ((3, 1, 2), (2, 1, 3))],
)
def test_values_and_gradients_equal_dense_convolution(size, stride, device):
    voxels = cloud(700, 3, device)
    coarse = assert_equals_dense(nn.SparseConv3d(3, 5, size, stride, bias=True).to(device), voxels, 1e-5)
    assert torch.equal(coarse.coords, ops.downsample_coords(voxels.coords, stride).coords)
    up = nn.SparseConv3d(5, 2, size, stride, bias=True, transposed=True).to(device)
    fine = assert_equals_dense(up, coarse.with_features(coarse.features.detach().requires_grad_()), 1e-5)
    assert fine.coords is voxels.coords and fine.stride == (1, 1, 1)


def on_grid(shape, channels, device="cpu", count=40):
    torch.manual_seed(0)
    cells = torch.unravel_index(torch.randperm(2 * math.prod(shape))[:count], (2, *shape))
    features = torch.randn(count, channels, dtype=torch.float64).to(device).requires_grad_()
    return SparseTensor(features, torch.stack(cells, 1).int().to(device), shape, 2)


def assert_same_with_gradients(ours, theirs, inputs):
    slopes = torch.randn_like(ours)
    gradients = (torch.autograd.grad(each, inputs, slopes, retain_graph=True) for each in (ours, theirs))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("shape", "size", "stride", "padding", "dilation"),
    [
        ((7, 8, 9), 3, 2, (0, 1, 1), 1),
        ((7, 8, 9), 2, 2, 0, 1),
        ((7, 8, 9), (3, 1, 1), (2, 1, 1), 0, 1),
        ((7, 8, 9), (3, 2, 4), (1, 3, 2), (4, 0, 1), (2, 3, 2)),
        ((11, 12), (3, 2), (2, 1), 1, (1, 2)),
    ],
)
def test_regular_and_inverse_layers_equal_dense_ones(shape, size, stride, padding, dilation, device):
    voxels, axes = on_grid(shape, 3, device), len(shape)
    make, window = getattr(nn, f"SparseConv{axes}d"), {"padding": padding, "dilation": dilation}
    down = make(3, 4, size, stride, regular=True, **window).to(device).double()
    up = make(4, 2, size, stride, regular=True, transposed=True, **window).to(device).double()
    convolve = partial(getattr(F, f"conv{axes}d"), stride=stride, **window)
    weight = down.weight.permute(2, 1, 0).unflatten(2, down.kernel_size)

    coarse = down(voxels)
    assert_same_with_gradients(
        coarse.dense(), convolve(voxels.dense(), weight), [voxels.features, down.weight]
    )
    touched = convolve(voxels.dense()[:, :1].abs(), torch.ones_like(weight[:1, :1]))
    assert sorted(coarse.coords.tolist()) == touched[:, 0].nonzero().tolist()

    fine, weight = up(coarse), up.weight.permute(1, 2, 0).unflatten(2, up.kernel_size)
    grown = F.pad(coarse.dense(), (0, 1) * axes)
    dense = getattr(F, f"conv_transpose{axes}d")(grown, weight, stride=stride, **window).movedim(1, -1)
    assert_same_with_gradients(fine.features, dense[voxels.coords.unbind(1)], [coarse.features, up.weight])
    assert torch.equal(fine.coords, voxels.coords) and fine.spatial_shape == shape


def test_a_dilated_submanifold_layer_equals_a_dense_one(device):
    pixels, layer = on_grid((6, 7), 2, device), nn.SparseConv2d(2, 3, dilation=(2, 3)).to(device).double()
    dense = F.conv2d(
        pixels.dense(), layer.weight.permute(2, 1, 0).unflatten(2, (3, 3)), None, 1, (2, 3), (2, 3)
    )
    expected = dense.movedim(1, -1)[pixels.coords.unbind(1)]
    assert_same_with_gradients(layer(pixels).features, expected, [pixels.features, layer.weight])


@pytest.mark.parametrize("shape", [(5, 6, 7), (9, 10)])
def test_max_pooling_equals_dense_pooling_that_ignores_empty_cells(shape, device):
    voxels = on_grid(shape, 3, device)
    pooled = getattr(nn, f"SparseMaxPool{len(shape)}d")(3, 2, 1)(voxels)
    dense = getattr(F, f"max_pool{len(shape)}d")(voxels.dense().where(voxels.dense() != 0, -99), 3, 2, 1)
    assert_same_with_gradients(pooled.dense(), dense.where(dense > -99, 0), [voxels.features])


def test_a_padded_chain_has_room_for_the_worst_voxels(device):
    coords = torch.tensor([[0, 7, 7, 7], [1, 23, 23, 23], [9, 9, 9, -9]], dtype=torch.int32, device=device)
    features, grid = torch.randn(3, 2, device=device), {"spatial_shape": (32, 32, 32), "batch_size": 2}
    layers = torch.nn.Sequential(*(nn.SparseConv3d(2, 2, 3, 2, regular=True) for _ in range(3))).to(device)
    exact = layers(SparseTensor(features[:2], coords[:2], **grid))
    padded = layers(padded_voxels(features, coords, coords.new_tensor([2]), **grid))
    assert len(exact.coords) == 2 * 8 and len(padded.coords) == 3 * 8
    assert birds_eye(padded).is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(birds_eye(padded), exact.dense().flatten(1, 2))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("inputs", "outputs"), [(4, 16), (32, 32), (64, 64), (96, 128), (256, 256), (513, 24)]
)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)], ids=str
)
def test_each_block_size_equals_dense_convolution(inputs, outputs, dtype, tolerance):
    layer = nn.SparseConv3d(inputs, outputs, (3, 1, 3), bias=True).to("cuda", dtype)
    assert_equals_dense(layer, cloud(1500, inputs, "cuda", dtype), tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_results_and_gradients_repeat_bit_for_bit(dtype, device):
    layers = torch.nn.Sequential(nn.SparseConv3d(64, 64), nn.SparseConv3d(64, 64, 2, 2)).to(device)

    def run():
        voxels = cloud(100_000 if device.type == "cuda" else 500, 64, device, dtype, side=50)
        output = layers(voxels).features
        return output, *torch.autograd.grad(output, [voxels.features, *layers.parameters()], output.detach())

    assert all(map(torch.equal, run(), run()))


@pytest.mark.gpu
@pytest.mark.parametrize("padding", [0, 3000])
def test_maps_of_many_blocks_equal_the_cpus(padding):
    torch.manual_seed(0)
    strided = partial(nn.SparseConv3d, 16, 16, 3, 2, regular=True)
    layers = torch.nn.Sequential(
        nn.SparseConv3d(4, 16), strided(), nn.SparseConv3d(16, 16), strided(transposed=True)
    )
    given, results = on_grid((20, 150, 150), 4, count=150_000), []
    for device, rows in ("cpu", 0), ("cuda", padding):
        features, coords = (
            F.pad(each.detach(), (0, 0, 0, rows)).to(device) for each in (given.features, given.coords)
        )
        make = partial(padded_voxels, real=coords.new_tensor([150_000])) if rows else SparseTensor
        voxels = make(features.float().requires_grad_(), coords, spatial_shape=(20, 150, 150), batch_size=2)
        output = layers.to(device)(voxels).features
        of_features, *of_weights = torch.autograd.grad(
            output, [voxels.features, *layers.parameters()], output
        )
        results.append(
            [
                (each / each.abs().max()).cpu()
                for each in (output[:150_000], of_features[:150_000], *of_weights)
            ]
        )
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


@pytest.mark.gpu
def test_features_past_two_billion_elements():
    count = 2**23 + 1000
    coords = F.pad(torch.arange(count, dtype=torch.int32, device="cuda")[:, None], (3, 0))
    features = torch.randn(count, 256, device="cuda", dtype=torch.float16).requires_grad_()
    layer = nn.SparseConv3d(256, 256, (1, 1, 3)).cuda()

    def last_rows(start):
        output = layer(SparseTensor(features[start:], coords[start:])).features[-99:]
        of_features, of_weight = torch.autograd.grad(output.sum(), [features, layer.weight])
        return output, of_features[-99:], of_weight

    torch.testing.assert_close(last_rows(0), last_rows(-100), rtol=1e-3, atol=1e-3)


def test_it_follows_autocast(device):
    voxels, layer = cloud(50, 4, device), nn.SparseConv3d(4, 4, bias=True).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        output = layer(voxels).features
    assert output.dtype == torch.bfloat16
    torch.testing.assert_close(output.float(), layer(voxels).features, rtol=0, atol=0.02)
    output.sum().backward()
    assert layer.weight.grad.dtype == voxels.features.grad.dtype == torch.float32


def hourglass():
    down, up = nn.SparseConv3d(2, 2, 2, 2), nn.SparseConv3d(2, 2, 2, 2, transposed=True)
    return torch.nn.Sequential(nn.SparseConv3d(2, 2), down, nn.SparseConv3d(2, 2), up, nn.SparseConv3d(2, 2))


def test_no_voxels_give_zero_gradients(device):
    layers = hourglass().to(device)
    output = layers(cloud(0, 2, device)).features
    output.sum().backward()
    assert output.shape == (0, 2) and not any(each.grad.any() for each in layers.parameters())


def test_each_map_is_planned_once_even_in_inference_mode(monkeypatch):
    plans, plan = [], maps._sparse_plans
    monkeypatch.setattr(maps, "_sparse_plans", lambda *arguments: plans.append(1) or plan(*arguments))
    voxels, layers = cloud(50, 2), hourglass()
    with torch.inference_mode():
        layers(voxels)
    assert len(plans) == 4
    for _ in range(2):
        layers(voxels).features.sum().backward()
        assert len(plans) == 4 + 3  # Training adds each map's pairs.


def test_maps_are_freed_without_the_cycle_collector():
    output = hourglass()(cloud(50, 2))
    sites = weakref.ref(output._levels[0][0])
    gc.disable()
    try:
        del output
        assert sites() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: SparseTensor(x.features, x.coords * 0), r"coords\[1\] is the same as coords\[0\]"),
        (lambda x: SparseTensor(x.features, x.coords[:, 1:]), r"\(9, 3\).*\(batch, x, y, z\)"),
        (lambda x: SparseTensor(x.features, x.coords.float()), r"\.floor\(\)\.int\(\)"),
        (lambda x: x.with_features(x.features[1:]), r"must have shape \(9, C\)"),
        (lambda x: nn.SparseConv3d(3, 2)(x), r"must have shape \(9, 3\)"),
        (lambda x: nn.SparseConv3d(3, 2, 1)(x), r"must have shape \(9, 3\)"),
        (lambda x: nn.SparseConv3d(2, 2)(x.features), "must be a SparseTensor"),
        (lambda x: nn.SparseConv3d(2, 2, 0), "kernel_size is 0"),
        (lambda x: hourglass()[3](x), "never downsampled"),
        (lambda x: x.dense(), "has no spatial_shape"),
        (lambda x: nn.SparseConv3d(2, 2, padding=1), "regular=True"),
        (lambda x: nn.SparseConv2d(2, 2)(x), "is 3D, but must be 2D"),
        (lambda x: SparseTensor(x.features, x.coords, (9, 9)), r"must have shape \(N, 3\)"),
        (
            lambda x: hourglass()[3](nn.SparseMaxPool3d(2)(on_grid((4, 4, 4), 2))),
            "made by a layer with another",
        ),
        (lambda x: hourglass()[3](nn.SparseConv3d(2, 2, 3, 3)(x)), r"last downsampled by \(3, 3, 3\)"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake(cloud(9, 2))
