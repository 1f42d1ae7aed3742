"""Reading TIFF files by window, with any bands and their place on the map.

GDAL is given one local file and its TIFF driver. It looks at no file beside it, since one of those could
send it anywhere.
"""

import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from surefoot.data._io.text import reading
from surefoot.errors import InputError

MAX_BANDS = 512
MAX_RASTER_PIXELS = 2**36
MAX_BYTES = 2**32  # in one read
ALL = slice(None)
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_OPTIONS = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_PAM_ENABLED": "NO"}
_VALUES_A_STRIP = 2**24
_PROBE_SIDE, _PROBES_PER_AXIS = 256, 3
_MOST_TAGS, _SHORT = 4096, 3
_WIDEST_ROW_PAGE = 32


def is_tiff(path: Path) -> bool:
    with reading(path), path.open("rb", buffering=0) as file:
        return file.read(4) in TIFF_STARTS


def gdal_name(file: BinaryIO) -> str:
    """Of an open file. GDAL takes only UTF-8, and takes some names for addresses."""
    name = str(Path(file.name).absolute())
    is_plain = name.encode(errors="replace").decode() == name and not name.startswith("/vsi")
    return name if is_plain else f"/dev/fd/{file.fileno()}"


def short_tags(path: Path) -> dict[int, int]:
    """The first page's tags that hold one small number. GDAL keeps some, such as the rotation, to itself."""
    with reading(path), path.open("rb") as file:
        start = file.read(16).ljust(16, b"\0")
        order, is_big = "<" if start[:2] == b"II" else ">", b"+" in start[2:4]
        forms = ("8xQ", "Q", "HHQH6x") if is_big else ("4xI", "H", "HHIH2x")
        offset, count, entry = (struct.Struct(order + form) for form in forms)
        file.seek(min(offset.unpack_from(start)[0], os.fstat(file.fileno()).st_size))
        (entries,) = count.unpack(file.read(count.size).ljust(count.size, b"\0"))
        table = file.read(min(entries, _MOST_TAGS) * entry.size)
    rows = entry.iter_unpack(table[: len(table) - len(table) % entry.size])
    return {tag: value for tag, kind, values, value in rows if (kind, values) == (_SHORT, 1)}


def is_transparency(values: np.ndarray) -> bool:
    """Whether a channel is mostly opaque or clear. Near infrared is often tagged as alpha, and is neither."""
    shown = values[values != 0]
    if not shown.size or values.min() == values.max():
        return True
    return shown.max() in (255, 65535) and bool((shown == shown.max()).mean() > 0.5)


