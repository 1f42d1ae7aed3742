"""A trained detector, for `eval` and `predict`."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from surefoot._engine.overrides import override
from surefoot._engine.scores import Scores
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World
from surefoot._stored import Stored, save_json, writing
from surefoot._tasks.arrays import as_image
from surefoot._tasks.inputs import find_images
from surefoot._tasks.pictures import write_picture
from surefoot._tasks.pixels import Normalizer
from surefoot._tasks.prefetch import prefetch
from surefoot._tasks.rotated.drawing import draw_boxes
from surefoot._tasks.rotated.evaluation import evaluate
from surefoot._tasks.rotated.inference import Inference, Outlines, outlines
from surefoot._tasks.rotated.settings import InferenceSettings
from surefoot._tasks.trained import trained_model, trained_settings
from surefoot.data._io.images import read_image
from surefoot.data._registry import read_dataset
from surefoot.data._rotated import check
from surefoot.data._rotated.results import write_results
from surefoot.structures import Detections

_LONGEST_PICTURE = 8192


class RotatedPredictor:
    noun = "image"

    def __init__(
        self, stored: Stored, overrides: Mapping[str, object], world: World, terminal: Terminal
    ) -> None:
        header = stored.header
        self._classes, self._world, self._terminal = tuple(header["classes"]), world, terminal

        settings = trained_settings(InferenceSettings, stored, overrides)
        if settings.resize == "auto":
            settings = override(settings, {"resize": header["settings"]["resize"]})
        model = trained_model(stored, world.device, proposals=settings.proposals)
        normalize = Normalizer(world.device, header["mean"], header["std"])
        self._inference = Inference(model, normalize, settings, world.device)

    def evaluate(self, data: Path, format: str | None, split: str) -> Scores:
        with self._terminal.bar("Checking the dataset") as progress:
            dataset = self._world.main_first(lambda: check(read_dataset(data, "rotated", format), progress))
        dataset.report.raise_for_errors()
        with self._terminal.bar("Scoring") as progress:
            return evaluate(
                self._inference, dataset._with_classes(self._classes), split, self._world, progress
            )

    def predict(self, inputs: Sequence[Path], out: Path) -> int:
        """Write `Task1_CLASS.txt`, `detections/NAME.json` and `overlays/NAME.jpg` under `out`."""
        named = find_images(inputs, skip=[out / "overlays"])
        with writing(out, "detections"):
            out.mkdir(parents=True, exist_ok=True)
        own = self._world.share(list(named))
        threads = min(self._world.cores, 4)
        images = prefetch(read_image, (named[name] for name in own), threads)
        found = (
            (name, named[name], image, self._inference.detect(image))
            for name, image in zip(own, images, strict=True)
        )
        results: list[Outlines] = []
        with self._terminal.bar("Predicting") as progress:
            for result in prefetch(lambda each: self._write(out, *each), found, threads):
                results.append(result)
                progress(len(results), len(own))
        listed = dict(zip(_short_names(list(named)), self._world.join_shares(results), strict=True))
        self._world.from_main(lambda: write_results(out, self._classes, listed))
        return len(named)

    def predict_array(self, sample: object) -> Detections:
        return self._inference.detect(as_image(sample))

    def _write(self, out: Path, name: str, source: Path, image: np.ndarray, found: Detections) -> Outlines:
        result, (height, width) = outlines(found), image.shape[:2]
        drawn = result.from_score(self._inference.settings.min_drawn_score)
        long_side = min(max(height, width), _LONGEST_PICTURE)
        picture = draw_boxes(
            image, drawn.polygons, drawn.labels, self._classes, drawn.scores, long_side=long_side
        )
        record = {
            "image": str(source),
            "width": width,
            "height": height,
            "objects": self._objects(found, result),
        }
        json_path, picture_path = out / "detections" / f"{name}.json", out / "overlays" / f"{name}.jpg"
        with writing(out, "detections"):
            for path in (json_path, picture_path):
                path.parent.mkdir(parents=True, exist_ok=True)
            write_picture(picture_path, picture)
        save_json(json_path, "detections", record)
        return result

    def _objects(self, found: Detections, result: Outlines) -> list[dict[str, object]]:
        boxes = found.boxes.double().numpy()
        columns = (
            result.labels,
            result.scores.astype(float).round(6),
            np.hstack([boxes[:, :4].round(2), boxes[:, 4:].round(5)]),
            result.polygons.reshape(-1, 8).round(2),
        )
        return [
            {"class": self._classes[label], "label": label, "score": score, "box": box, "polygon": polygon}
            for label, score, box, polygon in zip(*(column.tolist() for column in columns), strict=True)
        ]


def _short_names(names: list[str]) -> list[str]:
    """DOTA knows an image by its file's name alone, so folders are kept only if they are needed."""
    short = [PurePosixPath(name).name for name in names]
    return short if len(set(short)) == len(short) else names
