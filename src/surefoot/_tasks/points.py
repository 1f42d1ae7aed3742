"""Labelling each point of a cloud, by its shape and by the images that see it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor, nn

from surefoot._engine.inference import prefetch
from surefoot._engine.loader import Batch, TrainingData
from surefoot._engine.retry import retrying
from surefoot._engine.task import Fit, Legend, Task, Writer
from surefoot._engine.user_code import LabelLoss, Source, unexpected
from surefoot._tasks.drawing import side_by_side
from surefoot._tasks.drawing_clouds import NO_LABEL, Painter, palette
from surefoot._tasks.inputs import Normalizer
from surefoot._tasks.point_results import LabelWriter
from surefoot._tasks.point_settings import PointSettings, asked_features, fit
from surefoot._tasks.voxel_batches import Augmentation, PointData, SceneCache, collate, in_batches, make_piece
from surefoot.data._inputs import Input, read_input
from surefoot.data._io.cache import ArrayCache
from surefoot.data._io.las import crs_unit
from surefoot.data._points.dataset import Scene, is_las, scene_in_memory
from surefoot.data._points.features import SWITCHED, Features
from surefoot.data._points.labels import UNLABELLED, LabelTable
from surefoot.data._points.photos import Cropping, PhotoChoice, crops_in
from surefoot.data._points.store import Entry
from surefoot.data._points.voxels import Preparation, Prepared, Views, Voxels
from surefoot.data._report import first_few
from surefoot.errors import InputError
from surefoot.metrics import Metric
from surefoot.metrics._iou import PointIoU
from surefoot.models._spec import ModelSpec
from surefoot.structures import SparseTensor, ViewMapping

_RADIUS_VOXELS = 120  # 6 m, at 5 cm.
_MOST_THREADS_CUTTING = 8
_GALLERY_WIDTH = 720


class Loaded(NamedTuple):
    """`views` are None until the device has found them, and `points` are kept only to be written.

    `weights` say how much each point counts in the scores.
    """

    scene: Scene
    voxels: Voxels
    views: Views | None = None
    points: np.ndarray | None = None
    weights: np.ndarray | None = None


class Labelled(NamedTuple):
    prepared: Prepared
    voxel_labels: np.ndarray
    voxel_probabilities: np.ndarray | None = None

    @property
    def point_labels(self) -> np.ndarray:
        """For each point of the file. Those that are not finite have none."""
        return np.append(self.voxel_labels, np.int16(UNLABELLED))[self.prepared.voxels.of_points]

    @property
    def point_probabilities(self) -> np.ndarray | None:
        """Zeros for those that are not finite."""
        if self.voxel_probabilities is None:
            return None
        return np.pad(self.voxel_probabilities, ((0, 1), (0, 0)))[self.prepared.voxels.of_points]


class PointSegmentation(Task):
    name, noun, targets = "points", "cloud", "points"
    settings_type = PointSettings
    contract = (
        "A point model takes a structures.SparseTensor whose features have `in_channels` columns (and, if it "
        "uses images, those and a ViewMapping), and returns logits (voxels, classes)."
    )
    training_advice = "Lower --batch-size or radius=, and with images image_budget= or image_scale=."
    inference_advice = "Lower radius=, and with images image_budget=."
    backbone_lr_scales = (0.5, 0.1)
    has_fixed_shapes = False
    gives_probabilities = True
    gallery_size = 4
    most_threads = 2  # Each holds a cloud.

    @classmethod
    def check_options(cls, spec: ModelSpec, settings: Any) -> dict[str, Any]:
        choice = PhotoChoice(settings.cameras, settings.frame_step, settings.frame_reach)
        # Whoever asks for these, as runs of release 0.1 do, takes a bare table's columns by their places.
        guess = not any(name.startswith(("intensity", "column")) for name in asked_features(settings))
        return {"choice": choice if spec.uses_images else None, "columns": settings.columns, "guess": guess}

    @classmethod
    def reading_like(cls, settings: Any, start: Mapping[str, Any]) -> Any:
        return replace(settings, **cls.inherited(settings, start, None))

    @classmethod
    def inherited(cls, settings: Any, start: Mapping[str, Any], dataset: Any) -> dict[str, Any]:
        own = {name: start["settings"].get(name) for name in ("features", *SWITCHED)}
        taken = asked_features(replace(settings, **own))
        if settings.features != "auto" and asked_features(settings) != taken:
            problem = f"the run that is fine-tuned takes {first_few(taken) or 'no features'}"
            raise InputError(problem, argument="features", hint="Leave features out: that run decides them.")
        return own

    @classmethod
    def fit(cls, spec: ModelSpec, settings: Any, source: Source) -> Fit:
        return fit(spec, settings, source)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.settings.radius == "cylinder":
            self.settings = replace(self.settings, radius=round(_RADIUS_VOXELS * self.settings.voxel_size, 6))
        settings, image_size = self.settings, self.description["image_size"]
        self.table = LabelTable.from_json(self.classes, self.description["labels"])
        self.choice = self.check_options(self.spec, settings)["choice"]
        self._features = Features(asked_features(settings), self.description.get("feature_scales", {}))
        self._told: set[str] = set()
        self._unused: list[str] = []
        self.preparation = Preparation(
            settings.voxel_size, self._features.names, settings.max_range, None, self._features.offsets
        )
        self._how = Augmentation(settings.max_rotation, settings.scale, settings.flip, settings.colour_jitter)
        recorded = {name: self.description[name] for name in ("mean", "std") if name in self.description}
        self._normalize, self._cropping = Normalizer(self.device, **recorded), None
        self._cache: SceneCache | None = None
        if image_size:
            most = crops_in(
                settings.image_budget, [side * settings.image_scale for side in image_size], settings.crop
            )
            folder = None if settings.decoded_cache == "auto" else settings.cache("photos")
            decoded = folder and ArrayCache(folder, "photos", f"RGB, version 1, at {settings.image_scale}")
            self._cropping = Cropping(settings.crop, settings.image_scale, most, decoded)

    # Training.

    def _entries(self, dataset: Any, split: str) -> list[Entry]:
        if self._cache is None:
            self._cache = SceneCache(self.settings, self.world, self.terminal)
        scenes, how = dataset.split(split), replace(self.preparation, table=dataset.table)
        entries = self._cache.entries(scenes, how, unscored=set(dataset.splits.get("train", ())))
        if self._cropping:
            photos = (photo for scene in scenes for photo in scene.photos)
            self.world.together(partial(self._cropping.announce, photos, self.terminal))
        return entries

    def training_data(self, source: Source) -> TrainingData:
        entries = self._entries(source.dataset, source.split)
        if self._cropping and not any(len(entry.open().views.images) for entry in entries):
            hint = (
                "Poses go from the camera to the cloud's frame, with x right, y down and z forward. "
                f"Points further than max_range, {self.settings.max_range:g} m, are not seen."
            )
            raise InputError("no camera sees any training point", source=source.dataset.root, hint=hint)
        report = source.dataset.report
        self._unused = [
            name for name in report.features if name not in (*self._features.names, *report.constant)
        ]
        return PointData(source, entries, self.settings.radius, self._cropping, self._how, self._features)

    def usual_length(self) -> tuple[int, int]:
        return 60 if self.settings.radius else 30, 8000

    def use_loss(self, loss: Callable[..., Tensor]) -> None:
        shapes = "(voxels, C) and labels (voxels,)"
        self.custom_loss = LabelLoss(loss, (8, len(self.classes)), shapes, UNLABELLED, self.world)

    def _logits(self, network: Callable[..., Any], batch: Batch) -> Tensor:
        inputs: list[Any] = [SparseTensor(batch["features"], batch["coords"])]
        if "images" in batch:
            starts, images, pixels, features = (batch[f"view_{name}"] for name in Views._fields)
            mapping = ViewMapping(starts, images, pixels, features, len(batch["images"]))
            inputs += [self._normalize(batch["images"]), mapping]
        logits, shape = network(*inputs), (len(batch["coords"]), len(self.classes))
        if not (isinstance(logits, Tensor) and logits.shape == shape):
            raise unexpected(self.spec.name, logits, f"{self.contract} Here that is {shape}.")
        return logits.float()

    def loss(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        logits, labels = self._logits(network, batch), batch["labels"]
        # DDP averages the ranks equally, but they hold different numbers of labelled voxels, perhaps none.
        labelled = self.world.sum((labels != UNLABELLED).sum()).clamp(min=1) / self.world.size
        if self.custom_loss:
            loss = self.custom_loss(logits, labels)
        else:
            loss = (
                nn.functional.cross_entropy(logits, labels, ignore_index=UNLABELLED, reduction="sum")
                / labelled
            )
        return {"loss": loss, "voxel_accuracy": 100 * torch.eq(logits.argmax(1), labels).sum() / labelled}

    def facts(self, data: TrainingData) -> dict[str, str]:
        settings, cropping = self.settings, self._cropping
        shape = f"cylinders of radius {settings.radius:g} m" if settings.radius else "whole clouds"
        images = (
            f", with up to {cropping.most} crops of {cropping.size[1]} x {cropping.size[0]}"
            if cropping
            else ""
        )
        unused = f"; features= could add {', '.join(self._unused)}" * bool(self._unused)
        return {
            "Samples": f"{shape} in voxels of {settings.voxel_size:g} m{images}",
            "Features": ", ".join(["height", *self._features.names]) + unused,
        }

    # Predicting.

    def preprocess(self, sample: Entry | Input) -> Loaded:
        if isinstance(sample, Entry):
            return Loaded(*sample.open(to_score=True), weights=self._weights(sample.scene))
        scene = replace(sample.scene, columns=self.settings.columns or sample.scene.columns)
        scene, cloud = read_input(sample._replace(scene=scene), self.choice)
        for problem, hint in cloud.notes:
            self.warn_once(problem, f"{scene.source}: {problem}. {hint}")
        return Loaded(scene, self.preparation.voxels(scene, cloud), points=cloud.points)

    def from_arrays(self, sample: object, views: Sequence[Any]) -> Loaded:
        scene, cloud = scene_in_memory(sample, views, self.settings.columns, self._features.names)
        scene = scene if self.choice else replace(scene, photos=())
        return Loaded(scene, self.preparation.voxels(scene, cloud))

    def predict_batch(self, batch: Sequence[Loaded], probabilities: bool = False) -> list[Labelled]:
        return [self._label(loaded, probabilities) for loaded in batch]

    def _label(self, loaded: Loaded, probabilities: bool) -> Labelled:
        """By the votes of overlapping cylinders. Votes after the first see the scene augmented."""
        scene, voxels, settings, device = loaded.scene, loaded.voxels, self.settings, self.device
        prepared = Prepared(scene, voxels, loaded.views or self.preparation.views(scene, voxels, device))
        if not len(voxels):
            return Labelled(
                prepared,
                np.empty(0, np.int16),
                np.empty((0, len(self.classes)), np.float32) if probabilities else None,
            )
        centres = voxels.grid(settings.radius * settings.grid) if settings.radius else np.zeros((1, 2))
        votes = self.votes(prepared, centres, settings.radius)
        means = nn.functional.normalize(votes, p=1).cpu().numpy() if probabilities else None
        return Labelled(prepared, votes.argmax(1).short().cpu().numpy(), means)

    def votes(self, prepared: Prepared, centres: np.ndarray, radius: float | None) -> Tensor:
        """`(voxels, classes)`: the sum of the probabilities that these cylinders give each voxel."""
        scene, voxels, settings, device = prepared.scene, prepared.voxels, self.settings, self.device
        for name in self._features.unlike_training(voxels.attributes):
            hint = "It may be on another scale, or another column: expect worse labels."
            self.warn_once(
                name, f"the {name} of {scene.name} is far from that of the training clouds. {hint}"
            )

        def cut(number: int) -> Any:
            vote, place = divmod(number, len(centres))
            rows = voxels.cylinder(centres[place], radius) if radius else np.arange(len(voxels))
            how = self._how if vote else None
            return rows, make_piece(
                prepared, rows, self._cropping, how, np.random.default_rng(number), self._features
            )

        threads = min(self.world.cores, _MOST_THREADS_CUTTING)
        votes = torch.zeros(len(voxels), len(self.classes), device=device)
        for group in in_batches(prefetch(cut, range(settings.votes * len(centres)), threads)):
            batch = {name: value.to(device) for name, value in collate([one for _, one in group]).items()}
            # A piece at a time, since rows that repeat within a call would be added in any order.
            parts = (
                self._logits(self.network, batch)
                .detach()
                .softmax(1)
                .split([len(one.cells) for _, one in group])
            )
            for (rows, piece), own in zip(group, parts, strict=True):
                votes[torch.from_numpy(rows).to(device)] += own[torch.from_numpy(piece.merged).to(device)]
        return votes

    def result(self, loaded: Loaded, prediction: Labelled) -> np.ndarray:
        self.warn_of_unseen([] if len(prediction.prepared.views.images) else [loaded.scene.name])
        soft = prediction.point_probabilities
        return prediction.point_labels if soft is None else soft

    def warn_once(self, kind: str, text: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            self.terminal.warn(text)

    def warn_of_unseen(self, names: Sequence[str], total: int = 1) -> None:
        if self.choice and names:
            count = f" ({len(names):,} of {total:,} clouds)" * (total > 1)
            self.terminal.warn(
                f"no image sees {first_few(names, 3)}{count}, so the model goes by the points alone. "
                f"{self.spec.name} was trained with images: expect worse labels than its scores promise. "
                "Cameras are found when a cloud lies in its dataset's folders, or are given as views."
            )

    def announce_inputs(self, inputs: Sequence[Input]) -> None:
        """What the user should hear before the first of many clouds is predicted."""
        trained = self.description.get("unit", "metre")
        for scene in filter(is_las, (one.scene for one in inputs)):
            with suppress(InputError):  # A damaged file fails in its turn.
                unit = crs_unit(scene.source) or trained
                if unit != trained and not ("foot" in unit and "foot" in trained):
                    problem = f"the unit of its CRS is the {unit}, but the run was trained on the {trained}"
                    self.warn_once(unit, f"{scene.source}: {problem}. Reproject it, or expect poor labels.")
        if not self._cropping:
            return
        if not any(one.scene.photos for one in inputs):
            self.terminal.warn(
                f"found no images for these clouds, though {self.spec.name} needs them: "
                "all its results will be made from the points alone."
            )
        elif decoded := self._cropping.decoded:
            each = decimal(round(3 * math.prod(self.description["image_size"]) * self._cropping.scale**2))
            self.terminal.say(f"Caching about {each} for each image in {decoded.room.folder}.")

    # Scoring, drawing and files.

    def samples(self, dataset: Any, split: str) -> Sequence[Entry]:
        entries = self._entries(dataset, split)
        if self.choice:
            unseen = [entry.scene.name for entry in entries if not len(entry.open().views.images)]
            self.warn_of_unseen(unseen, len(entries))
        return entries

    def why_not_scored(self, dataset: Any, split: str) -> str | None:
        has_labels = any(map(dataset.report.has_labels, dataset._parts(split)))
        return None if has_labels else f"no point of {split} has a label"

    def _weights(self, scene: Scene) -> np.ndarray | None:
        name = self.settings.score_weights
        return scene.cloud().weights(name, scene.source) if name else None

    def metric(self, dataset: Any, split: str) -> Metric:
        for scene in dataset.split(split):
            self._weights(scene)  # A bad one is refused now, and not after hours of training.
        return PointIoU(self.classes, ignore_index=UNLABELLED)

    def score(self, metric: Any, batch: Sequence[Loaded]) -> None:
        for loaded in batch:
            labels = retrying(self.predict, loaded).point_labels  # It reads the photos.
            truth = np.where(labels == UNLABELLED, UNLABELLED, loaded.voxels.point_labels)
            metric.update(labels, truth, loaded.weights)

    def draw(self, loaded: Loaded) -> tuple[str, np.ndarray]:
        prepared, predicted, _ = self.predict(loaded)
        painter = Painter(prepared, palette(self.table), _GALLERY_WIDTH)
        return loaded.scene.name, side_by_side(painter.draw(loaded.voxels.labels), painter.draw(predicted))

    def gallery_key(self, split: str) -> tuple[str, Legend]:
        note = f"Clouds of the {split} split: the ground truth, and then the prediction."
        return note, [*zip(self.classes, palette(self.table), strict=True), ("no label", NO_LABEL)]

    def writer(self, inputs: Sequence[Path], out: Path) -> Writer:
        return LabelWriter(self, inputs, out)
