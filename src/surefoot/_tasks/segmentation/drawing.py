"""Pictures and mask files of segmentations. Images are RGB uint8, (height, width, 3)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from surefoot._files import atomic_path
from surefoot._tasks.pictures import side_by_side
from surefoot.errors import InputError

Palette = Sequence[tuple[int, int, int]] | np.ndarray

_OPACITY = 0.6
_PIXELS_PER_STRIP = 1 << 20  # bounds the working memory on aerial images


def overlay(image: np.ndarray, labels: np.ndarray, palette: Palette) -> np.ndarray:
    """Blend each label's colour over the image. Pixels with a label outside the palette keep their own."""
    if image.dtype != np.uint8 or image.shape != (*labels.shape, 3):
        raise InputError(
            f"labels of shape {labels.shape} do not fit a {image.dtype} image of shape {image.shape}",
            source="overlay",
            allowed=f"a uint8 image of shape {(*labels.shape, 3)}",
        )
    colours = np.asarray(palette, dtype=np.uint8)
    picture = image.copy()
    rows = max(1, _PIXELS_PER_STRIP // image.shape[1])
    for top in range(0, len(image), rows):
        strip, strip_labels = picture[top : top + rows], labels[top : top + rows]
        paint = colours.take(strip_labels, axis=0, mode="clip")
        blended = Image.blend(Image.fromarray(strip), Image.fromarray(paint), _OPACITY)
        known = (strip_labels >= 0) & (strip_labels < len(colours))
        np.copyto(strip, np.asarray(blended), where=known[..., None])
    return picture


def comparison(image: np.ndarray, truth: np.ndarray, predicted: np.ndarray, palette: Palette) -> np.ndarray:
    """The image, the truth and the prediction side by side."""
    return side_by_side(image, overlay(image, truth, palette), overlay(image, predicted, palette))


def write_mask(
    path: Path, labels: np.ndarray, mask_values: Sequence[int] | np.ndarray, palette: Palette
) -> None:
    """Write a PNG whose pixels are `mask_values[label]`, the dataset's own numbering.

    It is a palette PNG in the class colours if every value fits 8 bits, and 16-bit grey otherwise.
    """
    values = np.asarray(mask_values)
    _check_range(path, "mask value", values, np.iinfo(np.uint16).max)
    _check_range(path, "label", labels, len(values) - 1)
    if values.max() <= np.iinfo(np.uint8).max:
        mask = Image.fromarray(values.astype(np.uint8)[labels])
        colours = np.zeros((256, 3), dtype=np.uint8)
        colours[values] = palette
        mask.putpalette(colours.tobytes())
    else:
        mask = Image.fromarray(values.astype(np.uint16)[labels])
    with atomic_path(path, durable=False) as scratch:
        mask.save(scratch, format="PNG")


def _check_range(path: Path, kind: str, numbers: np.ndarray, highest: int) -> None:
    for extreme in (int(numbers.min()), int(numbers.max())):
        if not 0 <= extreme <= highest:
            allowed = f"0..{highest}"
            raise InputError(
                f"{kind} {extreme} is outside {allowed}", source=path, value=extreme, allowed=allowed
            )
