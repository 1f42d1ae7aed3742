"""A trained point segmenter, for `eval` and `predict`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from surefoot._engine.scores import Scores
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World
from surefoot._stored import Stored
from surefoot._tasks.points.caching import SceneCache
from surefoot._tasks.points.evaluation import evaluate
from surefoot._tasks.points.inference import Inference, point_labels
from surefoot._tasks.points.pipeline import pipeline_of
from surefoot._tasks.points.results import FOLDERS, ResultFolder
from surefoot._tasks.points.settings import InferenceSettings, PointSettings
from surefoot._tasks.prefetch import prefetch
from surefoot._tasks.trained import trained_model, trained_settings
from surefoot.data._classes import class_key
from surefoot.data._points import check
from surefoot.data._points.clouds import LabelTable
from surefoot.data._points.dataset import Scene, scene_in_memory
from surefoot.data._points.inputs import Input, find_inputs, read_input
from surefoot.data._points.store import Prepared
from surefoot.data._points.voxels import Voxels
from surefoot.data._registry import read_dataset
from surefoot.data._report import first_few
from surefoot.errors import InputError
from surefoot.structures import Camera

_THREADS = 2  # Each holds a cloud.
_FITTED = ("radius", "max_range")  # For these, "auto" is what training chose.


class PointPredictor:
    noun = "cloud"

    def __init__(
        self, stored: Stored, overrides: Mapping[str, object], world: World, terminal: Terminal
    ) -> None:
        header = stored.header
        self._world, self._terminal, self._format = world, terminal, header["data_format"]
        self._table = LabelTable.from_json(header["classes"], header["labels"])
        # The folder that training used may be on another machine.
        asked = trained_settings(InferenceSettings, stored, {"decoded_cache": "auto", **overrides})
        changes = {
            name: value for name, value in asdict(asked).items() if value != "auto" or name not in _FITTED
        }
        self._settings = replace(trained_settings(PointSettings, stored, {}), **changes)
        self._choice = self._settings.photo_choice(header["model"])
        self._preparation, cropping, how = pipeline_of(self._settings, None, header["image_size"])
        self._inference = Inference(trained_model(stored, world.device), self._settings, cropping, how, world)

    def evaluate(self, data: Path, format: str | None, split: str) -> Scores:
        world, terminal, classes = self._world, self._terminal, self._table.classes
        with terminal.bar("Checking the dataset") as progress:
            dataset = world.main_first(
                lambda: check(read_dataset(data, "points", format), progress, choice=self._choice)
            )
        report = dataset.report
        report.raise_for_errors()
        if list(map(class_key, dataset.classes)) != list(map(class_key, classes)):
            problem = (
                f"its classes are {first_few(dataset.classes)}, but the model's are {first_few(classes)}"
            )
            raise InputError(problem, source=dataset.root, hint="They must be the same, in the same order.")
        scenes = dataset.split(split)
        if not report.has_labels(split):
            raise InputError(
                f"no point of {split} has a label", source=dataset.root, hint="Choose another --split."
            )
        how = replace(self._preparation, table=dataset.table)
        cache = SceneCache(how, self._choice, self._settings.decoded_cache, world, terminal)
        entries = cache.entries(scenes)
        self._warn_of_unseen([entry.scene.name for entry in entries if not len(entry.open().views.images)])
        with terminal.bar("Scoring") as progress:
            return evaluate(self._inference, entries, classes, progress)

    def predict(self, inputs: Sequence[Path], out: Path) -> int:
        skip = [out / name for name in FOLDERS]
        found = find_inputs(inputs, self._choice, skip=skip, warn=self._terminal.warn)
        folder = ResultFolder(out, self._table, self._format, pictures=self._settings.pictures)
        folder.refuse_to_replace(found)
        own, unseen = self._world.share(found), []

        def write(result: tuple[Input, np.ndarray, Prepared, np.ndarray]) -> str | None:
            folder.write(*result)
            return None if len(result[2].views.images) else result[0].scene.name

        with self._terminal.bar("Predicting") as progress:
            for name in prefetch(write, self._label_all(own), _THREADS):
                unseen.append(name)
                progress(len(unseen), len(own))
        self._warn_of_unseen(list(filter(None, self._world.join_shares(unseen))))
        return len(found)

    def predict_array(self, sample: object, views: Sequence[tuple[Camera, object]] = ()) -> np.ndarray:
        if views and not self._choice:
            raise InputError("this model takes no images", source="predict", argument="views")
        scene, cloud = scene_in_memory(sample, views, self._preparation.attributes)
        voxels = self._preparation.voxels(scene, cloud)
        prepared = Prepared(scene, voxels, self._preparation.views(scene, voxels, self._world.device))
        self._warn_of_unseen([] if len(prepared.views.images) else [scene.name])
        return point_labels(prepared, self._inference.voxel_labels(prepared))

    def _label_all(self, inputs: Sequence[Input]) -> Iterator[tuple[Input, np.ndarray, Prepared, np.ndarray]]:
        for given, (scene, points, voxels) in zip(
            inputs, prefetch(self._read, inputs, _THREADS), strict=True
        ):
            prepared = Prepared(scene, voxels, self._preparation.views(scene, voxels, self._world.device))
            yield given, points, prepared, self._inference.voxel_labels(prepared)

    def _read(self, given: Input) -> tuple[Scene, np.ndarray, Voxels]:
        scene, cloud = read_input(given.scene, self._choice)
        return scene, cloud.points, self._preparation.voxels(scene, cloud)

    def _warn_of_unseen(self, names: Sequence[str]) -> None:
        if self._choice and names:
            self._terminal.warn(
                f"no image sees {first_few(names, 3)}, so the model goes by the points alone. "
                "Cameras are found when a cloud lies in its dataset's folders, or are given as views."
            )
