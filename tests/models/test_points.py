import json
from dataclasses import replace

import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from surefoot import InputError, create_model, deferred_checks, list_models
from surefoot.models._families.deepviewagg import read_views
from surefoot.structures import SparseTensor, ViewMapping
from tests.models.views import CLASSES, SIZE, batch, tiny

SEEN = ([2, 0, 1, 3, 0, 1] * 5, 2)
OTHER = ([1, 2] * 9, 1)


def test_views_are_read_as_from_resized_maps(device):
    levels = [
        torch.randn(2, 3, *size, device=device, requires_grad=True) for size in ((16, 20), (3, 2), (1, 1))
    ]
    image, y, x = torch.cartesian_prod(*(torch.arange(count, device=device) for count in (2, *SIZE))).unbind(
        1
    )
    ours = read_views(levels, image, torch.stack([x, y], dim=1).float(), SIZE)
    resized = [F.interpolate(maps, SIZE, mode="bilinear")[image, :, y, x] for maps in levels]
    torch.testing.assert_close(ours, resized)
    gradients = [torch.autograd.grad(torch.cat(read).square().mean(), levels) for read in (ours, resized)]
    torch.testing.assert_close(*gradients)


def test_a_pixel_off_the_image_reads_its_border(device):
    maps = torch.arange(8.0, device=device).view(2, 1, 2, 2)
    pixel = torch.tensor([[-9, torch.inf], [1e30, -torch.inf], [torch.nan, 0]], device=device)
    (read,) = read_views([maps], torch.tensor([0, 1, 1], device=device), pixel, (2, 2))
    assert read.flatten().tolist() == [2, 5, 4]


def test_the_default_is_the_published_architecture():
    assert list_models("points") == ["deepviewagg", "sparse_unet"]
    model = create_model("deepviewagg", 15)
    assert model.options["backbone"] == "resnet18"
    assert (model.pool.in_channels, sum(model.pool.out_channels)) == ((64, 64, 128, 256, 512), 512)
    assert (model.stem.conv.in_channels, model.stem.conv.out_channels) == (513, 128)
    assert [len(stage) - 1 for stage in model.encoder] == [2, 3, 4, 6]
    assert [stage.block.first.conv.in_channels for stage in model.decoder] == [256, 192, 128, 224]


@pytest.mark.parametrize("name", ["sparse_unet", "deepviewagg"])
def test_options_rebuild_a_model_whose_samples_and_rows_are_independent(name, device):
    model = tiny(name).to(device, torch.float64).eval()
    again = (
        create_model(name, CLASSES, **json.loads(json.dumps(model.options))).to(device, torch.float64).eval()
    )
    again.load_state_dict(model.state_dict())
    used = 3 if name == "deepviewagg" else 1
    voxels, images, mapping = batch([SEEN, OTHER], device, torch.float64)
    order = torch.randperm(mapping.num_points, device=device)
    shuffled = (
        SparseTensor(voxels.features[order], voxels.coords[order]),
        images,
        mapping.select_points(order),
    )
    alone = [
        again(*batch([sample], device, torch.float64, first)[:used])
        for first, sample in enumerate((SEEN, OTHER))
    ]
    torch.testing.assert_close(model(*shuffled[:used]), torch.cat(alone)[order])


def test_it_learns_labels_that_only_the_images_show(device):
    model = tiny(stem_width=16, decoder_widths=(12, 16, 16), view_widths=(16, 4, 4, 4, 4)).to(device)
    voxels, images, mapping = batch([([1] * 60, 2)], device)
    voxels, optimizer = voxels.with_features(0 * voxels.features), torch.optim.Adam(model.parameters(), 0.02)
    for step in range(30):
        classes = (torch.arange(2, device=device) + step) % 2  # The same voxel gets each label in turn.
        coloured = F.one_hot(classes, 3)[:, :, None, None] + 0.1 * images
        loss = F.cross_entropy(model(voxels, coloured, mapping), classes[mapping.image])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.2


@pytest.mark.parametrize("samples", [[SEEN, OTHER], [([0] * 9, 0)]], ids=["images", "none"])
def test_a_step_under_autocast(samples, device):
    model = tiny().to(device, memory_format=torch.channels_last)
    with torch.autocast(device.type, torch.bfloat16), deferred_checks():
        logits = model(*batch(samples, device))
    logits.float().square().mean().backward()
    assert logits.dtype == torch.bfloat16
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.gpu
def test_the_image_branch_never_waits_for_the_gpu():
    model, (_, images, mapping) = tiny().cuda(), batch([SEEN, OTHER], "cuda")

    def step():
        views = read_views(model.backbone.levels(images)[-2:], mapping.image, mapping.pixel, SIZE)
        model.pool(views, mapping).sum().backward()

    with deferred_checks():
        step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad is not None for parameter in model.pool.parameters())


def test_pretrained_weights_fill_the_encoder_alone(tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    save_file(weights, tmp_path / "encoder.safetensors")
    model = tiny(pretrained=tmp_path / "encoder.safetensors")
    assert torch.equal(model.backbone.body.conv1[0].weight, weights["conv1.0.weight"])
    assert set(model.backbone_parameters()) == set(model.backbone.parameters())
    assert "pretrained" not in model.options


def test_bad_input_is_named_and_the_device_goes_on(device):
    model, (voxels, images, mapping) = tiny().to(device), batch([SEEN], device)
    for arguments, message in (
        ((voxels.features,), "must be a SparseTensor"),
        ((voxels.with_features(voxels.features.repeat(1, 3)),), r"must have shape \(N, 1\)"),
        ((voxels, images), "go together"),
        ((voxels, images[:1], mapping), r"must have shape \(2, 3, H, W\)"),
        ((voxels, images.byte(), mapping), "images is torch.uint8"),
        (
            (voxels, images, ViewMapping.empty(4, 2, device=device)),
            "of 4 points, but must be of the 30 voxels",
        ),
        ((voxels, images, replace(mapping, image=mapping.image * 0 + 2)), r"image\[0\] is 2, but 2 images"),
        ((voxels, images, replace(mapping, indptr=mapping.indptr * 2)), r"indptr\[16\] is 40"),
    ):
        with pytest.raises(InputError, match=message):
            model(*arguments)
    assert model(voxels, images, mapping).isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depths": (1,)}, "must be 2 counts"),
        ({"decoder_widths": (8, 8)}, "must be 3 counts"),
        ({"widths": (8, 0)}, r"widths\[1\] is 0"),
        ({"view_widths": (6,)}, "multiples of 4"),
        ({"view_widths": (4,) * 6}, "at most 5 widths"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        tiny(**options)
