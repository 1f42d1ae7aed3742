"""LabelMe's JSON, one file an image, as X-AnyLabeling and others write it too."""

import base64
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from surefoot.data._classes import CLASS_LIST
from surefoot.data._io.text import MAX_BOXES, read_text
from surefoot.data._shapes import Drawing, Shape, is_axis_aligned, vertices
from surefoot.data._shapes.image_files import ImageFiles, Parsed
from surefoot.data._shapes.json_text import parse_object, records, stated_size
from surefoot.data._shapes.listing import IMAGE_FOLDERS
from surefoot.errors import InputError

_LABEL_FOLDERS = ("annotations", "annotation", "labels", "label", "json", "jsons", "labelme")
FOLDERS = (*IMAGE_FOLDERS, *_LABEL_FOLDERS)
PARTS = {
    "a JSON file for each image, as NAME.json": r"[.]json$",
    "images, as NAME.jpg": r"[.](jpe?g|png|bmp|tiff?)$",
}
_FORM = "A LabelMe file has a list of 'shapes', each with a 'label' and 'points'."
_KEYS = re.compile(rb'"shapes"\s*:\s*\[\s*[{\]]|"imagePath"\s*:')
# The least and the most points of each shape type.
_POINTS = {"rectangle": (2, 4), "rotated": (4, 4), "circle": (2, 2), "mask": (2, 2), "line": (2, 2)}
_KINDS = {"rotation": "rotated", "oriented_rectangle": "rotated", "quadrilateral": "polygon"}


@dataclass(frozen=True)
class EmbeddedImage:
    """Called, it gives the RGB pixels of a file's `imageData`."""

    path: Path

    def __call__(self) -> np.ndarray:
        try:
            content = base64.b64decode(parse_object(self.path, read_text(self.path))["imageData"])
            pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)
        except (ValueError, KeyError, TypeError, cv2.error):
            pixels = None
        if pixels is None:
            hint = "Put the image's file beside it."
            raise InputError("its 'imageData' is not a readable image", source=self.path, hint=hint)
        return pixels


def parse(path: Path) -> Parsed:
    content = parse_object(path, read_text(path))
    if len(shapes := records(content, "shapes", path, _FORM)) > MAX_BOXES:
        problem = f"has more than the limit of {MAX_BOXES:,} shapes"
        raise InputError(problem, source=path, hint="Cut it into parts.")
    drawing = Drawing(path, stated_size=stated_size(content.get("imageHeight"), content.get("imageWidth")))
    for number, record in enumerate(shapes, start=1):
        try:
            drawing.shapes.append(_shape(f"shape {number}", record))
        except InputError as error:
            drawing.fail(error, f"shape {number}")
    embedded = EmbeddedImage(path) if content.get("imageData") else None
    return Parsed(drawing, str(content.get("imagePath") or ""), embedded)


def _shape(place: str, record: dict[str, Any]) -> Shape:
    name, stated = record.get("label"), str(record.get("shape_type") or "polygon")
    if type(name) not in (str, int) or not str(name).strip():
        raise InputError("has no 'label'", hint=_FORM)
    kind, points = _KINDS.get(stated, stated), vertices(record.get("points"), "'points'")
    if kind in _POINTS and len(points) not in _POINTS[kind]:
        raise InputError(f"is a {stated} of {len(points)} points, but needs {_POINTS[kind][0]}")
    if kind == "rectangle" and len(points) == 2:
        (left, top), (right, bottom) = np.sort(points, axis=0)
        points = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    elif kind == "rectangle" and not is_axis_aligned(points.round(2)):
        kind = "rotated"
    flags = record.get("flags")
    difficult = record.get("difficult") or (isinstance(flags, dict) and flags.get("difficult"))
    return Shape(place, str(name).strip(), kind, (points,), str(difficult).lower() in ("true", "1"), record)


FILES = ImageFiles("LabelMe", ".json", _KEYS, FOLDERS, parse, (CLASS_LIST, "labels.txt"))
kind, read = FILES.kind, FILES.read  # An entry's image is an `EmbeddedImage` where there is no file of it.
