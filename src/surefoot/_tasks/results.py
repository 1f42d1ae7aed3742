"""The folder that `predict` writes to. It records whose results it holds, so that two models' never mix."""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from surefoot._engine.task import Task, Writer
from surefoot._files import atomic_path
from surefoot._stored import DamagedFileError, load_json, save_json, stamped, writing
from surefoot._tasks.drawing import write_picture
from surefoot.data._inputs import Video, VideoFrame, find_images
from surefoot.data._io.video import VideoWriter, read_video
from surefoot.data._report import first_few
from surefoot.errors import InputError

EARLIER = "earlier-results"
_RECORD = "surefoot-predict.json"


class ResultWriter(Writer):
    """A task's own subclass gives its `task_name`.

    Attributes:
        before: The record of the last call with this `out`. It is empty if there is none.
    """

    _of_task: ClassVar[dict[str, type["ResultWriter"]]] = {}

    def __init_subclass__(cls, task_name: str | None = None) -> None:
        if task_name:
            cls._of_task[task_name] = cls

    def __init__(self, task: Task, out: Path) -> None:
        self.task: Any = task
        self.out, self.record, self.before = out, out / _RECORD, dict[str, Any]()
        if self.record.is_file():
            with suppress(DamagedFileError):
                self.before = load_json(self.record, "predictions")
        self._moved: dict[Path, Path] = {}

    @classmethod
    def results_in(cls, out: Path, is_recorded: bool) -> Iterable[Path]:
        """The files that any model of the task wrote there. The user's own are never among them.

        Args:
            is_recorded: The folder's record names this task. Earlier releases kept no record.
        """
        raise NotImplementedError

    def summary(self, written: Sequence[Any]) -> str:
        """Write what depends on all the samples, and say in a phrase what was found."""
        return ""

    def begin(self) -> None:
        """Another model's results are moved aside before the record changes, so no kill can mix them."""
        self._identity = {"task": self.task.name, "model": self.task.spec.name, "weights": _digest(self.task)}
        with writing(self.out, "predictions"):
            self.out.mkdir(parents=True, exist_ok=True)
            if self.before.get("weights") != self._identity["weights"]:
                self._move_aside()
        save_json(self.record, "predictions", self._identity)

    def finish(self, written: Sequence[Any], failures: Sequence[InputError]) -> str:
        with writing(self.out, "predictions"):
            found = self.summary(written)
            replaced = [moved for old, moved in self._moved.items() if old.exists()]
            for path in replaced:
                path.unlink()
            self._remove_emptied(replaced)
        listed = [{"file": error.source, "problem": error.problem} for error in failures]
        save_json(self.record, "predictions", {**self._identity, "failures": listed})
        if kept := len(self._moved) - len(replaced):
            self.task.terminal.warn(
                f"{self.out} held another model's results. The {kept:,} file{'s' * (kept != 1)} "
                f"that this call did not replace went to {self._aside}."
            )
        return found

    def path(self, *parts: str) -> Path:
        """A file under `out`. A part may hold subfolders, and they are made."""
        path = self.out.joinpath(*parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def save_detections(self, name: str, content: dict[str, Any]) -> None:
        with atomic_path(self.path("detections", f"{name}.json"), durable=False) as scratch:
            scratch.write_text(json.dumps(stamped("detections", content), indent=2) + "\n", encoding="utf-8")

    def save_probabilities(self, name: str, probabilities: np.ndarray) -> None:
        path = self.path("probabilities", f"{name}.npy")
        with atomic_path(path, durable=False) as scratch, scratch.open("wb") as file:
            np.save(file, torch.from_numpy(probabilities).half().numpy())

    def counted(self, labels: Iterable[np.ndarray]) -> str:
        """How many objects there are in all, and of the commonest classes."""
        counts = Counter(label for own in labels for label in own.tolist())
        classes = first_few(
            [f"{number:,} {self.task.classes[label]}" for label, number in counts.most_common()]
        )
        return f"{counts.total():,} object{'s' * (counts.total() != 1)}" + f" ({classes})" * bool(counts)

    def _move_aside(self) -> None:
        recorded, given = self.before.get("task"), {self.file_of(one).resolve() for one in self.sources}
        old = [
            path
            for name in dict.fromkeys([recorded, self.task.name])
            if name in self._of_task
            for path in self._of_task[name].results_in(self.out, name == recorded)
            if path.is_file() and path.resolve() not in given
        ]
        folders = (self.out / EARLIER / str(number) for number in count(1))
        self._aside = next(folder for folder in folders if not folder.exists())
        self._moved = {path: self._aside / path.relative_to(self.out) for path in old}
        # Backwards, since a sample's first file is the one that tells of the others.
        for path, moved in reversed(self._moved.items()):
            moved.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, moved)
        self._remove_emptied(self._moved)

    def _remove_emptied(self, files: Iterable[Path]) -> None:
        folders = {folder for path in files for folder in path.relative_to(self.out).parents[:-1]}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):
                (self.out / folder).rmdir()


