"""Reading every frame of a dataset, and remembering what its scan holds."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot.data._io.cache import Scanner
from surefoot.data._io.clouds.files import read_points
from surefoot.data._io.clouds.raw import verify_raw
from surefoot.data._io.images import verify_image
from surefoot.data._io.text import read_text
from surefoot.data._report import Finding
from surefoot.data.lidar.box_files import Labelled, read_boxes
from surefoot.data.lidar.boxes import points_of_boxes
from surefoot.data.lidar.calibration import read_calibration
from surefoot.data.lidar.camera import Camera
from surefoot.data.lidar.dataset import Frame, finite
from surefoot.data.lidar.kitti_objects import DONT_CARE, read_objects
from surefoot.data.lidar.layouts.listing import Entry
from surefoot.errors import InputError

_POINTS_JUDGED = 2048
_STRAY_PERCENT = 1


class Annotated(NamedTuple):
    """A frame whose text files have been read. Its labels are still names, and it can be hashed."""

    entry: Entry
    frame: Frame
    names: tuple[str, ...]
    lines: tuple[int, ...]


class Facts(NamedTuple):
    """
    Attributes:
        stored: How many points the file has.
        finite: How many of those are finite.
        used: How many of those the camera sees, if there is one.
        extent: The least and the greatest x, y and z of the used points, but for strays. Empty without any.
    """

    stored: int
    finite: int
    used: int
    extent: list[float]
    max_intensity: float
    box_points: list[int]
    image_size: list[int]
    full_scan_problem: str | None


def annotate(entry: Entry, findings: list[Finding], cameras: dict[str, Camera]) -> Annotated | None:
    """None if a file has an error. Adds to `findings`, and to `cameras`, which a day's frames share."""
    camera = objects = labelled = None
    is_kitti = entry.calibration is not None
    try:
        if entry.calibration:
            text = read_text(entry.calibration)
            camera = cameras[text] = cameras.get(text) or read_calibration(entry.calibration)
    except InputError as error:
        findings.append(_finding(error))
    try:
        if is_kitti:
            objects = read_objects(entry.labels)
        else:
            labelled = read_boxes(entry.labels)
    except InputError as error:
        findings.append(_finding(error))
    if camera and objects is not None:
        solid = objects.select(np.array([name != DONT_CARE for name in objects.names], bool))
        labelled = Labelled(camera.to_boxes(solid), solid.names, solid.lines)
    if labelled is None:
        return None
    boxes, names, lines = labelled
    if len(flat := np.flatnonzero((boxes[:, 3:6] <= 0).any(1))):
        problem = (
            f"line {lines[flat[0]]}: the {names[flat[0]]!r} box has a side of {boxes[flat[0], 3:6].min():g}"
        )
        findings.append(Finding("error", entry.labels, problem, "Every side must be above zero."))
        return None
    return Annotated(entry, Frame(entry.name, entry.cloud, camera, entry.image, objects, boxes), names, lines)


def sized(frame: Frame, image_size: list[int]) -> Frame:
    """`frame` with the true size of its image, if it has one."""
    if not (frame.camera and image_size):
        return frame
    return replace(frame, camera=replace(frame.camera, size=(image_size[0], image_size[1])))


def _files(annotated: Annotated) -> list[Path]:
    return [path for path in annotated.entry if isinstance(path, Path)]


def _read(annotated: Annotated) -> Facts | list[Finding]:
    frame = annotated.frame
    try:
        stored = read_points(frame.cloud)
        image_size = list(verify_image(frame.image).size) if frame.image else []
    except InputError as error:
        return [_finding(error)]
    good = finite(stored)
    used = sized(frame, image_size).in_view(good)
    extent, intensity = [], 0.0
    if len(used):
        some = used[:: -(-len(used) // _POINTS_JUDGED), :3].astype(np.float64)
        extent = np.percentile(some, [_STRAY_PERCENT, 100 - _STRAY_PERCENT], axis=0).round(2).ravel().tolist()
        intensity = float(used[:, 3].max())
    box_points = [len(rows) for rows in points_of_boxes(used, frame.boxes)]
    problem = _full_scan_problem(annotated.entry.full_scan)
    return Facts(len(stored), len(good), len(used), extent, intensity, box_points, image_size, problem)


def _full_scan_problem(path: Path | None) -> str | None:
    try:
        if path and path.suffix.lower() == ".bin":
            verify_raw(path)
    except InputError as error:
        return error.problem
    return None


def _finding(error: InputError) -> Finding:
    return Finding.of(Path(error.source or ""), error)


scan_frames = Scanner("frames.v3", _files, _read, Facts)
