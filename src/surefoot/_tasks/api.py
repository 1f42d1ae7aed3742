"""`surefoot.train` and `surefoot.load`: the commands, from Python."""

from collections.abc import Iterable, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from surefoot._engine.run_folder import load_weights
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World, choose_device
from surefoot._files import user_path
from surefoot._runtime.arguments import bad_argument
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
        terminal, world = Terminal(), World(choose_device(_word(device)))
        stored = load_weights(_path("load", "run", run), terminal.warn)
        self.name: str = stored.header["model"]
        self.task: str = stored.header["task"]
        self.classes: tuple[str, ...] = tuple(stored.header["classes"])
        kind = jobs.kind_named(self.task, stored.path)
        self._predictor = kind.predictor(stored, _plain(settings), world, terminal)

    def predict(self, sample: Any, views: Iterable[tuple[Camera, Any]] | None = ()) -> Any:
        """Run on one image, `(H, W, 3)` RGB bytes, or one cloud, a row a point.

        Args:
            sample: An array, a tensor or a PIL image.
            views: For `deepviewagg`, each camera with its image, in the cloud's frame.

        Returns:
            From a segmenter, an array with the label of each pixel or point. From a detector, `Detections`
            with no batch axis, on the CPU.
        """
        if not isinstance(views, Iterable | None):
            raise bad_argument("predict", "views", type(views).__name__, "a list of (camera, image) pairs")
        pairs = [] if views is None else list(views)
        if isinstance(self._predictor, PointPredictor):
            return self._predictor.predict_array(sample, pairs)
        if pairs:
            raise InputError(f"{self.name} takes no views", source="predict", argument="views")
        return self._predictor.predict_array(sample)

    def predict_files(self, *inputs: Location, out: Location) -> int:
        """What `surefoot predict` does. Returns the number of images or clouds."""
        if not inputs:
            raise InputError("give at least one file or folder", source="predict_files", argument="inputs")
        hint = "Spread a list out, as in predict_files(*paths, out=...). For an array, use predict."
        paths = [_path("predict_files", "an input", each, hint) for each in inputs]
        return self._predictor.predict(paths, _path("predict_files", "out", out))

    def evaluate(self, data: Location, split: str = "val", *, format: str | None = None) -> dict[str, Any]:
        """What `surefoot eval --json` prints."""
        folder, format = _path("evaluate", "data", data), _word(format)
        with jobs.naming_other_tasks(folder, format):
            return self._predictor.evaluate(folder, format, str(split)).to_json()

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
    if not isinstance(model, str):
        hint = "surefoot.models.add_segmenter gives a name to a network of your own."
        raise bad_argument("train", "model", type(model).__name__, "one of surefoot.list_models()", hint)
    for name, switch in {"resume": resume, "overwrite": overwrite}.items():
        if switch not in (True, False):  # The text "false" would count as true, and replace a run.
            raise bad_argument("train", name, repr(switch), "True or False")
    scores = jobs.train(
        *(model, _path("train", "data", data), _path("train", "out", out), _plain(settings)),
        format=_word(format),
        device=_word(device),
        resume=resume,
        overwrite=overwrite,
    )
    return scores.to_json() if scores else None


def _path(function: str, name: str, value: object, hint: str | None = None) -> Path:
    if not isinstance(value, str | PathLike):
        raise bad_argument(function, name, type(value).__name__, "a path", hint)
    return user_path(value)


def _word(value: object) -> str | None:
    return None if value is None else str(value)


def _plain(settings: Mapping[str, object]) -> dict[str, object]:
    return {name: _plain_value(value) for name, value in settings.items()}


def _plain_value(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic | Tensor):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_plain_value(each) for each in value]
    return fspath(value) if isinstance(value, PathLike) else value
