"""A trained segmenter, for `eval` and `predict`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from surefoot._engine.overrides import override
from surefoot._engine.scores import Scores
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World
from surefoot._stored import Stored
from surefoot._tasks.arrays import as_image
from surefoot._tasks.inputs import find_images
from surefoot._tasks.pictures import write_picture
from surefoot._tasks.pixels import Normalizer
from surefoot._tasks.prefetch import prefetch
from surefoot._tasks.segmentation.drawing import overlay, write_mask
from surefoot._tasks.segmentation.evaluation import evaluate
from surefoot._tasks.segmentation.inference import Inference
from surefoot._tasks.segmentation.settings import InferenceSettings
from surefoot._tasks.trained import trained_model, trained_settings
from surefoot.data._io.images import read_image
from surefoot.data._registry import read_dataset
from surefoot.data._segmentation import check
from surefoot.errors import InputError


class SegmentationPredictor:
    noun = "image"

    def __init__(
        self, stored: Stored, overrides: Mapping[str, object], world: World, terminal: Terminal
    ) -> None:
        header = stored.header
        self._classes, self._mask_values = tuple(header["classes"]), tuple(header["mask_values"])
        self._palette = tuple(tuple(colour) for colour in header["palette"])
        self._world, self._terminal = world, terminal

        settings = inference_settings(stored, overrides)
        model = trained_model(stored, world.device)
        normalize = Normalizer(world.device, header["mean"], header["std"])
        self._inference = Inference(model, normalize, settings, world.device)

    def evaluate(self, data: Path, format: str | None, split: str) -> Scores:
        with self._terminal.bar("Checking the dataset") as progress:
            listed = read_dataset(data, "segmentation", format)
            dataset = self._world.main_first(lambda: check(listed, progress, only=split))
        dataset._with_classes(self._classes).report.raise_for_errors()
        with self._terminal.bar("Scoring") as progress:
            return evaluate(self._inference, dataset, split, self._world, progress)

    def predict(self, inputs: Sequence[Path], out: Path) -> int:
        """Write `masks/NAME.png` and `overlays/NAME.jpg` under `out`. Returns the number of images."""
        named = find_images(inputs, skip=(out / "masks", out / "overlays"))
        _claim_results_folder(out)
        own = self._world.share(list(named.items()))
        threads = min(self._world.cores, 4)
        images = prefetch(read_image, (path for _, path in own), threads)
        results = (
            (name, image, self._inference.labels(image)) for (name, _), image in zip(own, images, strict=True)
        )
        with self._terminal.bar("Predicting") as progress:
            for done, _ in enumerate(prefetch(lambda result: self._write(out, *result), results, threads), 1):
                progress(done, len(own))
        return len(named)

    def predict_array(self, sample: object) -> np.ndarray:
        return self._inference.labels(as_image(sample))

    def _write(self, out: Path, name: str, image: np.ndarray, labels: np.ndarray) -> None:
        mask, picture = out / "masks" / f"{name}.png", out / "overlays" / f"{name}.jpg"
        for path in (mask, picture):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_mask(mask, labels, self._mask_values, self._palette)
        write_picture(picture, overlay(image, labels, self._palette))


def inference_settings(stored: Stored, overrides: Mapping[str, object]) -> InferenceSettings:
    settings, trained = trained_settings(InferenceSettings, stored, overrides), stored.header["settings"]
    if settings.short_side == "auto":
        settings = override(settings, {"short_side": trained["short_side"]})
    return override(settings, {"window": settings.window or trained["window"]})


def _claim_results_folder(out: Path) -> None:
    """A dataset has a `masks` folder too, and predictions must never replace its labels."""
    if (out / "masks").exists() and not (out / "overlays").exists():
        hint = "They may be labels, so nothing was written. Choose another --out."
        raise InputError("holds masks that `surefoot predict` did not write", source=out, hint=hint)
    (out / "overlays").mkdir(parents=True, exist_ok=True)
