"""Finding and reading pictures."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile

from surefoot._data.folders import walk
from surefoot.errors import InputError

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
MAX_PIXELS = 2**30
PAD_COLOUR = (124, 116, 104)  # the ImageNet mean, which normalizes to zero

# Pillow's own limit is below the size of aerial images, and it has no setting per call.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_JPEG_END = b"\xff\xd9"
_REPLACE = "Copy or download it again, or remove it."
_TOO_LARGE = f"has more than the limit of {MAX_PIXELS:,} pixels"


class OpenImage(NamedTuple):
    """A file whose header has been read. `orientation` is the EXIF turn still to be made, 1 for none."""

    picture: ImageFile.ImageFile
    content: bytes
    orientation: int


class ImageFacts(NamedTuple):
    """The upright (height, width) of an image, and the EXIF orientation that it is stored in."""

    size: tuple[int, int]
    orientation: int


def list_images(folder: Path, recursive: bool = False) -> list[Path]:
    """The pictures in `folder`, sorted."""
    return list(walk(Path(folder), IMAGE_SUFFIXES, recursive=recursive))


def read_image(path: Path) -> np.ndarray:
    """The upright picture as uint8 RGB of shape (H, W, 3). Alpha is dropped; 16 bits keep their high byte."""
    with open_image(path) as (picture, content, orientation):
        pixels = None
        # OpenCV is a third faster on JPEG, but some versions pad a truncated file without a word.
        if picture.format == "JPEG" and picture.mode != "CMYK" and content.endswith(_JPEG_END):
            flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
            pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
        return turn_upright(_to_rgb(picture, path) if pixels is None else pixels, orientation)


def verify_image(path: Path) -> ImageFacts:
    """Raise where `read_image` would, at a fraction of its cost."""
    with open_image(path) as (picture, _, orientation):
        width, height = picture.size
        if picture.format == "PNG":
            picture.verify()  # every chunk has a checksum, so there is no need to inflate them
        else:
            picture.draft(None, (1, 1))
            _to_rgb(picture, path)
    return ImageFacts((width, height) if orientation >= 5 else (height, width), orientation)


@contextmanager
def open_image(path: Path) -> Iterator[OpenImage]:
    """Open a picture. Failures to decode it within the block become an `InputError` that names it."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", source=path) from None
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield OpenImage(picture, content, _orientation(picture))
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise InputError(_TOO_LARGE, source=path, hint="Cut it into tiles.") from None
    except Image.UnidentifiedImageError:
        if content.startswith(b"version https://git-lfs"):
            raise InputError("is a Git LFS pointer", source=path, hint="Run `git lfs pull`.") from None
        problem = f"is not a readable image ({', '.join(_FORMATS)})" if content else "is empty"
        raise InputError(problem, source=path, hint=_REPLACE) from None
    except Exception as error:  # decoders raise a dozen types on damaged files
        raise InputError(f"is truncated or damaged ({error})", source=path, hint=_REPLACE) from error


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def _orientation(picture: Image.Image) -> int:
    if picture.format == "TIFF":
        return 1  # Pillow turns these itself
    # The PNG override of getexif decodes the whole picture first.
    orientation = Image.Image.getexif(picture).get(ExifTags.Base.Orientation)
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def _to_rgb(picture: Image.Image, path: Path) -> np.ndarray:
    if picture.mode == "F" or picture.mode.startswith("I"):
        deep = np.asarray(picture)
        if picture.mode == "F" or deep.min() < 0 or deep.max() > 65535:
            problem = "holds floating-point, signed or 32-bit pixels, whose range is unknown"
            raise InputError(problem, source=path, hint="Save it with 8 or 16 bits a channel.")
        return np.repeat((deep >> 8).astype(np.uint8)[..., None], 3, axis=2)
    picture.info.pop("transparency", None)
    return np.array(picture if picture.mode == "RGB" else picture.convert("RGB"))
