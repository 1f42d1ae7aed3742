"""Reading images, and the numbers or colours in a mask before they are given a meaning."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile

from surefoot._files import user_path
from surefoot.data._io.folders import walk
from surefoot.data._io.text import LFS_POINTER, lfs_error, reading
from surefoot.errors import InputError

Colour = tuple[int, int, int]

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
MAX_PIXELS = 2**30
PAD_COLOUR = (124, 116, 104)  # the ImageNet mean, which normalizes to zero
MAX_VALUE = 65535  # in a mask

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_JPEG_END = b"\xff\xd9"
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_BRIGHTEST_OF_12_BITS = 4095
_REPLACE = "Copy or download it again, or remove it."
_TOO_LARGE = f"has more than the limit of {MAX_PIXELS:,} pixels"
_GREY = 0x010101  # times a grey level, its packed colour
_EXPORT_AGAIN = "Export the masks again as PNG. Converting these files will not bring the labels back."
_COMPRESSION = 259
_TIFF_JPEG = (6, 7)
# Pillow stretches 2-bit and 4-bit grey to fill 0..255.
_STRETCH = {"L;2": 85, "L;4": 17}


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
        return _turn_upright(_to_rgb(opened, path) if pixels is None else pixels, opened.orientation)


def verify_image(path: Path) -> ImageFacts:
    """Raise where `read_image` would, at a fraction of its cost."""
    with open_image(path) as opened:
        picture, _, orientation = opened
        width, height = picture.size
        if picture.format == "PNG" and not _has_16_bits(picture):
            picture.verify()  # every chunk has a checksum, so there is no need to inflate them
        else:
            picture.draft(None, (1, 1))
            _to_rgb(opened, path)
    return ImageFacts((width, height) if orientation >= 5 else (height, width), orientation)


@contextmanager
def open_image(path: Path) -> Iterator[OpenImage]:
    """Open a picture. Failures to decode it within the block become an `InputError` that names it."""
    with reading(path):
        file = Path(path).open("rb")  # noqa: SIM115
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


def _stored_layout(picture: ImageFile.ImageFile) -> str:
    """Pillow's name for the pixels as stored, such as "RGB;16B". It is lost once they are decoded."""
    layout = picture.tile[0].args if picture.tile else ""
    return str(layout[0] if isinstance(layout, tuple) and layout else layout)


def _has_16_bits(picture: ImageFile.ImageFile) -> bool:
    return ";16" in _stored_layout(picture) and picture.format in ("PNG", "TIFF")


