"""Images fused into a sparse U-Net."""

from collections.abc import Sequence
from os import PathLike

import torch
from torch import Tensor

from surefoot._runtime.arguments import FLOATS, bad_argument, check_devices, check_tensor
from surefoot.errors import InputError
from surefoot.models._points import unet
from surefoot.models._points.reading import read_views
from surefoot.models._rotated.backbone import Backbone, create_backbone
from surefoot.nn import ViewPool
from surefoot.ops._visibility.checked import checked_images
from surefoot.structures import SparseTensor, ViewMapping

_NAME = "deepviewagg"
_GROUPS = 4
_NO_IMAGES = (0, 3, 64, 64)


class DeepViewAgg(unet.VoxelLabeller):
    """Robert et al., 2022: each voxel's views are pooled, and join its own features before a `SparseUNet`.

    Args:
        num_classes: Columns of the logits.
        backbone: The timm image encoder. By default the one that `pretrained` is for, or "resnet18".
        pretrained: A timm hub name, or a file of the encoder's weights.
        view_widths: The channels pooled from each of the encoder's last levels. Each is a multiple of 4.
        in_channels: This and the other options are those of `SparseUNet`.

    Attributes:
        options: JSON-able arguments with which `create_model` rebuilds this architecture, with no download.
    """

    def __init__(
        self,
        num_classes: int,
        *,
        backbone: str | None = None,
        pretrained: str | PathLike | None = None,
        view_widths: Sequence = (32, 32, 64, 128, 256),
        in_channels: int = 1,
        stem_width: int = unet.STEM_WIDTH,
        widths: Sequence = unet.WIDTHS,
        depths: Sequence = unet.DEPTHS,
        decoder_widths: Sequence = unet.DECODER_WIDTHS,
    ) -> None:
        pooled = unet.checked_counts(_NAME, "view_widths", view_widths)
        if any(width % _GROUPS for width in pooled):
            raise bad_argument(_NAME, "view_widths", pooled, f"multiples of {_GROUPS}")
        super().__init__(
            _NAME, num_classes, in_channels, sum(pooled), stem_width, widths, depths, decoder_widths
        )
        self.backbone = create_backbone(backbone, pretrained, freeze=False, default="resnet18")
        _check_takes_no_images(self.backbone)
        channels = self.backbone.body.feature_info.channels()
        if len(pooled) > len(channels):
            allowed = f"at most {len(channels)} widths, one for each level of {self.backbone.name}"
            raise bad_argument(_NAME, "view_widths", pooled, allowed)
        self.pool = ViewPool(channels[-len(pooled) :], pooled, groups=_GROUPS)
        self.options |= {"backbone": self.backbone.name, "view_widths": pooled}

    def forward(
        self, voxels: SparseTensor, images: Tensor | None = None, mapping: ViewMapping | None = None
    ) -> Tensor:
        """`(N, num_classes)` logits, row for row with the voxels.

        Every layer runs even with no image, so that all ranks make the same collective calls and every
        parameter gets a gradient.

        Args:
            voxels: Of the whole batch.
            images: `(I, 3, H, W)` normalised RGB, of the whole batch. There may be none.
            mapping: From the `N` voxels to the `I` images.
        """
        self._check_voxels(voxels)
        images, mapping = _checked_views(voxels.features, images, mapping)
        image = checked_images(mapping.image, len(images), _NAME) if mapping.num_views else mapping.image
        levels = self.backbone.levels(images)[-len(self.pool.in_channels) :]
        pooled = self.pool(read_views(levels, image, mapping.pixel, images.shape[2:]), mapping)
        return self._logits(
            voxels.with_features(torch.cat([pooled, voxels.features.to(pooled.dtype)], dim=1))
        )


def _checked_views(
    features: Tensor, images: Tensor | None, mapping: ViewMapping | None
) -> tuple[Tensor, ViewMapping]:
    if images is None and mapping is None:
        images, mapping = (
            features.new_zeros(_NO_IMAGES),
            ViewMapping.empty(len(features), device=features.device),
        )
    if images is None or mapping is None:
        raise InputError("images and mapping go together", source=_NAME, hint="Pass both, or neither.")
    if not isinstance(mapping, ViewMapping):
        raise bad_argument(_NAME, "mapping", type(mapping).__name__, "a ViewMapping")
    check_tensor(_NAME, "images", images, (mapping.num_images, 3, "H", "W"), FLOATS)
    check_devices(_NAME, voxels=features, images=images, mapping=mapping.indptr)
    if mapping.num_points != len(features):
        hint = "Give mapping.select_points the rows that the voxels were made from."
        allowed = f"of the {len(features)} voxels"
        raise bad_argument(_NAME, "mapping", f"of {mapping.num_points} points", allowed, hint)
    return (images if len(images) else images.new_zeros(_NO_IMAGES)), mapping


def _check_takes_no_images(backbone: Backbone) -> None:
    """Or the first batch with no image would end a run, hours in."""
    try:
        with torch.no_grad():
            backbone.eval().levels(torch.zeros(_NO_IMAGES))
    except (AssertionError, RuntimeError, ValueError, ZeroDivisionError) as error:
        problem = f"timm's {backbone.name} cannot run on a batch with no image ({error})"
        hint = "Choose one that can, such as a ResNet, ConvNeXt or EfficientNet."
        raise InputError(
            problem, source=_NAME, argument="backbone", value=backbone.name, hint=hint
        ) from error
    backbone.train()
