"""The pictures in a run's report."""

from collections.abc import Sequence

import numpy as np

from surefoot._engine.task import Gallery
from surefoot._tasks.pictures import side_by_side
from surefoot._tasks.points.drawing import NO_LABEL, Painter, palette
from surefoot._tasks.points.inference import Inference
from surefoot.data._points.clouds import LabelTable
from surefoot.data._points.store import Entry

_PICTURES = 4
_WIDTH = 720


def make_gallery(inference: Inference, entries: Sequence[Entry], table: LabelTable, split: str) -> Gallery:
    colours, pictures = palette(table), []
    for index in np.unique(np.linspace(0, len(entries) - 1, _PICTURES).astype(int)):
        prepared = entries[index].open()
        painter, labels = (
            Painter(prepared, colours, _WIDTH),
            (prepared.voxels.labels, inference.voxel_labels(prepared)),
        )
        pictures.append((prepared.scene.name, side_by_side(*map(painter.draw, labels))))
    note = f"Clouds of the {split} split: the labels, and then the prediction."
    return Gallery(pictures, note, [*zip(table.classes, colours, strict=True), ("no label", NO_LABEL)])
