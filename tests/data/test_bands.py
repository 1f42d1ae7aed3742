import os

import cv2
import numpy as np
import pytest
from PIL import Image

from surefoot import InputError
from surefoot.data import Sample, open_dataset, read_image
from surefoot.data._io.images import read_mask, verify_image
from surefoot.data._io.rasters import Raster
from surefoot.data.transforms import ColorJitter, RandomRotatedCrop, RandomScaledCrop
from tests.data.rasters import noise, write_tiff
from tests.data.trees import save

pytestmark = pytest.mark.filterwarnings("error")

TILED = {"tiled": True, "blockxsize": 16, "blockysize": 16}
LEFT = np.arange(40) < np.full((24, 1), 10)


def every_band(path):
    return read_image(path, bands="all")


@pytest.mark.parametrize(
    ("bands", "dtype", "options"),
    [
        (3, "u2", {"interleave": "band", "photometric": "RGB"}),
        (3, "u1", {"interleave": "band", "photometric": "MINISBLACK", "compress": "lzw"}),
        (4, "u1", {}),  # GDAL tags the fourth as alpha.
        (4, "u1", {"photometric": "RGB", "alpha": "unspecified"}),
        (2, "u1", {"compress": "packbits"}),
        (13, "u2", {**TILED, "compress": "zstd", "bigtiff": "yes", "endianness": "big"}),
        (6, "i2", {"compress": "deflate", "predictor": 2}),
        (1, "f4", {"compress": "lerc"}),
        (2, "f8", {**TILED, "interleave": "band", "compress": "lzma"}),
    ],
)
def test_a_tiff_keeps_its_values_whole_and_by_window(tmp_path, bands, dtype, options):
    path = write_tiff(tmp_path / "a b#1.tif", pixels := noise(bands, dtype), **options)
    assert every_band(path).dtype == dtype and np.array_equal(every_band(path), pixels)
    assert np.array_equal(Raster(path).read(slice(5, 21), slice(30, 99)), pixels[5:21, 30:])


def test_pages_are_bands_and_a_palette_is_its_colours(tmp_path):
    first, *others = map(Image.fromarray, (pixels := noise(5, "u2")).transpose(2, 0, 1))
    first.save(tmp_path / "pages.tif", save_all=True, append_images=others)
    assert np.array_equal(every_band(tmp_path / "pages.tif"), pixels)
    first, *others = map(Image.fromarray, pixels := noise(5, "u2", (33, 34)))
    first.save(tmp_path / "rows.tif", save_all=True, append_images=others)
    assert np.array_equal(every_band(tmp_path / "rows.tif"), pixels)
    first, *others = map(Image.fromarray, pixels := noise(40, "u2", (33, 33)))
    first.save(tmp_path / "cube.tif", save_all=True, append_images=others)
    assert np.array_equal(every_band(tmp_path / "cube.tif"), pixels)
    path = write_tiff(tmp_path / "a.tif", LEFT.astype("u1"), palette=[(9, 8, 7), (200, 100, 50)])
    assert every_band(path)[0, 9:11].tolist() == [[200, 100, 50], [9, 8, 7]]
    assert read_mask(path).values[0, 9:11].tolist() == [1, 0]


@pytest.mark.parametrize("bands", [1, 3])
def test_a_16_bit_png_keeps_its_values(tmp_path, bands):
    cv2.imwrite(tmp_path / "a.png", (pixels := noise(bands, "u2"))[..., ::-1])
    assert np.array_equal(every_band(tmp_path / "a.png"), pixels)


@pytest.mark.parametrize(("bands", "greatest"), [(1, 16383), (3, 16383), (3, 65535)])
def test_a_16_bit_ppm_keeps_its_values_but_is_stretched_for_earlier_runs(tmp_path, bands, greatest):
    pixels, path = noise(bands, "u2") >> 2, tmp_path / "a.ppm"
    path.write_bytes(f"P{5 + bands // 3} 40 24 {greatest}\n".encode() + pixels.astype(">u2").tobytes())
    assert np.array_equal(every_band(path), pixels) and verify_image(path)[2:4] == (bands, "uint16")
    assert np.abs(read_image(path) - pixels / greatest * 255).max() < 1.1


