"""Reading a scene's points, their attributes and their labels."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot.data._io.clouds.files import intensity_of, read_bytes, read_properties
from surefoot.data._io.clouds.npy import load_array
from surefoot.data._io.clouds.records import Properties
from surefoot.data._report import first_few
from surefoot.data.points.scenes import Scene
from surefoot.errors import InputError

ATTRIBUTE_WIDTHS = {"intensity": 1, "colour": 3}

_LABELS = ("semantic", "semanticid", "label", "labels", "class", "classification")
_COLOURS = (("red", "green", "blue"), ("r", "g", "b"))
_CLASS_BITS = 0xFFFF  # The rest of a .label value is the instance.


class Cloud(NamedTuple):
    """`(P, 3)` points as precise as they were stored, some perhaps not finite, and all their properties."""

    points: np.ndarray
    properties: Properties

    def attributes(self) -> dict[str, np.ndarray]:
        """Those of `ATTRIBUTE_WIDTHS` that it has, as `(P, width)` float32 of the order of 1."""
        found = {}
        if (intensity := intensity_of(self.properties)) is not None:
            found["intensity"] = np.log1p(_tame(intensity))[:, None]
        for names in _COLOURS:
            if all(name in self.properties and self.properties[name].ndim == 1 for name in names):
                colours = _tame(np.column_stack([self.properties[name] for name in names]))
                fraction = self.properties[names[0]].dtype.kind == "f" and colours.max(initial=0) <= 1
                found["colour"] = colours / (
                    1 if fraction else 255 if colours.max(initial=0) < 256 else 65535
                )
        return found


def read_cloud(path: Path) -> Cloud:
    properties = read_properties(path)
    points = np.column_stack([properties[axis] for axis in "xyz"])
    return Cloud(points.astype(np.result_type(points, np.float32), copy=False), properties)


def stored_labels(scene: Scene, cloud: Cloud) -> np.ndarray:
    """Each point's value, as int64."""
    if scene.labels is None:
        return _whole_numbers(_label_property(scene.cloud, cloud.properties), scene.cloud)
    values = _label_file(scene.labels)
    if len(values) != len(cloud.points):
        problem = f"has {len(values):,} labels, but {scene.cloud.name} has {len(cloud.points):,} points"
        hint = "They must be in step. One of the two was cropped, cut short or comes from another frame."
        raise InputError(problem, source=scene.labels, hint=hint)
    return _whole_numbers(values, scene.labels)


def has_labels(scene: Scene) -> bool:
    return bool(scene.labels or _label_names(read_properties(scene.cloud)))


def _label_names(properties: Properties) -> list[str]:
    return [name for label in _LABELS for name in (label, f"scalar_{label}") if name in properties]


def _label_property(path: Path, properties: Properties) -> np.ndarray:
    names = _label_names(properties)
    if len(names) > 1:
        problem = f"has several properties that could be its labels: {first_few(names)}"
        raise InputError(problem, source=path, hint="Keep one of them, or rename the others.")
    if not names or properties[names[0]].ndim != 1:
        problem = f"has no labels: its points have {first_few(list(properties), 12)}"
        hint = f"Name their property 'label' or 'semantic', or save them as labels/{path.stem}.npy."
        raise InputError(problem, source=path, hint=hint)
    return properties[names[0]]


def _label_file(path: Path) -> np.ndarray:
    content = read_bytes(path)
    if path.suffix.lower() == ".npy":
        values = load_array(content, path, "Save an array with a whole number for each point.")
        if values.dtype.kind not in "fiub" or values.shape[1:] not in ((), (1,)) or not values.ndim:
            raise InputError(
                f"holds {values.dtype} of shape {values.shape}, not a label a point", source=path
            )
        return values.reshape(-1)
    if len(content) % 4:
        raise InputError(f"is cut short: {len(content):,} bytes are not whole uint32 labels", source=path)
    return np.frombuffer(content, "<u4") & _CLASS_BITS


def _whole_numbers(values: np.ndarray, source: Path) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int64)
    if len(odd := np.flatnonzero(whole != values)):
        problem = f"the label of point {odd[0]:,} is {values[odd[0]]}, which is not a whole number"
        raise InputError(problem, source=source, position=(int(odd[0]),), hint="Use -1 for no label.")
    return whole


def _tame(values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.nan_to_num(values.astype(np.float32), posinf=0).clip(min=0)
