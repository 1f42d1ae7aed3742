"""What `predict` writes for images and videos: masks, boxes and overlays."""

from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from surefoot import ops
from surefoot._engine.task import Task
from surefoot._engine.terminal import Terminal
from surefoot._stored import writing
from surefoot._tasks.drawing import overlay, write_mask, write_picture
from surefoot._tasks.results import EARLIER, ResultWriter, names_detected, names_in
from surefoot.data import Sample
from surefoot.data._inputs import Video, VideoFrame, find_images
from surefoot.data._io.video import VideoWriter, read_video
from surefoot.data._rotated.results import write_results
from surefoot.errors import InputError
from surefoot.structures import Detections

_LONGEST_PICTURE = 8192


class WithProbabilities(NamedTuple):
    labels: np.ndarray
    probabilities: np.ndarray


class ImageWriter(ResultWriter):
    """For images and videos. A picture is `overlays/NAME.jpg`, or a frame of `overlays/VIDEO.mp4`."""

    def __init__(self, task: Task, inputs: Sequence[Path], out: Path, skip: Sequence[str] = ()) -> None:
        super().__init__(task, out)
        folders = [out / name for name in ("overlays", EARLIER, *skip)]
        self.sources = find_images(inputs, skip=folders, warn=task.terminal.warn)
        self._video: VideoWriter | None = None
        self._unmade: list[InputError] = []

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
        frames = read_video(source.source, Terminal().warn)  # The task's own is silent on other ranks.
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

    def close(self) -> Sequence[InputError]:
        video, self._video = self._video, None
        if video:
            try:
                with writing(video.path, "predictions"):
                    video.close()
            except InputError as error:  # It is no fault of the next video's first frame.
                self._unmade.append(error)
        return self._unmade


class MaskWriter(ImageWriter, task_name="segmentation"):
    """`masks/NAME.png`, and if asked `probabilities/NAME.npy`."""

    def __init__(self, task: Task, inputs: Sequence[Path], out: Path) -> None:
        super().__init__(task, inputs, out, skip=["masks"])
        self._mask_values, self._palette = task.description["mask_values"], task.description["palette"]
        # A dataset has a `masks` folder too, and predictions must never replace its labels.
        if (out / "masks").exists() and not self._owns_masks():
            hint = "They may be labels, so nothing was written. Choose another --out."
            raise InputError("holds masks that `surefoot predict` did not write", source=out, hint=hint)

    def _owns_masks(self) -> bool:
        """With no record, a picture of the same name tells, unless a detector may have drawn it."""
        if self.before:
            return self.before["task"] == self.task.name
        names = names_in(self.out / "masks", ".png")
        is_drawn = any((self.out / f"overlays/{name}.jpg").exists() for name in names)
        is_empty = not any((self.out / "masks").iterdir())
        return is_empty or (is_drawn and not (self.out / "detections").exists())

    @classmethod
    def results_in(cls, out: Path, is_recorded: bool) -> Iterable[Path]:
        for name in names_in(out / "masks", ".png"):
            yield from (out / f"masks/{name}.png", out / f"probabilities/{name}.npy")
            yield from cls.overlays_of(out, name)

    def save(self, sample: Sample, loaded: Sample, prediction: Any) -> None:
        write_mask(
            self.path("masks", f"{sample.name}.png"), labels_of(prediction), self._mask_values, self._palette
        )
        if isinstance(prediction, WithProbabilities):
            self.save_probabilities(sample.name, prediction.probabilities)

    def picture(self, loaded: Sample, prediction: Any) -> np.ndarray:
        return overlay(self.task.bands.picture(loaded.image), labels_of(prediction), self._palette)


def labels_of(prediction: Any) -> np.ndarray:
    return prediction.labels if isinstance(prediction, WithProbabilities) else prediction


class BoxWriter(ImageWriter, task_name="rotated"):
    """`Task1_CLASS.txt` and `detections/NAME.json`."""

    @classmethod
    def results_in(cls, out: Path, is_recorded: bool) -> Iterable[Path]:
        for name in names_detected(out):
            yield from (out / f"detections/{name}.json", *cls.overlays_of(out, name))
        yield from out.glob("Task1_*.txt")

    def save(self, sample: Any, loaded: Any, prediction: Detections) -> Any:
        (height, width), outlines = loaded.image.shape[:2], outlines_of(prediction)
        boxes = prediction.boxes.double().numpy()
        objects = self.task.objects(
            prediction,
            box=np.hstack([boxes[:, :4].round(2), boxes[:, 4:].round(5)]),
            polygon=outlines[0].reshape(-1, 8).round(2),
        )
        origin = {"image": str(sample.source)} | (
            {"frame": sample.number} if isinstance(sample, VideoFrame) else {}
        )
        self.save_detections(sample.name, {**origin, "width": width, "height": height, "objects": objects})
        return sample.name, outlines

    def picture(self, loaded: Any, prediction: Detections) -> np.ndarray:
        return self.task.picture(loaded.image, prediction, min(max(loaded.image.shape[:2]), _LONGEST_PICTURE))

    def summary(self, written: Sequence[Any]) -> str:
        """DOTA knows an image by its file's name alone, so folders are kept only if they are needed."""
        short = {one.name: PurePosixPath(one.name).name for one in self.sources if not isinstance(one, Video)}
        keys = short if len(set(short.values())) == len(short) else {}
        write_results(self.out, self.task.classes, {keys.get(name, name): own for name, own in written})
        earlier = set(names_in(self.out / "detections", ".json")) - {name for name, _ in written}
        if earlier and self.before.get("weights") == self._identity["weights"]:
            self.task.terminal.warn(
                f"the Task1 files now list only this call's images, though {self.out / 'detections'} holds "
                f"{len(earlier):,} more. Give all the images to one call to score them together."
            )
        return self.counted(labels for _, (_, _, labels) in written)


def outlines_of(found: Detections) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`(N, 4, 2)` polygons, scores and labels."""
    return ops.box_corners(found.boxes.double()).numpy(), found.scores.numpy(), found.labels.numpy()