def test_signed_bytes_keep_their_sign_but_not_for_earlier_runs(tmp_path):
    path = write_tiff(tmp_path / "a.tif", pixels := noise(1, "i1"))
    assert np.array_equal(every_band(path), pixels) and (read_image(path) == pixels.view("u1")).all()


@pytest.mark.parametrize("mark", ["nodata", "zero", "alpha", "mask", "lowest"])
def test_missing_pixels_are_nan(tmp_path, mark):
    pixels = noise(3, "f4" if mark in ("nodata", "lowest") else "u2")
    pixels[0, -1, 0] = 0  # One band of a pixel that is there.
    stored, options = pixels.copy(), {"valid": ~LEFT}
    if mark == "alpha":
        stored, options = (
            np.dstack([pixels, ~LEFT * np.uint16(65535)]),
            {"photometric": "RGB", "alpha": "yes"},
        )
    elif mark != "mask":
        stored[LEFT] = {"nodata": -9999, "zero": 0, "lowest": np.finfo("f4").min}[mark]
        options = {"nodata": {"nodata": -9999, "zero": 0, "lowest": -3.4e38}[mark]}
    image = every_band(write_tiff(tmp_path / "a.tif", stored, **options))
    assert np.isnan(image[LEFT]).all() and np.array_equal(image[~LEFT], pixels[~LEFT])


@pytest.mark.parametrize(
    ("dtype", "value", "nodata", "expected"),
    [("i2", -1, None, 65535), ("f4", -9999, -9999, 65535), ("f4", np.nan, None, 65535), ("u1", 0, 0, 0)],
)
def test_a_masks_nodata_is_unlabelled_unless_it_could_be_a_class(tmp_path, dtype, value, nodata, expected):
    path = write_tiff(
        tmp_path / "a.tif", np.where(LEFT, value, 3).astype(dtype), nodata=nodata, compress="zstd"
    )
    assert read_mask(path).values[0, 9:11].tolist() == [expected, 3]


def test_a_colour_mask_from_opencv_may_have_a_clear_background(tmp_path):
    cv2.imwrite(tmp_path / "a.tif", LEFT[..., None] * np.array([1, 2, 3, 255], "u1"))
    assert read_mask(tmp_path / "a.tif").values[0, 9:11].tolist() == [0x030201, 0]


def test_rgb_is_never_a_silent_loss(tmp_path):
    planar = write_tiff(tmp_path / "a.tif", pixels := noise(3, "u2"), interleave="band", photometric="RGB")
    assert np.array_equal(read_image(planar), pixels >> 8)
    with pytest.warns(UserWarning, match="4 bands of uint8 are read as RGB, from only the first 3"):
        assert read_image(write_tiff(tmp_path / "b.tif", noise(4, "u1"))).shape == (24, 40, 3)
    with pytest.raises(InputError, match=r"(?s)7,720 to 7,880, so it would be one grey.*bands=\"all\""):
        read_image(save(tmp_path / "c.png", np.where(LEFT, 7880, 7720).astype("u2")))
    with pytest.raises(InputError, match="has 6 bands of uint16, and does not say which are RGB"):
        read_image(write_tiff(tmp_path / "d.tif", noise(6, "u2")))
    with pytest.raises(InputError, match="complex"):
        every_band(write_tiff(tmp_path / "e.tif", noise(1, "c8")))


