"""Finding and reading pictures."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile

from surefoot._files import user_path
from surefoot.data._io.folders import walk
from surefoot.data._io.text import LFS_POINTER, lfs_error
from surefoot.errors import InputError

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
MAX_PIXELS = 2**30
PAD_COLOUR = (124, 116, 104)  # the ImageNet mean, which normalizes to zero

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_JPEG_END = b"\xff\xd9"
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_BRIGHTEST_OF_12_BITS = 4095
_REPLACE = "Copy or download it again, or remove it."
_TOO_LARGE = f"has more than the limit of {MAX_PIXELS:,} pixels"


class OpenImage(NamedTuple):
    """A file whose header has been read. `orientation` is the EXIF turn still to be made, 1 for none."""

    picture: ImageFile.ImageFile
    content: Callable[[], bytes]
    orientation: int


class ImageFacts(NamedTuple):
    """The upright (height, width) of an image, and the EXIF orientation that it is stored in."""

    size: tuple[int, int]
    orientation: int


class _LiftedLimit:
    """Lifts Pillow's pixel limit while any thread is inside. Aerial images pass it, and it is global."""

    def __init__(self) -> None:
        self._lock, self._inside = threading.Lock(), 0
        self._usual: int | None = None

    def __enter__(self) -> int | None:
        with self._lock:
            if not self._inside:
                self._usual = Image.MAX_IMAGE_PIXELS
            self._inside += 1
            Image.MAX_IMAGE_PIXELS = self._usual and max(self._usual, MAX_PIXELS)
            return self._usual

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if self._inside == 1:
                Image.MAX_IMAGE_PIXELS = self._usual
            self._inside -= 1

    def forget_other_threads(self) -> None:
        if self._inside:
            Image.MAX_IMAGE_PIXELS = self._usual
        self._lock, self._inside = threading.Lock(), 0


_pillow_limit = _LiftedLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pillow_limit.forget_other_threads)


def list_images(folder: Path, recursive: bool = False) -> list[Path]:
    """The pictures in `folder`, sorted."""
    return list(walk(Path(folder), IMAGE_SUFFIXES, recursive=recursive))


def read_image(path: str | os.PathLike[str]) -> np.ndarray:
    """Read a JPEG, PNG, BMP, GIF, PPM, TIFF or WebP file as `(H, W, 3)` uint8 RGB, as training does.

    An EXIF rotation is applied, alpha is dropped, and 16 bits keep their high byte.

    Example:
        >>> _ = Path("grey.pgm").write_text("P2 2 1 255 0 200")
        >>> read_image("grey.pgm").tolist()
        [[[0, 0, 0], [200, 200, 200]]]
    """
    path = user_path(path)
    with open_image(path) as opened:
        picture, pixels = opened.picture, None
        # OpenCV is a third faster on JPEG, but some versions pad a truncated file without a word.
        if (
            picture.format == "JPEG"
            and picture.mode != "CMYK"
            and (content := opened.content()).endswith(_JPEG_END)
        ):
            flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
            pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
        return turn_upright(_to_rgb(opened, path) if pixels is None else pixels, opened.orientation)


def verify_image(path: Path) -> ImageFacts:
    """Raise where `read_image` would, at a fraction of its cost."""
    with open_image(path) as opened:
        picture, _, orientation = opened
        width, height = picture.size
        if picture.format == "PNG" and not has_16_bits(picture):
            picture.verify()  # every chunk has a checksum, so there is no need to inflate them
        else:
            picture.draft(None, (1, 1))
            _to_rgb(opened, path)
    return ImageFacts((width, height) if orientation >= 5 else (height, width), orientation)


@contextmanager
def open_image(path: Path) -> Iterator[OpenImage]:
    """Open a picture. Failures to decode it within the block become an `InputError` that names it."""
    try:
        file = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", source=path) from None
    start = b""
    try:
        with file, ExitStack() as lifting:
            start = file.peek(len(LFS_POINTER))
            usual_limit = lifting.enter_context(_pillow_limit)
            with Image.open(file, formats=_FORMATS) as picture:
                if picture.width * picture.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                if picture.width * picture.height <= (usual_limit or MAX_PIXELS):
                    lifting.close()  # Pillow looks at its limit again as it decodes a TIFF.
                yield OpenImage(picture, Path(path).read_bytes, _orientation(picture))
    except (InputError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(_TOO_LARGE, source=path, hint="Cut it into tiles.") from None
    except Image.UnidentifiedImageError:
        raise _unidentified(start, path) from None
    except Exception as error:  # decoders raise a dozen types on damaged files
        raise InputError(f"is truncated or damaged ({error})", source=path, hint=_REPLACE) from error


def stored_layout(picture: ImageFile.ImageFile) -> str:
    """Pillow's name for the pixels as stored, such as "RGB;16B". It is lost once they are decoded."""
    layout = picture.tile[0].args if picture.tile else ""
    return str(layout[0] if isinstance(layout, tuple) and layout else layout)


def has_16_bits(picture: ImageFile.ImageFile) -> bool:
    return ";16" in stored_layout(picture) and picture.format in ("PNG", "TIFF")


def deep_channels(opened: OpenImage) -> np.ndarray:
    """Several channels of 16 bits, as BGR or BGRA. Pillow keeps only their high bytes."""
    pixels = cv2.imdecode(np.frombuffer(opened.content(), np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise OSError("its 16-bit channels cannot be decoded")
    return pixels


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


def _unidentified(start: bytes, path: Path) -> InputError:
    if start.startswith(LFS_POINTER):
        return lfs_error(path)
    if start.startswith(_TIFF_STARTS):
        problem = "is a damaged TIFF, or one whose bands are not grey, RGB or RGBA of 8 or 16 bits"
        return InputError(problem, source=path, hint="Export three bands of it as 8-bit RGB.")
    problem = f"is not a readable image ({', '.join(_FORMATS)})" if start else "is empty"
    hint = _REPLACE if path.suffix.lower() in IMAGE_SUFFIXES else "Give an image in one of those formats."
    return InputError(problem, source=path, hint=hint)


def _to_rgb(opened: OpenImage, path: Path) -> np.ndarray:
    picture = opened.picture
    if picture.mode == "F" or picture.mode.startswith("I"):
        deep = np.asarray(picture)
        if picture.mode == "F" or deep.min() < 0 or deep.max() > 65535:
            problem = "holds floating-point, signed or 32-bit pixels, whose range is unknown"
            raise InputError(problem, source=path, hint="Save it with 8 or 16 bits a channel.")
        _refuse_unfilled(int(deep.max()), path)
        return np.repeat((deep >> 8).astype(np.uint8)[..., None], 3, axis=2)
    is_deep = has_16_bits(picture)
    picture.info.pop("transparency", None)
    pixels = np.array(picture if picture.mode == "RGB" else picture.convert("RGB"))
    if is_deep and pixels.max() <= _BRIGHTEST_OF_12_BITS >> 8:
        _refuse_unfilled(int(deep_channels(opened)[..., :3].max()), path)
    return pixels


def _refuse_unfilled(brightest: int, path: Path) -> None:
    """Sensors put 8 to 12 bits in 16, and nothing in the file says how many."""
    if 0 < brightest <= _BRIGHTEST_OF_12_BITS:
        problem = f"has 16 bits a channel, but no value above {brightest:,}, so it would be read as black"
        hint = "Scale every image alike, to fill 0..65535 or to 8 bits: for 12-bit data, multiply by 16."
        raise InputError(problem, source=path, value=brightest, hint=hint)
