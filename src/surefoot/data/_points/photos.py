"""The images of a scene: where they come from, which of its drive's are chosen, and whether they fit."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from surefoot.data._clouds import Given, digest_of, loaded
from surefoot.data._dataset import as_array, as_pixels
from surefoot.data._io.calibration import Lens
from surefoot.data._io.images import ImageFacts, read_image, verify_image
from surefoot.data._samples import as_image, naming
from surefoot.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from surefoot.structures import Camera

_METRES_FROM_A_WINDOW = 10.0
_PAIR = "a pair of a structures.Camera and its image"


class Photo(NamedTuple):
    """
    Attributes:
        path: Its file or, if it has none, what messages call it.
        pose: 4 x 4, from the camera to the world.
        frame: Numbers the images of a drive.
        view: For a user's sample, gives its camera and its image, of which `digest` is.
    """

    path: Path
    lens: Lens
    pose: np.ndarray
    frame: int | None = None
    view: Callable[[], tuple[Any, ...]] | None = None
    has_file: bool = True
    digest: str = ""

    def read(self) -> np.ndarray:
        """`(H, W, 3)` uint8."""
        return self.view()[1] if self.view and not self.has_file else read_image(self.path)

    def camera(self, scene_pose: np.ndarray, origin: np.ndarray, mask: "Tensor | None" = None) -> "Camera":
        """In the frame of a cloud at `scene_pose`, counted from `origin`."""
        from surefoot.structures import Camera  # loads torch, which `surefoot check` does without

        pose = np.linalg.solve(scene_pose, self.pose)
        pose[:3, 3] -= origin
        if self.view:
            return replace(self.view()[0], to_world=pose)
        left, _, right = np.linalg.svd(pose[:3, :3])
        pose[:3, :3] = left @ right  # Rounding in a file leaves it not quite a rotation.
        return getattr(Camera, self.lens.model)(
            *self.lens.values, size=self.lens.size, to_world=pose, mask=mask
        )


@dataclass(frozen=True)
class PhotoChoice:
    """
    Attributes:
        cameras: Their numbers in the dataset. None is its usual one.
        frame_step: The least gap between the frames that are used.
        frame_reach: How many frames from a scan its images may be.
    """

    cameras: tuple[int, ...] | None = None
    frame_step: int = 5
    frame_reach: int = 10

    def of(self, photos: Sequence[Photo], own: int | None, bounds: Sequence[float]) -> list[Photo]:
        """For a cloud of these `bounds_of`. If it is one scan, `own` is its frame."""
        if not (photos and bounds):
            return []
        if photos[0].frame is None:
            return list(photos)
        if own is None:
            places = np.array([photo.pose[:3, 3] for photo in photos])
            outside = np.maximum(np.subtract(bounds[:3], places), places - bounds[3:]).max(1)
            near = [photos[index] for index in np.flatnonzero(outside <= _METRES_FROM_A_WINDOW).tolist()]
            frames = self._spaced(map(_frame, near))
        else:
            start = bisect_left(photos, own - self.frame_reach, key=_frame)
            near = list(photos[start : bisect_right(photos, own + self.frame_reach, key=_frame)])
            frames = self._spaced(frame for frame in map(_frame, near) if frame >= own)
            frames |= self._spaced(frame for frame in map(_frame, near[::-1]) if frame <= own)
        return [photo for photo in near if photo.frame in frames]

    def _spaced(self, frames: Iterable[int]) -> set[int]:
        """Not every nth, since frames may be missing."""
        kept, last = set(), math.inf
        for frame in frames:
            if abs(frame - last) >= self.frame_step:
                kept.add(last := frame)
        return kept


def _frame(photo: Photo) -> int:
    return photo.frame or 0


def sized(photo: Photo, facts: ImageFacts | None = None) -> Photo:
    """With the size of its image, which must suit its calibration. Without `facts`, its file is read."""
    if not photo.has_file and photo.lens.size:  # Its size was held against its camera's as it was fetched.
        facts = ImageFacts(photo.lens.size, 1)
    facts = facts or verify_image(photo.path)
    (height, width), lens = facts.size, photo.lens
    if lens.size and lens.size != (height, width):
        problem = f"is {width} x {height} pixels, but its calibration is for {lens.size[1]} x {lens.size[0]}"
    elif facts.orientation != 1:
        problem = "has an EXIF turn, so it is unclear which way up it was calibrated"
        hint = "Remove the tag if the calibration is of the stored pixels, or else save the image upright."
        raise InputError(problem, source=photo.path, hint=hint)
    elif lens.values and not (0 <= lens.values[2] <= width and 0 <= lens.values[3] <= height):
        centre = f"{lens.values[2]:g}, {lens.values[3]:g}"
        problem = f"is {width} x {height} pixels, but its calibration has the centre at {centre}"
    else:
        return photo._replace(lens=lens._replace(size=(height, width)))
    hint = "Use the images at the size that was calibrated. image_scale shrinks them for the network."
    raise InputError(problem, source=photo.path, hint=hint)


def given_photos(given: Given) -> list[Photo]:
    """Those of a user's sample, whose images are fetched again when they are needed."""
    photos = []
    with given.open() as sample:
        for place, (camera, image) in enumerate(_views(sample.views)):
            digest = _digest(camera, image)
            photo = _photo(f"{sample.name}.views[{place}]", camera, image)
            photos.append(photo._replace(view=partial(_view_again, given, place, digest), digest=digest))
    return photos


