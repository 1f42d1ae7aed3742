"""Writing TIFF files as GDAL does."""

import warnings

import numpy as np
import rasterio


def write_tiff(path, pixels, *, palette=None, valid=None, **options):
    """`pixels` is `(H, W)` or `(H, W, bands)`."""
    bands = np.atleast_3d(pixels).transpose(2, 0, 1)
    count, height, width = bands.shape
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        warnings.catch_warnings(action="ignore"),
        rasterio.open(path, "w", "GTiff", width, height, count, dtype=bands.dtype, **options) as file,
    ):
        if palette:
            file.write_colormap(1, dict(enumerate(palette)))
        file.write(bands)
        if valid is not None:
            file.write_mask(valid)
    return path


def noise(bands, dtype, size=(24, 40), seed=0):
    low, high = {"u1": (1, 255), "u2": (1, 65535), "i2": (-9000, 9000)}.get(dtype, (-3, 3))
    return np.random.default_rng(seed).uniform(low, high, (*size, bands)).astype(dtype)
