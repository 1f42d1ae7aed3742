"""LAS and LAZ files, through laspy and a chunk at a time."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from surefoot.data._io.columns import AXES, CloudFile, Columns
from surefoot.data._io.records import CHUNK_BYTES, CUT_SHORT, read_at, size_of, wrong_count
from surefoot.errors import InputError

LAS_SUFFIXES = (".las", ".laz")
MAX_LAS_HEADER_BYTES = 2**26

_HEADER = struct.Struct("<4s92xII")  # The signature, where the points start, and how many VLRs there are.
_VLR_BYTES = 54
_EVLR = struct.Struct("<2x16sHQ32x")
_MOST_EVLRS = 2**16
_PROJECTION, _WKT, _GEO_KEYS = "LASF_Projection", 2112, 34735
_MODEL_KEY, _GEOGRAPHIC, _EPSG_KEY, _UNIT_KEY = 1024, 2, 3072, 3076  # GeoTIFF's
_UNITS = {9001: "metre", 9002: "foot", 9003: "US survey foot"}
_SCAN_ANGLE_DEGREES = 0.006  # Its unit from point format 6 on.


def open_las(path: Path) -> CloudFile:
    with open_reader(path) as reader:
        return CloudFile(reader.header.point_count, (_columns(points, path) for points in point_chunks(path)))


def crs_unit(path: Path) -> str | None:
    """That of x and y, as "metre", "foot", "US survey foot" or "degree". None if the file does not say."""
    import rasterio

    with open_reader(path) as reader:
        own = reader.header.vlrs.get_by_id(_PROJECTION)
        contents = {one.record_id: bytes(one.record_data_bytes()) for one in own}
        for user, number, start, size in extended_records(path, reader.header):
            if user == _PROJECTION:
                contents[number] = read_at(path, start, min(size, MAX_LAS_HEADER_BYTES))
    directory = contents.get(_GEO_KEYS, b"")
    rows = np.frombuffer(directory, "<u2", len(directory) // 8 * 4).reshape(-1, 4)[1:].tolist()
    keys = {key: value for key, elsewhere, _, value in rows if not elsewhere}
    wkt = contents.get(_WKT, b"").strip(b"\0").decode(errors="replace")
    with rasterio.Env():
        with suppress(ValueError):  # rasterio's, for a CRS that is missing or unknown.
            return (
                rasterio.CRS.from_wkt(wkt).units_factor[0].replace("Meter", "metre").replace("meter", "metre")
            )
        if keys.get(_MODEL_KEY) == _GEOGRAPHIC:
            return "degree"
        with suppress(ValueError):
            return (
                _UNITS.get(keys.get(_UNIT_KEY, 0))
                or rasterio.CRS.from_epsg(keys.get(_EPSG_KEY, 0)).linear_units
            )
    return None


def extended_records(path: Path, header: Any) -> Iterator[tuple[str, int, int, int]]:
    """The user, number, start and size of each EVLR. laspy would load them, and waveforms can be huge."""
    start, end = header.start_of_first_evlr, size_of(path)
    for _ in range(min(header.number_of_evlrs, _MOST_EVLRS)):
        user, number, size = _EVLR.unpack(read_at(path, start, _EVLR.size).ljust(_EVLR.size, b"\0"))
        if (start := start + _EVLR.size + size) > end:
            raise InputError(
                "does not hold the extended records that it declares", source=path, hint=CUT_SHORT
            )
        yield user.split(b"\0")[0].decode("latin-1"), number, start - size, size


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # laspy raises many kinds, and a panic in Rust is no `Exception`.
        problem = f"cannot be read as {path.suffix[1:].upper()}: {str(error)[:200]}"
        raise InputError(problem, source=path, hint=CUT_SHORT) from None


def open_reader(path: Path) -> Any:
    """laspy believes the sizes in a header, so they are first held against that of the file."""
    import laspy

    head, size = read_at(path, 0, _HEADER.size), size_of(path)
    signature, start, records = _HEADER.unpack(head.ljust(_HEADER.size, b"\0"))
    if signature != b"LASF":
        raise InputError(
            "is not a LAS file: it does not start with LASF" if head else "is empty", source=path
        )
    if start > MAX_LAS_HEADER_BYTES:
        problem = f"has a header larger than the limit of {MAX_LAS_HEADER_BYTES >> 20} MiB"
        raise InputError(problem, source=path, hint=CUT_SHORT)
    if not _HEADER.size + records * _VLR_BYTES <= start <= size:
        raise InputError("does not hold the header that it declares", source=path, hint=CUT_SHORT)
    with decoding(path):
        return laspy.open(path, read_evlrs=False)


def point_chunks(path: Path) -> Iterator[Any]:
    with open_reader(path) as reader:
        header = reader.header
        count, size = header.point_count, header.point_format.size
        if not (np.isfinite([header.scales, header.offsets]).all() and header.scales.all()):
            problem = f"has the scales {header.scales.tolist()} and offsets {header.offsets.tolist()}"
            raise InputError(f"{problem}, which give no coordinates", source=path, hint=CUT_SHORT)
        found = (size_of(path) - header.offset_to_point_data) // size
        if found < count and not header.are_points_compressed:
            raise wrong_count(found, count, path)
        step = CHUNK_BYTES // size + 1
        for _ in range(0, max(count, 1), step):
            with decoding(path):
                points = reader.read_points(step)
            yield points


def _columns(points: Any, path: Path) -> Columns:
    with decoding(path), np.errstate(all="ignore"):
        names = [*AXES, *list(points.point_format.dimension_names)[len(AXES) :]]
        fields = {name: np.asarray(points[name]) for name in names}
    if points.point_format.id >= 6:
        fields["scan_angle"] = fields["scan_angle"] * np.float32(_SCAN_ANGLE_DEGREES)
    cloud = Columns.of_fields(fields.items(), path)
    for axis in AXES:  # The standard counts these points as deleted.
        cloud[axis][fields["withheld"] != 0] = np.nan
    return cloud
