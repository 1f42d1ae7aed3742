"""Reading and writing videos, with the FFmpeg inside OpenCV."""

import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

from surefoot._files import atomic_path
from surefoot.data._io.text import LFS_POINTER, lfs_error, reading
from surefoot.errors import InputError

VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv")

_USUAL_RATE, _MOST_RATE = 25.0, 1000.0
_LONGEST_SIDE = 8190  # That MPEG-4 can hold.
_TRIES_PAST_THE_END = 100
_FRAMES_OF_DOUBT = 2  # Some containers only estimate their count.
_REPLACE = "Copy it again, or convert it to H.264 in an .mp4 file."


def read_video(path: Path, warn: Callable[[str], None]) -> Iterator[tuple[np.ndarray, float]]:
    """Each frame, upright and as `(H, W, 3)` RGB bytes, with the number of frames a second."""
    with reading(path):
        file = path.open("rb")  # Given a name, OpenCV would take it for a pattern or an address if it could.
    with file:
        if file.peek(len(LFS_POINTER)).startswith(LFS_POINTER):
            raise lfs_error(path)
        capture, count, seconds = cv2.VideoCapture(file, cv2.CAP_FFMPEG, []), 0, 0.0  # type: ignore[call-overload]
        try:
            capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
            rate, stated = capture.get(cv2.CAP_PROP_FPS), capture.get(cv2.CAP_PROP_FRAME_COUNT)
            rate = rate if 0 < rate <= _MOST_RATE else _USUAL_RATE
            while (frame := capture.read()[1]) is not None:
                count, seconds = count + 1, max(seconds, capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
                yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB, frame), rate
            # OpenCV answers a damaged frame as it does the end.
            if count and any(capture.grab() for _ in range(_TRIES_PAST_THE_END)):
                problem = f"is damaged at frame {count:,}, and only those before it have results"
                raise InputError(problem, source=path, hint=_REPLACE)
        finally:
            capture.release()
    if not count:
        raise InputError("is not a readable video", source=path, hint=_REPLACE)
    # With a variable frame rate the stated count is a guess, but the length is not.
    if max(count, seconds * rate + 1) + _FRAMES_OF_DOUBT < stated:
        warn(f"{path}: ends after {count:,} of the {stated:,.0f} frames that it states: it may be cut short")


class VideoWriter:
    """An MPEG-4 file, which is in place only after `close`. Every frame takes the size of the first."""

    def __init__(self, path: Path, rate: float, first: np.ndarray) -> None:
        self.path, self._count = path, 0
        # The codec needs even sides, and a rate that is a fraction of 16-bit numbers.
        longest, rate = max(*first.shape[:2], _LONGEST_SIDE), float(f"{rate:.4g}")
        self._size = [2 * math.ceil(side * _LONGEST_SIDE / longest / 2) for side in first.shape[1::-1]]
        # OpenCV chooses the container by the extension, and takes only names in UTF-8.
        self._folder = TemporaryDirectory(prefix="surefoot-video-")
        self._scratch = str(Path(self._folder.name, "video.mp4"))
        self._file = cv2.VideoWriter(
            self._scratch, cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), rate, self._size
        )

    def write(self, rgb: np.ndarray) -> None:
        sized = rgb if [*rgb.shape[1::-1]] == self._size else cv2.resize(rgb, self._size)
        self._file.write(cv2.cvtColor(sized, cv2.COLOR_RGB2BGR))
        self._count += 1

    def close(self) -> None:
        with self._folder:
            self._file.release()
            # OpenCV reports no failure to write.
            written = cv2.VideoCapture(self._scratch, cv2.CAP_FFMPEG)
            count = written.get(cv2.CAP_PROP_FRAME_COUNT)
            written.release()
            if count != self._count:
                problem = f"{self._count:,} frames of {self._size[0]} x {self._size[1]} could not be encoded"
                hint = "Free some space in the temporary folder, or add pictures=false."
                raise InputError(problem, source=self.path, hint=hint)
            with atomic_path(self.path, durable=False) as scratch:
                shutil.copyfile(self._scratch, scratch)