def test_no_other_file_is_read(tmp_path):
    path = write_tiff(tmp_path / os.fsdecode(b"a.tif"), noise(2, "u2"))
    band = '<PAMRasterBand band="1"><NoDataValue>7</NoDataValue></PAMRasterBand>'
    (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    (tmp_path / "a.tfw").write_text("1\n0\n0\n-1\n5\n5\n")
    assert (Raster(path).nodata, Raster(path).georeference()) == (None, {})
    (tmp_path / "b.tif").write_text('<VRTDataset rasterXSize="1" rasterYSize="1"/>')
    with pytest.raises(InputError, match="not a readable image"):
        every_band(tmp_path / "b.tif")
    with Raster(path)._opened() as file:
        assert file.files == [str(path)]
    item = '<GDALMetadata><Item name="OVERVIEW_FILE" domain="OVERVIEWS">a.tif</Item></GDALMetadata>'
    with pytest.raises(InputError, match="refers to another file"):
        every_band(save(tmp_path / "c.tif", noise(3, "u1"), tiffinfo={42112: item}))


def report_of(root, images, suffix="tif"):
    for number, pixels in enumerate(images):
        path = root / f"images/train/{number}.{suffix}"
        (write_tiff if suffix == "tif" else save)(path, pixels)
        save(root / f"masks/train/{number}.png", LEFT.astype("u1"))
    (root / "classes.txt").write_text("land\nwater\n")
    return open_dataset(root).report


def test_the_check_says_the_bands(tmp_path):
    empty = np.zeros((24, 40, 4), "u1")
    report = report_of(tmp_path / "a", [noise(4, "u1"), empty])
    assert (report.bands, report.dtype, report.findings) == (4, "uint8", ())
    assert report.summary() == "2 train images, typically 40x24, 4 bands of uint8"
    report = report_of(tmp_path / "b", [np.dstack([noise(3, "u1"), ~LEFT[:, ::-1] * np.uint8(255)]), empty])
    assert (report.bands, report.findings) == (3, ())
    (warning,) = report_of(tmp_path / "c", [noise(5, "u2"), noise(5, "i2"), noise(4, "u2")]).warnings
    assert (warning.file.name, warning.problem[:34]) == ("2.tif", "is 4 bands of uint16, but 2 of the")
    (warning,) = report_of(tmp_path / "d", [noise(4, "u1")], "png").warnings
    assert "alpha channel varies as a band would" in warning.problem and "bands=[1, 2, 3, 4]" in warning.hint
    with pytest.raises(InputError, match=r"2\.tif: is 3 bands of float32, but must be uint8, as 2 of"):
        report_of(tmp_path / "e", [noise(3, "u1"), noise(3, "u1", seed=1), noise(3, "f4")])


@pytest.mark.parametrize(
    ("suffix", "inside", "said"),
    [("tif", 20, "varies as a band"), ("png", 20, "varies as a band"), ("tif", 0, "the masks have water")],
)
def test_a_mostly_opaque_fourth_band_is_not_lost_in_silence(tmp_path, suffix, inside, said):
    image = np.dstack([noise(3, "u1"), np.where(LEFT, inside, 255).astype("u1")])
    assert said in report_of(tmp_path, [image], suffix).warnings[0].problem


@pytest.mark.parametrize("bands", [1, 2, 6])
@pytest.mark.parametrize("factor", [0.3, 1.5])
def test_transforms_move_every_band_alike(bands, factor):
    ramp = np.add.outer(np.arange(40), 3 * np.arange(56))
    image = (ramp[..., None] + 1000 * np.arange(bands)).astype("u2")
    sample = Sample(image, np.ones((40, 56), "u1"), boxes=[[28, 20, 12, 8, 0]], labels=[0])
    scaled = RandomScaledCrop((32, 32), scale=(factor, factor))
    turned = RandomRotatedCrop((32, 32), scale=(factor, factor), rotate_probability=1)
    for transform in scaled, turned:
        made, grey = (
            transform(sample.replace(image=one), np.random.default_rng(1))
            for one in (image, ramp.astype("u1"))
        )
        inside = ~np.isnan(made.image[..., 0])
        assert made.image.shape == (32, 32, bands) and inside.sum() > 100
        assert np.abs(made.image - 1000 * np.arange(bands) - grey.image[..., :1])[inside].max() < 2
    jittered = ColorJitter(0.4)(sample, np.random.default_rng(0)).image
    assert np.corrcoef(jittered[..., -1].ravel(), ramp.ravel())[0, 1] > 0.999
    assert 0 < abs(jittered[..., -1].mean() - image[..., -1].mean()) < 0.4 * ramp.std()
