import io
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from surefoot import InputError
from surefoot.data import read_image
from surefoot.data._io.images import list_images, read_mask, verify_image
from tests.data.trees import exif, paletted, save, stripes

NOISE = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)


def png(width, height, bits, rows=b""):
    """A grey PNG in forms that Pillow will not write."""
    chunks = [b"IHDR" + struct.pack(">IIB4x", width, height, bits), b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = [
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    ("name", "picture", "expected"),
    [
        ("vue aérienne 東京.JPG", Image.new("RGB", (8, 4), (200, 100, 50)), (200, 100, 50)),
        ("grey.jpg", Image.new("L", (8, 4), 90), (90, 90, 90)),
        ("cmyk.jpg", Image.new("RGB", (8, 4), (200, 100, 50)).convert("CMYK"), (200, 100, 50)),
        ("alpha.png", Image.new("RGBA", (8, 4), (200, 100, 50, 9)), (200, 100, 50)),
        ("grey_alpha.png", Image.new("LA", (8, 4), (90, 9)), (90, 90, 90)),
        ("deep.png", stripes([90 * 257] * 8, np.uint16), (90, 90, 90)),
        ("deep.tif", stripes([90 * 257] * 8, np.uint16), (90, 90, 90)),
        ("palette.png", paletted([1] * 8, [(0, 0, 0), (200, 100, 50)]), (200, 100, 50)),
        ("bits.png", Image.new("1", (8, 4), 1), (255, 255, 255)),
    ],
)
def test_every_kind_of_image_reads_as_rgb(tmp_path, name, picture, expected):
    image = read_image(save(tmp_path / name, picture))
    assert (image.shape, image.dtype, image.flags.writeable) == ((4, 8, 3), np.uint8, True)
    assert np.abs(image - np.array(expected)).max() <= 2
    assert verify_image(tmp_path / name).size == (4, 8)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied(tmp_path, suffix, orientation):
    path = save(tmp_path / f"a.{suffix}", NOISE, exif=exif(orientation))
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes()))))
    assert np.abs(read_image(path).astype(int) - expected).mean() < 1
    assert verify_image(path).size == expected.shape[:2] == ((40, 24) if orientation >= 5 else (24, 40))


@pytest.mark.parametrize("reader", [read_image, verify_image])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.9])
def test_truncated_image_is_named(tmp_path, reader, suffix, kept):
    path = save(tmp_path / f"cut.{suffix}", NOISE)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=f"cut.{suffix}"):
        reader(path)


def test_missing_and_floating_point_images_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"gone\.png: cannot be read"):
        read_image(tmp_path / "gone.png")
    with pytest.raises(InputError, match="floating-point"):
        read_image(save(tmp_path / "a.tif", stripes([0.5], np.float32)))


def test_pixel_limit_admits_aerial_images_and_refuses_from_the_header(tmp_path):
    path = tmp_path / "huge.png"
    path.write_bytes(png(25_000, 25_040, 8))
    assert verify_image(path).size == (25_040, 25_000)
    path.write_bytes(png(90_000, 90_000, 8))
    with pytest.raises(InputError, match="limit"):
        read_image(path)


def test_listing_skips_litter_and_survives_a_link_loop(tmp_path):
    for name in ("b.JPG", "a.png", "._a.png", ".hidden.png", "Thumbs.db", "sub/c.png", "__MACOSX/d.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub/up").symlink_to(tmp_path)
    assert [path.name for path in list_images(tmp_path)] == ["a.png", "b.JPG"]
    assert [path.name for path in list_images(tmp_path, recursive=True)] == ["a.png", "b.JPG", "c.png"]


