"""A cloud's cameras file: an image, its lens and its pose on each line."""

import re
from pathlib import Path

from surefoot.data._io.text import Line, numbers, split_fields
from surefoot.data._splits import FileIndex
from surefoot.data.points.matrices import as_pose, data_lines
from surefoot.data.points.scenes import Lens, Photo

_LENS_VALUES = {"pinhole": 4, "fisheye": 7, "equirectangular": 0}
_MARKS = " \t,;|\"'"
_MODEL = re.compile(rf"(?<=[{_MARKS}])({'|'.join(_LENS_VALUES)})(?=[{_MARKS}])", re.IGNORECASE | re.ASCII)
_FORM = (
    "Each line is IMAGE, then 'pinhole FX FY CX CY', 'fisheye FX FY CX CY XI K1 K2' or 'equirectangular', "
    "then the 3 x 4 camera-to-world matrix by rows."
)


def read_cameras(path: Path, images: FileIndex, cloud_name: str) -> list[Photo]:
    """An image is looked for in the cloud's own folder of images first."""
    photos: dict[Path, Photo] = {}
    for line in data_lines(path):
        if not (models := list(_MODEL.finditer(line.text))):
            raise line.error(f"{line.text[:60]!r} names no kind of camera", _FORM)
        name, model = line.text[: models[-1].start()].strip(_MARKS), models[-1][0].lower()
        count = _LENS_VALUES[model]
        fields = split_fields(line.text[models[-1].end() :].strip(_MARKS), count + 12)
        if len(fields) - count not in (12, 16):
            raise line.error(f"has {len(fields)} numbers, but {model} needs {count} and a pose's 12", _FORM)
        values = numbers(fields, line, _FORM)
        if (count and min(values[:2]) <= 0) or (model == "fisheye" and values[4] < 0):
            raise line.error("the focal lengths must be positive, and xi not negative", _FORM)
        image = _image(line, name, images, cloud_name)
        if image in photos:
            raise line.error(f"{name!r} is on an earlier line too", "Keep one of them.")
        photos[image] = Photo(image, Lens(model, tuple(values[:count])), as_pose(values[count:], line))
    return list(photos.values())


def _image(line: Line, name: str, images: FileIndex, cloud_name: str) -> Path:
    own = images.find(f"{cloud_name}/{name}")
    # With folders in the name, a match of the last part alone would be another cloud's image.
    folders = [part.casefold() for part in re.split(r"[/\\]+", name)[-2:-1] if part != "."]
    found = [path for path in own if not folders or path.parent.name.casefold() in (*folders, "images")]
    if len(found) != 1:
        problem = f"{name[:100]!r} names {'several images' if found else 'no image'}"
        raise line.error(problem, "Give its path inside the images folder.")
    return found[0]
