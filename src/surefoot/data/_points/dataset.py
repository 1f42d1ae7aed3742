"""Scenes, which are clouds with the images that may see them, and datasets of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from surefoot.data._clouds import CloudDataset, Given, checked_labels, require_finite
from surefoot.data._dataset import LazySplit, Sample
from surefoot.data._points.clouds import Cloud, Facts, LabelTable, cloud_of, read_cloud, stored_labels
from surefoot.data._points.photos import Photo, given_photos, photos_in_memory
from surefoot.data._registry import formats
from surefoot.data._report import Finding
from surefoot.data._samples import as_sample, naming
from surefoot.errors import InputError

_IN_MEMORY = "the cloud"


@dataclass(eq=False, repr=False)
class Scene(Sample):
    """
    Attributes:
        source: What messages call it. Unless it has `read`, this is the file of its points.
        label_file: Where its labels are, if not in the cloud.
        photos: As listed, all those of its drive; in a checked dataset, those that were chosen for it.
        pose: From the cloud to the world.
        frame: Its number, if it is one scan of a drive.
        table: What its stored labels mean. Without one, it has no `labels`.
        read: For a user's sample, gives its cloud, of which `digest` is.
        given: That sample, if it has views.
    """

    name: str
    source: Path
    label_file: Path | None = None
    photos: Sequence[Photo] = ()
    pose: np.ndarray = field(default_factory=partial(np.eye, 4))
    frame: int | None = None
    table: LabelTable | None = None
    read: Callable[[], Cloud] | None = None
    digest: str = ""
    given: Given | None = None
    facts: Facts | None = None

    @property
    def points(self) -> np.ndarray:
        """`(P, 3)`, then intensity and colour where it has them. Some points may not be finite."""
        return self.cloud().rows()

    @property  # type: ignore[misc]
    def labels(self) -> np.ndarray | None:
        return self.labels_of(self.cloud(), self.table).astype(np.int64) if self.table else None

    @property
    def views(self) -> Sequence[tuple[Any, np.ndarray]]:  # type: ignore[override]
        return LazySplit(self._view, str, range(len(self.photos)))

    @property
    def files(self) -> list[Path]:
        return [self.source, self.label_file] if self.label_file else [self.source]

    def cloud(self) -> Cloud:
        return self.read() if self.read else read_cloud(self.source)

    def labels_of(self, cloud: Cloud, table: LabelTable) -> np.ndarray:
        """`(P,)` int16."""
        return table.labels(stored_labels(cloud, self.source, self.label_file), self.files[-1])

    def _view(self, index: int) -> tuple[Any, np.ndarray]:
        return self.photos[index].camera(self.pose, np.zeros(3)), self.photos[index].read()


class PointDataset(CloudDataset):
    """Its splits are tuples of scenes. A format may register a subclass, made from a root, as its `read`."""

    task = "points"

    def __init__(self, splits: Mapping[str, Sequence[Scene]], table: LabelTable) -> None:
        super().__init__(splits, table.classes)
        self.table = table

    def with_photos(
        self, scenes: Sequence[Scene], cameras: Sequence[int] | None, findings: list[Finding]
    ) -> list[Scene]:
        """Each scene with every image that may see it, from those `cameras`. Adds to `findings`."""
        if cameras:
            hint = "Leave it out: every view of a sample is used."
            raise InputError("this dataset has no numbered cameras", argument="cameras", hint=hint)
        posed = []
        for scene in scenes:
            try:
                posed.append(replace(scene, photos=given_photos(scene.given)) if scene.given else scene)
            except InputError as error:
                findings.append(Finding.of(scene.source, error))
                posed.append(scene)
        return posed

    @staticmethod
    def result_file(folder: Path, scene: Scene) -> tuple[Path, type[np.integer]]:
        """Where a scene's predicted labels go, and their type."""
        return folder / "predictions" / f"{scene.name}.npy", np.int16

    def _conform(self, sample: Any, source: str) -> Sample:
        with naming(source):
            made = as_sample(sample, ("points", "labels"))
            points = cloud_of(rows := made.points).points
            require_finite(rows)
            labels = checked_labels(made.labels, len(points), "point", self.classes)
        return Sample(points=rows, labels=labels, views=made.views, name=made.name)


def result_file(format: str | None, folder: Path, scene: Scene) -> tuple[Path, type[np.integer]]:
    """That of the `format` of this name, or the plain one if it has none or is not installed."""
    found = formats("points").get(format or "")
    return getattr(found and found.read, "result_file", PointDataset.result_file)(folder, scene)


def scene_in_memory(sample: Any, views: Sequence[Any], attributes: Sequence[str]) -> tuple[Scene, Cloud]:
    """To predict on. Unless it is a `Sample`, its columns are x, y, z and the `attributes` of the model."""
    with naming("predict"):
        if isinstance(sample, Scene) and not views:
            return sample, sample.cloud()
        if isinstance(sample, Sample):
            cloud, views = cloud_of(sample._given()["points"]), views or sample.views
        else:
            cloud = cloud_of(sample, attributes)
        return Scene(_IN_MEMORY, Path(_IN_MEMORY), photos=photos_in_memory(views)), cloud
