"""Checking the image of each view that a model reads, without waiting for the GPU."""

from functools import partial

import torch
from torch import Tensor

from surefoot._runtime.checks import run_checked
from surefoot._runtime.declare import kernels, operator
from surefoot._runtime.faults import Fault
from surefoot.errors import InputError
from surefoot.ops import _segmentation


@operator(fake=lambda image, *_: image.new_empty(image.shape, dtype=torch.int64), reads_values=True)
def checked_images(image: Tensor, images: int, source: str) -> Tensor:
    """`image` as int64. A number outside the `images` is reported as `source`'s, and becomes the nearest."""
    image = image.long().contiguous()
    find = kernels(_segmentation.__name__, image).find_bad_labels
    run_checked(find, image.device, partial(_explain, source, images), image, images, 0)
    return image.clamp(0, images - 1)


def _explain(source: str, images: int, fault: Fault) -> InputError:
    allowed = f"0..{images - 1}"
    return InputError(
        f"mapping.image[{fault.position}] is {fault.value}, but {images} images allow {allowed}",
        source=source,
        argument="mapping",
        value=fault.value,
        position=(fault.position,),
        allowed=allowed,
        hint="Drop images with ViewMapping.select_images and batch with ViewMapping.cat: they renumber.",
    )
