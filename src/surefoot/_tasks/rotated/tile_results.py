"""Merging the result files of a dataset that was cut into tiles beforehand."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from surefoot import ops
from surefoot.data._rotated.results import ClassResults, read_results, write_results
from surefoot.errors import InputError

_TILE_NAME = re.compile(r"(.+)__([0-9]{1,9}(?:\.[0-9]+)?)__([0-9]{1,9})___([0-9]{1,9})")
_LEAST_TILE_SIDE = 32  # mmrotate writes the tile's side where the development kit writes the scale.


def merge_results(tiles: Path, out: Path, nms_iou: float) -> tuple[int, int]:
    """Returns the numbers of detections before and after."""
    if out.resolve() == tiles.resolve():
        raise InputError(
            "the merged files would replace the tiles' own", source=out, hint="Choose another --out."
        )
    files = read_results(tiles)
    rows: dict[str, list[int]] = defaultdict(list)
    placed = [_place(results) for results in files.values()]
    for row, image in enumerate(image for images, _ in placed for image in images):
        rows[image].append(row)
    polygons = np.concatenate([polygons for _, polygons in placed])
    scores = np.concatenate([results.scores for results in files.values()])
    labels = np.repeat(np.arange(len(files)), [len(results.scores) for results in files.values()])

    merged = {}
    for image, own in rows.items():
        boxes = ops.polygons_to_boxes(torch.from_numpy(polygons[own]))
        groups = torch.from_numpy(labels[own])
        best = ops.nms_rotated(boxes, torch.from_numpy(scores[own]), nms_iou, groups=groups)
        kept = np.array(own)[best.numpy()]
        merged[image] = polygons[kept], scores[kept], labels[kept]
    write_results(out, list(files), merged)
    return len(scores), sum(len(kept) for _, kept, _ in merged.values())


def _place(results: ClassResults) -> tuple[list[str], np.ndarray]:
    """Each detection's whole image, and its polygon there."""
    images, places = [], np.empty((len(results.images), 1, 3))
    for row, name in enumerate(results.images):
        match = _TILE_NAME.fullmatch(name)
        if not match or not float(match[2]):
            raise InputError(
                f"line {results.lines[row]}: {name!r} does not say where its tile lies",
                source=results.path,
                value=name,
                position=(int(results.lines[row]),),
                hint="Tiles are named IMAGE__SCALE__LEFT___TOP. Results for whole images need no merging.",
            )
        scale, left, top = map(float, match.groups()[1:])
        images.append(match[1])
        places[row] = left, top, scale if scale < _LEAST_TILE_SIDE else 1
    return images, (results.polygons + places[..., :2]) / places[..., 2:]
