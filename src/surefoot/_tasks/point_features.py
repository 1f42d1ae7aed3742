"""Choosing the features of a point model, from its settings and the training clouds, and measuring them."""

from typing import Any

from surefoot._engine.user_code import Source
from surefoot.data._points.dataset import is_las, moments_of
from surefoot.data._points.features import SWITCHED, Features, columns_of, feature_names
from surefoot.data._report import first_few
from surefoot.errors import InputError


def asked_features(settings: Any) -> tuple[str, ...]:
    """Those that are listed or switched on. Once settings are fitted, these are the model's."""
    listed = () if settings.features in ("auto", None) else settings.features
    return feature_names([*listed, *(name for name in SWITCHED if getattr(settings, name) is True)])


def fit_features(settings: Any, source: Source) -> Features:
    dataset, names = source.dataset, asked_features(settings)
    facts, available = [scene.facts for scene in source.samples], dataset.report.features
    before = source.resumed["settings"].get("features") if source.resumed else None
    if before is not None and tuple(before) != names:
        problem = f"the run takes {first_few(before) or 'no features'}, and cannot go on with others"
        raise InputError(problem, argument="features", hint="Start a new run with another --out.")
    for name in names:
        if name in SWITCHED and getattr(settings, name) is False and dataset.defaults.get(name) is not False:
            raise InputError(f"features has {name}, but {name} is false", argument=name, hint="Keep one.")
        if name not in available:
            hint = f"Besides their labels, all of them have: {first_few(available, 30) or 'x, y and z'}."
            hint += " Where files do not name their columns, columns= does."
            argument = name if name in SWITCHED else "features"
            raise InputError(f"not every cloud has {name}", source=dataset.root, argument=argument, hint=hint)
    if settings.features == "auto":
        usual = [name for name in SWITCHED if getattr(settings, name) == "auto"]
        usual += [] if source.resumed or source.transform else dataset.also_takes
        # LAS has these fields whether or not anything was recorded in them.
        blank = dataset.report.constant if all(map(is_las, source.samples)) else ()
        names = feature_names([*names, *(name for name in usual if name in available and name not in blank)])
    if "normals" in names and source.transform:
        hint = "Leave normals out of features, or use the built-in augmentation, which rotates them."
        raise InputError("normals would not follow the transform", argument="features", hint=hint)
    if source.resumed:
        return Features(names, source.resumed.get("feature_scales", {}))
    # Weights that learnt from unscaled intensity go on with it. Others suit any sensor's, once it is scaled.
    if source.start and not source.start.get("feature_scales"):
        return Features(names)
    measured = {name: moments_of(facts, name) for name in names if len(columns_of([name])) == 1}
    return Features(names, {name: [mean, deviation or 1.0] for name, (mean, deviation) in measured.items()})
