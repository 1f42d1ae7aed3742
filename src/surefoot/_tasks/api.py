"""`surefoot.train` and `surefoot.load`: the commands, from Python."""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from surefoot._engine.run_folder import load_weights
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World, choose_device
from surefoot._tasks import jobs
from surefoot._tasks.points.predictor import PointPredictor
from surefoot.errors import InputError
from surefoot.structures import Camera

Location = str | PathLike[str]


class TrainedModel:
    """A run, ready to predict. `surefoot.load` makes one.

    Attributes:
        name: The model's, such as "fast_scnn".
        task: "segmentation", "rotated", "lidar" or "points".
        classes: Their names. Labels are places in this.
    """

    def __init__(self, run: Location, *, device: object = None, **settings: object) -> None:
        terminal, world = Terminal(), World(choose_device(_device_name(device)))
        stored = load_weights(Path(run), terminal.warn)
        self.name: str = stored.header["model"]
        self.task: str = stored.header["task"]
        self.classes: tuple[str, ...] = tuple(stored.header["classes"])
        kind = jobs.kind_named(self.task, Path(run))
        self._predictor = kind.predictor(stored, _plain(settings), world, terminal)

    def predict(self, sample: Any, views: Sequence[tuple[Camera, Any]] = ()) -> Any:
        """Run on one image, `(H, W, 3)` RGB bytes, or one cloud, a row a point.

        Args:
            sample: An array, a tensor or a PIL image.
            views: For `deepviewagg`, each camera with its image, in the cloud's frame.

        Returns:
            From a segmenter, an array with the label of each pixel or point. From a detector, `Detections`
            with no batch axis, on the CPU.
        """
        if isinstance(self._predictor, PointPredictor):
            return self._predictor.predict_array(sample, views)
        if views:
            raise InputError(f"{self.name} takes no views", source="predict", argument="views")
        return self._predictor.predict_array(sample)

    def predict_files(self, *inputs: Location, out: Location) -> int:
        """What `surefoot predict` does. Returns the number of images or clouds."""
        if not inputs:
            raise InputError("give at least one file or folder", source="predict_files", argument="inputs")
        return self._predictor.predict([Path(each) for each in inputs], Path(out))

    def evaluate(self, data: Location, split: str = "val", *, format: str | None = None) -> dict[str, Any]:
        """What `surefoot eval --json` prints."""
        return self._predictor.evaluate(Path(data), format, split).to_json()

    def __repr__(self) -> str:
        return f"<TrainedModel {self.name}, {len(self.classes)} classes>"


def load(run: Location, *, device: object = None, **settings: object) -> TrainedModel:
    """Open a run's folder, its `model.safetensors` or a checkpoint.

    Args:
        device: The default is a GPU if there is one.
        **settings: Those that `surefoot predict` takes, such as `min_score=0.3`.
    """
    return TrainedModel(run, device=device, **settings)


def train(
    model: str,
    data: Location,
    out: Location,
    *,
    format: str | None = None,
    device: object = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: object,
) -> dict[str, Any] | None:
    """What `surefoot train` does. Returns the scores on `val`, or None if the data has no such split.

    Args:
        **settings: Such as `steps=2000` or `crop=(512, 512)`.
    """
    scores = jobs.train(
        *(model, Path(data), Path(out), _plain(settings)),
        format=format,
        device=_device_name(device),
        resume=resume,
        overwrite=overwrite,
    )
    return scores.to_json() if scores else None


def _device_name(device: object) -> str | None:
    return None if device is None else str(device)


def _plain(settings: Mapping[str, object]) -> dict[str, object]:
    return {name: fspath(value) if isinstance(value, PathLike) else value for name, value in settings.items()}
