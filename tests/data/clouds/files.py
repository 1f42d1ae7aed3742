"""Small cloud files, as their usual writers make them."""

import io
import struct

import laspy
import lazrs
import numpy as np
from laspy.vlrs.vlrlist import VLRList

CORNER = np.array([724700.0, 5649400.0, 275.0])
WKT = (
    b'PROJCS["yard",GEOGCS["WGS 84",DATUM["WGS_1984",SPHEROID["WGS 84",6378137,298.257223563]],'
    b'PRIMEM["Greenwich",0],UNIT["degree",0.0174532925199433]],PROJECTION["Transverse_Mercator"],'
    b'UNIT["Foot_US",0.3048006096012192]]\0\0'
)


def survey(count=24, point_format=7, seed=0, side=20):
    """Every field holds noise, and the second point is withheld."""
    header, rng = laspy.LasHeader(point_format=point_format), np.random.default_rng(seed)
    header.scales, header.offsets = np.full(3, 0.001), CORNER
    header.add_extra_dim(laspy.ExtraBytesParams("Echo Width", "u2", scales=[0.5], offsets=[0]))
    header.vlrs.append(laspy.VLR("ours", 7, "kept", b"as it is\0\0"))
    noise = bytearray(rng.bytes(count * header.point_format.size))
    las = laspy.LasData(header, laspy.PackedPointRecord.from_buffer(noise, header.point_format))
    las.x, las.y, las.z = (CORNER + rng.uniform(0, [side, side, 3], (count, 3))).T
    las.withheld = np.arange(count) == 1
    if "gps_time" in header.point_format.dimension_names:
        las.gps_time = np.arange(count) / 8
    if header.version.minor == 4:
        las.evlrs = VLRList([laspy.VLR("LASF_Projection", 2112, record_data=WKT)])
    return las


def las_bytes(las, compress=False):
    las.write(file := io.BytesIO(), do_compress=compress, laz_backend=laspy.LazBackend.Lazrs)
    return file.getvalue()


def copc_bytes(las):
    """Of point format 7. The root has a third of the points, and a page of its own leads to the rest."""
    las.header.vlrs.insert(0, laspy.VLR("copc", 1, record_data=bytes(160)))
    las.evlrs, extra = VLRList(), las.point_format.num_extra_bytes
    plain = las_bytes(las, compress=True)
    fixed, record = (lazrs.LazVlr.new_for_compression(7, extra, varies) for varies in (False, True))
    start, file = struct.unpack_from("<I", plain, 96)[0], io.BytesIO()
    file.write(plain[:start].replace(fixed.record_data(), record.record_data()))
    compressor = lazrs.LasZipCompressor(file, record)
    compressor.compress_chunks([part.tobytes() for part in np.split(las.points.array, [len(las) // 3])])
    compressor.done()
    end = file.seek(0, 2)
    file.seek(start)
    (first, first_bytes), (second, second_bytes), *_ = lazrs.read_chunk_table(file, record)
    nodes = [(0, start + 8, first_bytes, first), (1, end + 124, 32, -1)]
    nodes.append((1, start + 8 + first_bytes, second_bytes, second))
    content = bytearray(file.getvalue()) + struct.pack("<2x16sHQ32x", b"copc", 1000, 96)
    content += b"".join(struct.pack("<i12xQii", *node) for node in nodes)
    struct.pack_into("<QI", content, 235, end, 1)
    struct.pack_into("<5dQQ", content, 429, *(CORNER + 32), 32, 1, end + 60, 64)
    return bytes(content)


def packed_pcd(kind, values, name="rgb"):
    header = f"FIELDS x y z {name}\nSIZE 4 4 4 4\nTYPE F F F {kind}\nPOINTS {len(values)}\nDATA ascii\n"
    return (header + "".join(f"1 2 3 {value}\n" for value in values)).encode()


SAMPLES = {
    "old.las": lambda: las_bytes(survey(point_format=3)),
    "new.las": lambda: las_bytes(survey()),
    "old.laz": lambda: las_bytes(survey(point_format=1), compress=True),
    "new.laz": lambda: las_bytes(survey(), compress=True),
    "tile.copc.laz": lambda: copc_bytes(survey()),
    "packed.pcd": lambda: packed_pcd("F", ["1.8377824e-38", "1.901e-39"]),
    "titled.csv": lambda: b"//X,Y,Z,Return Number\n1.5,2,3,1\n4,5,6.25,2\n",
    "leica.pts": lambda: b"2\n1.5 2 3 -80 10 20 30\n4 5 6.25 7 40 50 60\n",
}