def names_in(folder: Path, suffix: str) -> list[str]:
    """The names of the samples that have a result with this `suffix` in `folder`."""
    return [path.relative_to(folder).as_posix().removesuffix(suffix) for path in folder.rglob(f"*{suffix}")]


def names_detected(out: Path) -> Iterator[str]:
    for name in names_in(out / "detections", ".json"):
        with suppress(InputError):  # It is someone else's.
            load_json(out / "detections" / f"{name}.json", "detections")
            yield name


def _digest(task: Task) -> str:
    digest = hashlib.sha256(repr((task.name, task.classes)).encode())
    for value in task.model.state_dict().values():
        if isinstance(value, Tensor):
            digest.update(value.reshape(-1).contiguous().view(torch.uint8).numpy(force=True).data)
    return digest.hexdigest()


class ImageWriter(ResultWriter):
    """For images and videos. A picture is `overlays/NAME.jpg`, or a frame of `overlays/VIDEO.mp4`."""

    def __init__(self, task: Task, inputs: Sequence[Path], out: Path, skip: Sequence[str] = ()) -> None:
        super().__init__(task, out)
        folders = [out / name for name in ("overlays", EARLIER, *skip)]
        self.sources = find_images(inputs, skip=folders, warn=task.terminal.warn)
        self._video: VideoWriter | None = None

    @staticmethod
    def overlays_of(out: Path, name: str) -> list[Path]:
        video, _, frame = name.rpartition("/")
        return [
            out / f"overlays/{name}.jpg",
            *[out / f"overlays/{video}.mp4"] * (video != "" and frame.isdigit()),
        ]

    def save(self, sample: Any, loaded: Any, prediction: Any) -> Any:
        """As `write`, for all but the picture."""
        raise NotImplementedError

    def picture(self, loaded: Any, prediction: Any) -> np.ndarray:
        raise NotImplementedError

    def samples_in(self, source: Any) -> Iterable[Any]:
        if not isinstance(source, Video):
            return [source]
        frames = read_video(source.source, self.task.terminal.warn)
        return (VideoFrame(source, number, *frame) for number, frame in enumerate(frames))

    def write(self, sample: Any, loaded: Any, prediction: Any) -> tuple[Any, np.ndarray | None]:
        value = self.save(sample, loaded, prediction)
        picture = self.picture(loaded, prediction) if self.task.settings.pictures else None
        if picture is None or isinstance(sample, VideoFrame):
            return value, picture
        write_picture(self.path("overlays", f"{sample.name}.jpg"), picture)
        return value, None

    def collect(self, sample: Any, written: tuple[Any, np.ndarray | None]) -> Any:
        value, picture = written
        if picture is not None:
            path = self.path("overlays", f"{sample.video.name}.mp4")
            if not (self._video and self._video.path == path):
                self.close()
                self._video = VideoWriter(path, sample.rate, picture)
            self._video.write(picture)
        return value

    def close(self) -> None:
        video, self._video = self._video, None
        if video:
            with writing(video.path, "predictions"):
                video.close()