@pytest.mark.parametrize(
    ("name", "picture", "expected"),
    [
        ("grey.png", stripes([0, 3, 255]), [0, 3, 255]),
        ("palette.png", paletted([0, 2, 1], [(9, 9, 9), (255, 0, 0), (0, 255, 0)]), [0, 2, 1]),
        ("bits.png", stripes([0, 1, 1], bool), [0, 1, 1]),
        ("deep.png", stripes([0, 3, 300], np.uint16), [0, 3, 300]),
        ("equal.png", stripes([(0, 0, 0), (3, 3, 3)]), [0, 3]),
        ("alpha.png", stripes([(0, 0, 0, 0), (3, 3, 3, 255)]), [0, 3]),
        ("int.tif", stripes([0, 300], np.int32), [0, 300]),
        ("float.tif", stripes([0, 3], np.float32), [0, 3]),
        ("colour.png", stripes([(1, 2, 3), (4, 4, 4)]), [0x010203, 0x040404]),
    ],
)
def test_every_kind_of_mask_keeps_its_values(tmp_path, name, picture, expected):
    assert read_mask(save(tmp_path / name, picture)).values[0].tolist() == expected


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_mask_of_three_16_bit_channels_keeps_its_low_byte(tmp_path, suffix):
    cv2.imwrite(tmp_path / f"a.{suffix}", stripes([(1, 1, 1), (300, 300, 300)], np.uint16))
    assert read_mask(tmp_path / f"a.{suffix}").values[0].tolist() == [1, 300]


def test_two_bit_mask_is_not_stretched(tmp_path):
    (tmp_path / "a.png").write_bytes(png(4, 1, 2, bytes([0, 0b00_01_10_11])))
    assert read_mask(tmp_path / "a.png").values.tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("name", "picture", "options", "cause"),
    [
        ("a.jpg", stripes([0, 1]), {}, "JPEG"),
        ("renamed.png", stripes([0, 1]), {"format": "JPEG"}, "JPEG"),
        ("a.webp", stripes([0, 1]), {}, "lossy"),
        ("a.png", stripes([(0, 0, 0, 0), (0, 0, 0, 255)]), {}, "alpha"),
        ("a.tif", stripes([0, -2], np.int32), {}, "value -2 at row 0, column 1"),
        ("a.tif", stripes([0, 0.5], np.float32), {}, "value 0.5"),
        ("a.tif", stripes([0]), {"save_all": True, "append_images": [Image.new("L", (1, 4))]}, "pages"),
    ],
)
def test_ambiguous_mask_is_refused(tmp_path, name, picture, options, cause):
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read_mask(save(tmp_path / name, picture, **options))


def deep_picture(path, brightest, channels):
    cv2.imwrite(path, np.full((4, 8, channels), brightest, np.uint16))
    return path


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_a_16_bit_image_read_as_rgb_must_use_more_than_12_of_its_bits(tmp_path, suffix, channels):
    path = tmp_path / f"a.{suffix}"
    for brightest in (200, 4095):
        with pytest.raises(InputError, match=f"a.{suffix}: .*no value above {brightest:,}"):
            read_image(deep_picture(path, brightest, channels))
        assert read_image(path, bands="all").tolist() == [[[brightest] * channels] * 8] * 4
    assert [read_image(deep_picture(path, one, channels)).max() for one in (0, 4096, 65535)] == [0, 16, 255]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"P5 3 1 7\n\0\3\7", [0, 3, 7]),
        (b"P2 3 1 19\n0 3 19\n", [0, 3, 19]),
        (b"P2 3 1 255\n0 3 255\n", [0, 3, 255]),
        (b"P5 2 1 300\n\0\3\1\x2c", [3, 300]),
        (b"P6 1 1 7\n\3\3\3", [3]),
    ],
)
def test_a_pgm_mask_is_not_stretched_by_its_greatest_value(tmp_path, content, expected):
    (tmp_path / "a.pgm").write_bytes(content)
    assert read_mask(tmp_path / "a.pgm").values.tolist() == [expected]


def test_importing_leaves_pillows_limit_alone():
    script = (
        "from PIL import Image; limit = Image.MAX_IMAGE_PIXELS\n"
        "from surefoot.data import read_image\n"
        "assert Image.MAX_IMAGE_PIXELS == limit"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("limit", [10, 10**6, None])
def test_pillows_limit_neither_stops_a_read_nor_is_changed_by_it(tmp_path, monkeypatch, limit):
    paths = [save(tmp_path / f"a.{kind}", np.zeros((40, 40, 3), np.uint8)) for kind in ("png", "tif", "jpg")]
    (tmp_path / "bad.png").write_bytes(b"<html>")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    with ThreadPoolExecutor(4) as pool:
        assert {image.shape for image in pool.map(read_image, paths * 40)} == {(40, 40, 3)}
    with pytest.raises(InputError, match="not a readable image"):
        read_image(str(tmp_path / "bad.png"))
    assert limit == Image.MAX_IMAGE_PIXELS
