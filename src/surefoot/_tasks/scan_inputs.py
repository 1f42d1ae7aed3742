"""What a LiDAR detector is given: which columns, on what scale, and about which origin."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from surefoot._tasks.inputs import given_array
from surefoot.data._cloud_checks import Note, pooled
from surefoot.data._io.columns import AXES, Columns, column_names
from surefoot.data._lidar.dataset import Frame
from surefoot.data._lidar.scans import INTENSITY, TIME_LAG, Reading, centre_of, notes_on_scan, shifted
from surefoot.data._points.features import columns_of, feature_names
from surefoot.data._samples import checked_points, naming
from surefoot.errors import InputError
from surefoot.structures import Detections

_MOST_UNSCALED_INTENSITY = 256
_AS_GIVEN = (INTENSITY,), (INTENSITY, TIME_LAG)


class Scan(NamedTuple):
    """
    Attributes:
        frame: None for an array.
        points: `(P, 3 + features)` float32, about `origin`, which is float64.
        notes: What its file left open or has lost.
    """

    frame: Any
    points: np.ndarray
    origin: np.ndarray
    notes: Sequence[Note] = ()

    def local(self, found: Detections) -> Detections:
        """From the cloud's coordinates to those of `points`."""
        return found._replace(boxes=torch.from_numpy(shifted(found.boxes.numpy(), self.origin)))


class ScanInputs:
    """Of a run.

    Attributes:
        is_shifted: Whether it has an origin of its own. Boxes are then given in float64.
        mean: What is subtracted from each column, and `std` what then divides it.
    """

    def __init__(self, settings: Any, description: Mapping[str, Any]) -> None:
        columns = column_names(settings.columns) if settings.columns else None
        features = feature_columns(settings.features)
        self.reading = Reading(columns, features, settings.fov_only is not False, settings.sweeps)
        self.origin = (0, 0, 0) if settings.origin == "auto" else settings.origin
        self.is_shifted = self.origin == "centre" or any(self.origin)
        scales = description.get("feature_scales", {})
        pairs = [scales.get(name, (0, 1)) for name in (*AXES, *self.reading.features)]
        self.mean, self.std = np.array(pairs, np.float32).T

    def of_frame(self, frame: Frame) -> Scan:
        cloud = frame.cloud()
        notes = notes_on_scan(cloud, None if frame.read else frame.source)
        return self._scan(frame, frame.points_in(cloud), notes)

    def of_array(self, sample: object) -> Scan:
        """It has the run's `columns`, or else x, y, z and the features. A lone intensity is optional,
        and so is a time lag that comes last.
        """
        own = (*AXES, *self.reading.features)
        forms = [self.reading.columns, own, AXES if own[3:] == (INTENSITY,) else None]
        if own[-1] == TIME_LAG:
            forms.append(own[:-1])
        if not own[3:]:
            forms.append((*AXES, INTENSITY))
        by_width = {len(form): form for form in reversed(forms) if form}
        described = ", or ".join(" ".join(by_width[width]) for width in sorted(by_width))
        with naming("predict"):
            table = checked_points(given_array(sample, "points"), sorted(by_width), described)
        is_own = table.dtype == np.float32 and by_width[table.shape[1]] == own
        if is_own and own[3:] in _AS_GIVEN and np.isfinite(table[:, 4:]).all():
            return self._scan(None, table)  # Columns give the same, but take longer than the network.
        cloud = Columns.of_table(table, by_width[table.shape[1]], "predict")
        return self._scan(None, self.reading.points(cloud, "predict"))

    def _scan(self, frame: Frame | None, points: np.ndarray, notes: Sequence[Note] = ()) -> Scan:
        origin = centre_of(points) if self.origin == "centre" else np.array(self.origin, np.float64)
        return Scan(frame, shifted(points, origin), origin, notes)

    def scaled(self, points: np.ndarray) -> np.ndarray:
        return (points - self.mean) / self.std if self.mean.any() or (self.std != 1).any() else points

    def restored(self, found: Detections, scan: Scan) -> Detections:
        """In the cloud's coordinates."""
        if not self.is_shifted:
            return found
        shift = np.pad(scan.origin, (0, found.boxes.shape[1] - 3))
        return found._replace(boxes=found.boxes.double() + torch.from_numpy(shift))

    def most_intensity(self, points: np.ndarray) -> float:
        if INTENSITY not in self.reading.features:
            return 0.0
        values = points[:, 3 + self.reading.features.index(INTENSITY)]
        most = float(values.max(initial=0))
        return most if np.isfinite(most) else float(np.nan_to_num(values, posinf=0).max(initial=0))


def feature_columns(features: str | Sequence[str] | None) -> tuple[str, ...]:
    """The columns that the setting stands for, in its order."""
    return (INTENSITY,) if features == "auto" else tuple(columns_of(feature_names(features or ())))


def feature_scales(frames: Sequence[Frame], features: Sequence[str]) -> dict[str, list[float]]:
    """The mean and deviation of each. As is usual, a time lag and an 8-bit intensity stay as they are."""
    scans, scales = [frame.facts for frame in frames if frame.facts and frame.facts.used], {}
    for name in (name for name in features if scans and name != TIME_LAG):
        if name != INTENSITY or max(scan.max_intensity for scan in scans) > _MOST_UNSCALED_INTENSITY:
            parts = [scan.columns.get(name, (0, 0)) for scan in scans]
            mean, deviation = pooled(parts, [scan.finite for scan in scans])
            step, within = np.spacing(np.float32(abs(mean))), np.median(parts, axis=0)[1]
            if 1e-4 * step < within < step:
                problem = f"{name} is about {mean:.3g}, where float32 rounds away how it varies within a scan"
                hint = "Store it with an offset taken off, such as the time at which each scan began."
                raise InputError(problem, argument="features", hint=hint)
            scales[name] = [mean, float(np.float32(deviation)) or 1.0]
    return scales
