"""Where an image lies on a map, as its header or the files beside it say."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Georeference:
    """One of `transform`, `gcps` and `rpcs` places the pixels as they are stored, with (0, 0) at a corner.

    Attributes:
        size: The height and width as stored.
        orientation: The EXIF turn that makes the image upright. GDAL, and so a map, makes none.
    """

    size: tuple[int, int]
    crs: Any = None
    transform: Any = None
    gcps: Any = None
    rpcs: Any = None
    orientation: int = 1

    @property
    def profile(self) -> dict[str, Any]:
        """For `rasterio.open`, to write a raster in the same place."""
        crs = self.crs if self.transform or self.gcps else None
        return {"crs": crs, "transform": self.transform, "gcps": self.gcps, "rpcs": self.rpcs}

    def as_stored(self, upright: np.ndarray) -> np.ndarray:
        """Of `(..., H, W)`."""
        pixels = upright[..., :: -1 if self._flips[1] else 1, :: -1 if self._flips[0] else 1]
        return pixels.swapaxes(-1, -2) if self.orientation >= 5 else pixels

    def on_map(self, points: np.ndarray) -> np.ndarray:
        """`(..., 2)` (x, y) in the upright image, in the coordinates of `crs`."""
        from rasterio.transform import xy

        if not points.size:
            return points
        is_swapped = self.orientation >= 5
        stored = np.where(self._flips, (self.size if is_swapped else self.size[::-1]) - points, points)
        columns, rows = stored.reshape(-1, 2).T[:: -1 if is_swapped else 1]
        model = self.transform or self.gcps or self.rpcs
        # With no model of the terrain, the best guess is the middle of the scene's heights.
        heights = np.full(len(rows), self.rpcs.height_off) if model is self.rpcs else None
        return np.stack(xy(model, rows, columns, heights, offset="ul"), -1).reshape(points.shape)

    @property
    def _flips(self) -> tuple[bool, bool]:
        return self.orientation in (2, 3, 6, 7), self.orientation in (3, 4, 7, 8)