def _deep_channels(opened: OpenImage) -> np.ndarray:
    """Several channels of 16 bits, as BGR or BGRA. Pillow keeps only their high bytes."""
    pixels = cv2.imdecode(np.frombuffer(opened.content(), np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise OSError("its 16-bit channels cannot be decoded")
    return pixels


def _turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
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
    is_deep = _has_16_bits(picture)
    picture.info.pop("transparency", None)
    pixels = np.array(picture if picture.mode == "RGB" else picture.convert("RGB"))
    if is_deep and pixels.max() <= _BRIGHTEST_OF_12_BITS >> 8:
        _refuse_unfilled(int(_deep_channels(opened)[..., :3].max()), path)
    return pixels


def _refuse_unfilled(brightest: int, path: Path) -> None:
    """Sensors put 8 to 12 bits in 16, and nothing in the file says how many."""
    if 0 < brightest <= _BRIGHTEST_OF_12_BITS:
        problem = f"has 16 bits a channel, but no value above {brightest:,}, so it would be read as black"
        hint = "Scale every image alike, to fill 0..65535 or to 8 bits: for 12-bit data, multiply by 16."
        raise InputError(problem, source=path, value=brightest, hint=hint)


@dataclass(frozen=True)
class RawMask:
    """`values` is (H, W): uint8 or uint16 numbers, or uint32 colours packed as 0xRRGGBB.

    `palette` holds the packed colour of each number, if the file has one.
    """

    values: np.ndarray
    palette: np.ndarray | None = None

    @property
    def is_colour(self) -> bool:
        return self.values.dtype == np.uint32

    def colours_of(self, values: np.ndarray) -> np.ndarray:
        """The packed colours that a viewer shows for `values`."""
        if self.is_colour:
            return values
        if self.palette is not None:
            return self.palette[values]
        return np.minimum(values, 255).astype(np.uint32) * _GREY


def read_mask(path: Path) -> RawMask:
    with open_image(path) as opened:
        picture = opened.picture
        _refuse_unsuitable(opened, path)
        values = _stored_pixels(opened, path)
        if values.ndim == 3:
            values = _merge_channels(values, path)
        elif values.dtype not in (np.uint8, np.uint16):
            hint = "Save class numbers from 0 up, with 255 for unlabelled pixels."
            require_whole_numbers(values, 0, hint, path)
            values = values.astype(np.uint16)
        palette = None
        if picture.mode in ("P", "PA"):
            colours = _pack(np.array(picture.getpalette() or [], np.uint8).reshape(-1, 3))
            palette = np.pad(colours, (0, 256 - len(colours)))
        return RawMask(_turn_upright(values, opened.orientation), palette)


def pack_colour(colour: Colour) -> int:
    return colour[0] << 16 | colour[1] << 8 | colour[2]


def unpack_colour(packed: int) -> Colour:
    return packed >> 16, packed >> 8 & 255, packed & 255


def _refuse_unsuitable(opened: OpenImage, path: Path) -> None:
    picture = opened.picture
    if picture.format in ("JPEG", "MPO") or getattr(picture, "tag_v2", {}).get(_COMPRESSION) in _TIFF_JPEG:
        raise InputError("is a JPEG, whose compression changes labels", source=path, hint=_EXPORT_AGAIN)
    if picture.format == "WEBP" and b"VP8L" not in opened.content():
        raise InputError("is a lossy WebP, whose compression changes labels", source=path, hint=_EXPORT_AGAIN)
    if picture.mode in ("CMYK", "LAB", "YCbCr"):
        raise InputError(f"is a {picture.mode} picture, not a mask", source=path, hint=_EXPORT_AGAIN)
    if getattr(picture, "is_animated", False):
        hint = "Save one mask per image, with a class number in each pixel."
        raise InputError("holds several pages or frames", source=path, hint=hint)


def _stored_pixels(opened: OpenImage, path: Path) -> np.ndarray:
    picture = opened.picture
    layout, greatest = _stored_layout(picture), _greatest_level(picture)
    if _has_16_bits(picture) and len(picture.getbands()) > 1:
        return _deep_channels(opened)
    pixels = np.asarray(picture)
    if picture.mode == "1":
        return (pixels.view(np.uint8) != 0).view(np.uint8)
    if greatest:
        if greatest > 255 and pixels.ndim == 3:
            raise InputError("holds 16-bit colours", source=path, hint="Save it with 8 bits a channel.")
        full = 255 if pixels.dtype == np.uint8 else MAX_VALUE
        return np.rint(np.arange(full + 1) * greatest / full).astype(pixels.dtype)[pixels]
    return pixels // _STRETCH[layout] if layout in _STRETCH else pixels


def _greatest_level(picture: ImageFile.ImageFile) -> int | None:
    """That in a PGM's or PPM's header, if Pillow will stretch the values by it."""
    arguments = picture.tile[0].args if picture.format == "PPM" else None
    return arguments[1] if isinstance(arguments, tuple) and len(arguments) == 2 else None


def _merge_channels(pixels: np.ndarray, path: Path) -> np.ndarray:
    has_alpha = pixels.shape[2] in (2, 4)
    channels = pixels[..., :-1] if has_alpha else pixels
    values = channels[..., 0]
    if not all(np.array_equal(values, channels[..., index]) for index in range(1, channels.shape[2])):
        if pixels.dtype != np.uint8:
            raise InputError("holds 16-bit colours", source=path, hint="Save it with 8 bits a channel.")
        values = _pack(channels)
    if has_alpha:
        solid = pixels[..., -1] == pixels[..., -1].max()
        if not solid.all() and np.isin(values[~solid], np.unique(values[solid])).any():
            problem = "has areas that differ only in transparency, so its labels may be in the alpha channel"
            hint = "Save it with the labels in one channel and no alpha."
            raise InputError(problem, source=path, hint=hint)
    return values


def require_whole_numbers(values: np.ndarray, low: int, hint: str, path: Path | None = None) -> None:
    usable = (values >= low) & (values <= MAX_VALUE) & (values == np.floor(values))
    if not usable.all():
        row, column = map(int, np.unravel_index(usable.argmin(), values.shape))
        value = values[row, column].item()
        problem = f"value {value} at row {row}, column {column} is not a whole number in {low}..{MAX_VALUE}"
        raise InputError(problem, source=path, value=value, position=(row, column), hint=hint)


def _pack(channels: np.ndarray) -> np.ndarray:
    red, green, blue = (channels[..., index].astype(np.uint32) for index in range(3))
    return red << 16 | green << 8 | blue