class Raster:
    """A TIFF's header. Each read opens the file afresh, so threads and processes can share this.

    Attributes:
        size: The (height, width) as stored.
        channels: How many `read` gives. Pages of one size and one channel count as channels.
        dtype: Theirs.
        is_stacked: Whether they are pages.
        alpha: Whether the last is tagged as transparency.
        nodata: The value that marks missing pixels, if any.
        has_mask: Whether the file has a mask of valid pixels, which `valid` reads.
        palette: The `(N, 3)` colours of its values, if they are indices.
        block: The (height, width) of the pieces in which it is stored.
        compression: GDAL's name for it, or "".
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            if "complex" in file.dtypes[0]:
                hint = "Save their amplitude, or their real and imaginary parts as two bands."
                raise InputError("holds complex numbers", source=path, hint=hint)
            self.size: tuple[int, int] = file.shape
            self.channels: int = file.count
            self.dtype = np.dtype(file.dtypes[0])
            self.nodata: float | None = file.nodata
            self.block: tuple[int, int] = file.block_shapes[0]
            self.compression: str = file.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION", "")
            kinds = [kind.name for kind in file.colorinterp]
            self.alpha = file.count > 1 and kinds[-1] == "alpha"
            self.has_mask = [flag.name for flag in file.mask_flag_enums[0]] == ["per_dataset"]
            self.palette: np.ndarray | None = None
            if kinds[0] == "palette":
                self.palette = np.array([colour[:3] for colour in file.colormap(1).values()], np.uint8)
            pages = file.tags(ns="SUBDATASETS")
        # Each is described as "Page 1 (64P x 48L x 1B)", and named as "GTIFF_DIR:1:path".
        shapes = {key[:-4]: text.partition("(")[2] for key, text in pages.items() if key.endswith("DESC")}
        first = shapes.get("SUBDATASET_1_")
        self.pages = sorted(int(pages[f"{key}NAME"].split(":")[1]) for key in shapes if shapes[key] == first)
        self.is_stacked = len(self.pages) > 1 and self.channels == 1 and self.palette is None
        # tifffile saves an array of (height, width, bands) as a page for each row. Many bands show only
        # in a square image.
        count, (tall, wide) = len(self.pages), self.size
        has_few_bands = wide <= _WIDEST_ROW_PAGE < min(count, tall)
        self._by_row = self.is_stacked and (has_few_bands or _WIDEST_ROW_PAGE < count == tall != wide)
        if self._by_row:
            self.size, self.channels = (count, tall), wide
        elif self.is_stacked:
            self.channels = count
        if self.size[0] * self.size[1] > MAX_RASTER_PIXELS:
            problem = f"has more than the limit of {MAX_RASTER_PIXELS:,} pixels"
            raise InputError(problem, source=path, hint="Cut it into tiles.")
        if self.channels > MAX_BANDS:
            problem = f"has {self.channels:,} bands, more than the limit of {MAX_BANDS}"
            raise InputError(problem, source=path, hint="Save only those that you need.")

    def georeference(self) -> dict[str, Any]:
        """Those of `crs`, `transform`, `gcps` and `rpcs` that it has, as `rasterio.open` takes them."""
        with self._opened(georeferenced=True) as file:
            points, crs = file.gcps
            transform = None if file.transform.is_identity else file.transform
            found = {"crs": file.crs or crs, "transform": transform, "gcps": points, "rpcs": file.rpcs}
        return {name: value for name, value in found.items() if value}

    def read(self, rows: slice = ALL, columns: slice = ALL) -> np.ndarray:
        """`(h, w, channels)` as stored. Slices past the edge are cut, as an array's are."""
        window = (top, bottom), (left, right) = self._window(rows, columns)
        if (bottom - top) * (right - left) * self.channels * self.dtype.itemsize > MAX_BYTES:
            problem = f"has more than the limit of {MAX_BYTES:,} bytes that are read at once"
            raise InputError(problem, source=self.path, hint="Cut it into tiles.")
        pixels = np.empty((bottom - top, right - left, self.channels), self.dtype)
        if not pixels.size:
            return pixels
        if self._by_row:
            for row, page in zip(pixels, self.pages[top:bottom], strict=True):
                with self._opened(page) as file:
                    file.read(1, out=row, window=((left, right), (0, self.channels)))
        elif self.is_stacked:
            for channel, page in enumerate(self.pages):
                with self._opened(page) as file:
                    if file.dtypes[0] != self.dtype:
                        raise InputError(f"has pages of {self.dtype} and {file.dtypes[0]}", source=self.path)
                    pixels[..., channel] = file.read(1, window=window)
        else:
            with self._opened() as file:
                file.read(out=pixels.transpose(2, 0, 1), window=window)
        return pixels

    def valid(self, rows: slice = ALL, columns: slice = ALL) -> np.ndarray:
        """`(h, w)` bool, of a file that `has_mask`."""
        with self._opened() as file:
            return file.read_masks(1, window=self._window(rows, columns)) != 0

    def strips(self) -> list[slice]:
        """Rows that cover it, in whole blocks and a few megabytes at a time."""
        step = max(1, _VALUES_A_STRIP // (self.size[1] * self.channels * self.block[0])) * self.block[0]
        return [slice(top, top + step) for top in range(0, self.size[0], step)]

    def _window(self, rows: slice, columns: slice) -> tuple[tuple[int, int], ...]:
        spans = (span.indices(side) for span, side in zip((rows, columns), self.size, strict=True))
        return tuple((start, max(start, stop)) for start, stop, _ in spans)

    @contextmanager
    def _opened(self, page: int = 0, *, georeferenced: bool = False) -> Iterator[Any]:
        import rasterio
        from rasterio._err import CPLE_BaseError
        from rasterio.errors import NotGeoreferencedWarning, RasterioError

        # Only for this module's calls. `catch_warnings` is not safe on threads.
        if not any(getattr(one[3], "pattern", None) == __name__ for one in warnings.filters[:1]):
            warnings.filterwarnings("ignore", category=NotGeoreferencedWarning, module=__name__)
        with reading(self.path):
            held = self.path.open("rb")
        name = f"GTIFF_DIR:{page}:" * bool(page) + gdal_name(held)
        sources = "INTERNAL" if georeferenced else "NONE"
        try:
            with (
                held,
                rasterio.Env(**_OPTIONS, GDAL_GEOREF_SOURCES=sources),
                rasterio.DatasetReader(name, driver="GTiff") as file,
            ):
                if file.get_tag_item("OVERVIEW_FILE", "OVERVIEWS"):
                    hint = "Save it again without the OVERVIEW_FILE item in its metadata."
                    raise InputError("refers to another file for its overviews", source=self.path, hint=hint)
                yield file
        except InputError:
            raise
        except (RasterioError, CPLE_BaseError, ValueError) as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            problem = f"is truncated or damaged ({str(cause).replace(name, self.path.name)})"
            raise InputError(problem, source=self.path, hint="Copy or download it again.") from error


def probes(size: tuple[int, ...]) -> list[tuple[slice, slice]]:
    """Windows spread over an image of this (height, width). A small one is one window."""

    def spans(side: int) -> list[slice]:
        if side <= _PROBE_SIDE * _PROBES_PER_AXIS:
            return [ALL]
        middles = (side * (2 * n + 1) // (2 * _PROBES_PER_AXIS) for n in range(_PROBES_PER_AXIS))
        return [slice(middle - _PROBE_SIDE // 2, middle + _PROBE_SIDE // 2) for middle in middles]

    return [(rows, columns) for rows in spans(size[0]) for columns in spans(size[1])]
