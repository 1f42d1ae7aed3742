"""Joining and saving pictures, which are RGB uint8, (height, width, 3)."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from surefoot._files import atomic_path
from surefoot.errors import InputError

_GUTTER = 4
_LONGEST_JPEG = 65_500
_PICTURE_FORMATS: dict[str, dict[str, Any]] = {
    ".png": {"format": "PNG", "compress_level": 1},  # photographs barely shrink at the slower levels
    ".jpg": {"format": "JPEG", "quality": 92},
    ".jpeg": {"format": "JPEG", "quality": 92},
}


def side_by_side(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Panels of one height, with a thin white gutter between them."""
    gutter = np.full((len(first), _GUTTER, 3), 255, dtype=np.uint8)
    return np.concatenate([first, *(part for panel in others for part in (gutter, panel))], axis=1)


def write_picture(path: Path, rgb: np.ndarray) -> None:
    """Write a PNG or a JPEG, as the extension says. A picture too long for JPEG is shrunk."""
    if path.suffix.lower() not in _PICTURE_FORMATS:
        allowed = ", ".join(_PICTURE_FORMATS)
        raise InputError(
            f"cannot write a picture as {path.suffix!r}",
            source=path,
            value=path.suffix,
            allowed=allowed,
            hint=f"End the name with one of {allowed}.",
        )
    picture, options = Image.fromarray(rgb), _PICTURE_FORMATS[path.suffix.lower()]
    if options["format"] == "JPEG" and max(picture.size) > _LONGEST_JPEG:
        picture = picture.reduce(-(-max(picture.size) // _LONGEST_JPEG))
    content = io.BytesIO()  # Given a file on a disk that fills, Pillow leaves half a JPEG and says nothing.
    picture.save(content, **options)
    with atomic_path(path, durable=False) as scratch:
        scratch.write_bytes(content.getbuffer())
