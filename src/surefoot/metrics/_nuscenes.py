"""nuScenes' mAP and NDS, from its own devkit.

The devkit filters, matches and scores. Its `NuScenes` is not loaded, since that would take many gigabytes
beside a run in training, and could not score part of a split.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np

from surefoot.data._lidar.nuscenes import ATTRIBUTES, BICYCLE_RACK, CATEGORIES, CLASSES, Found, KeyFrame
from surefoot.metrics._metric import Metric, Scores

# With its dependencies, the devkit would take NumPy back to version 1.
INSTALL = 'Run: pip install "surefoot[nuscenes]" && pip install --no-deps nuscenes-devkit==1.2.0'
_MODULES = ("nuscenes", "cachetools", "pyquaternion", "sklearn", "tqdm")
_ERRORS = {
    "trans_err": ("translation", "ate"),
    "scale_err": ("scale", "ase"),
    "orient_err": ("orientation", "aoe"),
    "vel_err": ("velocity", "ave"),
    "attr_err": ("attribute", "aae"),
}


def has_devkit() -> bool:
    return all(map(find_spec, _MODULES))


class NuScenesScores(Scores):
    """The errors are in their own units, so tables in percent leave them out."""

    _aliases = tuple(prefix + short for _, short in _ERRORS.values() for prefix in ("", "m"))


class NuScenesAP(Metric):
    """Its samples are `KeyFrame`s. The means are over all ten classes, whichever the model has."""

    def update(self, prediction: Any, sample: KeyFrame) -> None:
        tables, own = sample.download.tables, sample.annotations
        truth = tables.cuboids[own], tables.categories[own], tables.attributes[own], tables.points[own].sum(1)
        self._records.append((sample.row, Found.of(sample, prediction), tables.egos[sample.row], truth))

    def compute(self) -> Scores:
        from nuscenes.eval.common.config import config_factory
        from nuscenes.eval.common.data_classes import EvalBoxes
        from nuscenes.eval.common.loaders import filter_eval_boxes
        from nuscenes.eval.detection.data_classes import DetectionBox
        from nuscenes.eval.detection.evaluate import DetectionEval

        config, true, predicted = config_factory("detection_cvpr_2019"), EvalBoxes(), EvalBoxes()
        records: dict[Any, Any] = {}  # All that the filter looks up: each sample's bicycle racks.
        # In the tables' order, which decides ties, however the ranks shared them.
        for _, found, ego, truth in sorted(self._records, key=lambda record: record[0]):
            objects = _annotations(found.token, *truth)
            racks = [one for one in objects if one["category_name"] == BICYCLE_RACK]
            racks_by_token = {(found.token, place): rack for place, rack in enumerate(racks)}
            records |= {found.token: {"anns": [*racks_by_token]}} | racks_by_token
            for boxes, own in ((true, objects), (predicted, found.records(self.classes))):
                placed = [
                    one | {"ego_translation": one["translation"] - ego}
                    for one in own
                    if one["detection_name"]
                ]
                boxes.add_boxes(found.token, [*map(DetectionBox.deserialize, placed)])
        tables = SimpleNamespace(get=lambda _table, token: records[token])
        for boxes in (true, predicted):
            if any(boxes.boxes.values()):  # The filter raises if there are none.
                filter_eval_boxes(tables, boxes, config.class_range)
        evaluation = SimpleNamespace(cfg=config, gt_boxes=true, pred_boxes=predicted, verbose=False)
        return _scores(DetectionEval.evaluate(evaluation)[0].serialize())


def _annotations(token: str, *columns: np.ndarray) -> Sequence[dict[str, Any]]:
    categories = [*CATEGORIES.items()]
    return [
        {"sample_token": token, "translation": row[:3], "size": row[3:6], "rotation": row[6:10]}
        | {"velocity": row[10:], "num_pts": points, "attribute_name": (*ATTRIBUTES, "")[attribute]}
        | dict(zip(("category_name", "detection_name"), categories[category], strict=True))
        for row, category, attribute, points in zip(*(column.tolist() for column in columns), strict=True)
        if category >= 0
    ]


def _scores(official: dict[str, Any]) -> Scores:
    summary = {"nds": 100 * official["nd_score"], "map": 100 * official["mean_ap"]}
    summary |= {name: 100 * official["tp_scores"][key] for key, (name, _) in _ERRORS.items()}
    summary |= {f"m{short}": official["tp_errors"][key] for key, (_, short) in _ERRORS.items()}
    per_class = {
        name: {"ap": 100 * float(official["mean_dist_aps"][name])}
        | {f"ap_{distance:g}m": 100 * ap for distance, ap in official["label_aps"][name].items()}
        | {short: official["label_tp_errors"][name][key] for key, (_, short) in _ERRORS.items()}
        for name in CLASSES
    }
    return NuScenesScores(summary, per_class)
