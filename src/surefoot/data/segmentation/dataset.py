"""A segmentation dataset: its samples, and the label map that it owns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from surefoot.data._io.images import read_image, verify_image
from surefoot.data._report import Finding
from surefoot.data._splits import choose_split
from surefoot.data.segmentation.labels import LabelMap
from surefoot.data.segmentation.masks import Colour, read_mask
from surefoot.errors import InputError

if TYPE_CHECKING:
    from surefoot.data.segmentation.scan import Scan


@dataclass(frozen=True)
class Sample:
    """`name` is unique in its split, and holds slashes where the images are in subfolders."""

    name: str
    image: Path
    mask: Path


@dataclass(frozen=True, eq=False)
class SegmentationDataset:
    """Labelled images, in splits named "train", "val" and "test".

    Attributes:
        findings: What was noticed while opening it, which the check reports.
        scan: The files' contents, if opening it had to read them, so that the check need not.
    """

    format: str
    root: Path
    label_map: LabelMap = field(repr=False)
    splits: dict[str, tuple[Sample, ...]] = field(repr=False)
    findings: tuple[Finding, ...] = field(default=(), repr=False)
    scan: "Scan | None" = field(default=None, repr=False)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.label_map.classes

    @property
    def palette(self) -> tuple[Colour, ...]:
        return self.label_map.palette

    @property
    def ignore_index(self) -> int:
        return self.label_map.ignore_index

    @property
    def mask_values(self) -> tuple[int, ...]:
        """The value that each class has in the dataset's own mask files."""
        return self.label_map.mask_values

    def split(self, name: str) -> tuple[Sample, ...]:
        return choose_split(self.splits, name, self.root)

    def load(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """The (H, W, 3) uint8 RGB image, and (H, W) labels in 0..C-1 or `ignore_index`."""
        image = read_image(sample.image)
        mask = read_mask(sample.mask)
        if mask.values.shape != image.shape[:2]:
            raise size_error(sample, mask.values.shape, *verify_image(sample.image))
        return image, self.label_map.apply(mask, sample.mask)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "scan": None}  # loader workers have no use for it


def size_error(
    sample: Sample, mask_size: tuple[int, ...], image_size: tuple[int, int], orientation: int
) -> InputError:
    hint = "Export the mask at the image's size, or resize it with nearest-neighbour sampling."
    if mask_size == image_size[::-1]:
        hint = "Width and height are swapped: one of the two has been rotated."
        if orientation >= 5:
            hint = "The image has an EXIF rotation that the mask lacks. Remove the tag, or rotate the mask."
    mask_text, image_text = (f"{size[1]}x{size[0]}" for size in (mask_size, image_size))
    return InputError(
        f"the mask's size is {mask_text}, but its image {sample.image.name} is {image_text}",
        source=sample.mask,
        value=mask_size,
        allowed=image_text,
        hint=hint,
    )