def photos_in_memory(views: Sequence[Any]) -> list[Photo]:
    photos = (
        _photo(f"views[{place}]", *view)._replace(view=partial(tuple, view))
        for place, view in enumerate(_views(views))
    )
    return [sized(photo) if photo.has_file else photo for photo in photos]


def _views(views: Any) -> Iterator[tuple["Camera", Path | np.ndarray]]:
    if not isinstance(views, Sequence):
        raise InputError(
            f"views is {type(views).__name__}, but must be a list, each {_PAIR}", argument="views"
        )
    return (_view(views, place) for place in range(len(views)))


def _view(views: Sequence[Any], place: int) -> tuple["Camera", Path | np.ndarray]:
    from surefoot.structures import Camera

    view, name = views[place], f"views[{place}]"
    if not (isinstance(view, Sequence) and len(view) == 2 and isinstance(view[0], Camera)) or view[1] is None:
        raise InputError(
            f"{name} is {type(view).__name__}, but must be {_PAIR}", argument=name, allowed=_PAIR
        )
    camera, image = view[0], loaded(view[1], as_pixels)
    if not isinstance(image, Path) and (image := as_image(image)).shape[:2] != camera.size:
        allowed = f"of its camera's size, {camera.size}"
        problem = f"the image of {name} is of size {image.shape[:2]}, but must be {allowed}"
        raise InputError(problem, argument=name, allowed=allowed)
    return camera, image


def _photo(name: str, camera: "Camera", image: Path | np.ndarray) -> Photo:
    lens, pose = Lens(camera.lens, camera.intrinsics, camera.size), camera.to_world.numpy().copy()
    return (
        Photo(image, lens, pose) if isinstance(image, Path) else Photo(Path(name), lens, pose, has_file=False)
    )


def _digest(camera: "Camera", image: Path | np.ndarray) -> str:
    mask = () if camera.mask is None else as_array(camera.mask)
    content = str(image) if isinstance(image, Path) else image
    return digest_of(camera.intrinsics, camera.to_world.numpy(), mask, content)


def _view_again(given: Given, place: int, digest: str) -> tuple["Camera", Path | np.ndarray]:
    views = _latest_views(given)
    with naming(given.name):
        if place >= len(views) or _digest(*(view := _view(views, place))) != digest:
            raise given.changed()
    return view


@lru_cache(maxsize=1)
def _latest_views(given: Given) -> Sequence[Any]:
    """A sample's images are wanted one after another, and fetching it may read them all."""
    with given.open() as sample:
        return sample.views
