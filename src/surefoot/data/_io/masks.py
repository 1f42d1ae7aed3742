"""Reading the numbers or colours in a mask file, before they are given a meaning."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ImageFile

from surefoot.data._io.images import (
    OpenImage,
    deep_channels,
    has_16_bits,
    open_image,
    stored_layout,
    turn_upright,
)
from surefoot.errors import InputError

Colour = tuple[int, int, int]
MAX_VALUE = 65535
GREY = 0x010101  # times a grey level, its packed colour

_EXPORT_AGAIN = "Export the masks again as PNG. Converting these files will not bring the labels back."
_COMPRESSION = 259
_TIFF_JPEG = (6, 7)
# Pillow stretches 2-bit and 4-bit grey to fill 0..255.
_STRETCH = {"L;2": 85, "L;4": 17}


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
        return np.minimum(values, 255).astype(np.uint32) * GREY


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
        return RawMask(turn_upright(values, opened.orientation), palette)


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
    layout, greatest = stored_layout(picture), _greatest_level(picture)
    if has_16_bits(picture) and len(picture.getbands()) > 1:
        return deep_channels(opened)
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
            raise InputError(
                problem, source=path, hint="Save it with the labels in one channel and no alpha."
            )
    return values


def require_whole_numbers(values: np.ndarray, low: int, hint: str, path: Path | None = None) -> None:
    usable = (values >= low) & (values <= MAX_VALUE) & (values == np.floor(values))
    if not usable.all():
        row, column = map(int, np.unravel_index(usable.argmin(), values.shape))
        value = values[row, column].item()
        raise InputError(
            f"value {value} at row {row}, column {column} is not a whole number in {low}..{MAX_VALUE}",
            source=path,
            value=value,
            position=(row, column),
            hint=hint,
        )


def _pack(channels: np.ndarray) -> np.ndarray:
    red, green, blue = (channels[..., index].astype(np.uint32) for index in range(3))
    return red << 16 | green << 8 | blue
