"""Pictures and mask files of segmentations. Images are RGB uint8, (height, width, 3)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from surefoot._files import atomic_path
from surefoot.errors import InputError

Palette = Sequence[tuple[int, int, int]] | np.ndarray

_OPACITY = 0.6
_PIXELS_PER_STRIP = 1 << 20  # bounds the working memory on aerial images
_GUTTER = 4
_PICTURE_FORMATS: dict[str, dict[str, Any]] = {
    ".png": {"format": "PNG", "compress_level": 1},  # photographs barely shrink at the slower levels
    ".jpg": {"format": "JPEG", "quality": 92},
    ".jpeg": {"format": "JPEG", "quality": 92},
}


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
    """The image, the truth and the prediction side by side, with a thin white gutter between them."""
    gutter = np.full((len(image), _GUTTER, 3), 255, dtype=np.uint8)
    panels = [image, gutter, overlay(image, truth, palette), gutter, overlay(image, predicted, palette)]
    return np.concatenate(panels, axis=1)


def write_picture(path: Path, rgb: np.ndarray) -> None:
    """Write a PNG or a JPEG, as the extension says."""
    if path.suffix.lower() not in _PICTURE_FORMATS:
        allowed = ", ".join(_PICTURE_FORMATS)
        raise InputError(
            f"cannot write a picture as {path.suffix!r}",
            source=path,
            value=path.suffix,
            allowed=allowed,
            hint=f"End the name with one of {allowed}.",
        )
    with atomic_path(path, durable=False) as scratch:
        Image.fromarray(rgb).save(scratch, **_PICTURE_FORMATS[path.suffix.lower()])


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
