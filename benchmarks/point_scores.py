"""Each point segmenter, trained on a few SemanticKITTI scans and scored on them and on sequence 08."""

import argparse
import time
from pathlib import Path

import surefoot
from benchmarks.measure import Table
from surefoot._engine.overrides import parse_assignments

MODELS = ("sparse_unet", "deepviewagg")
LEAST_ACCURACY = 90
# A few scans are to be fitted in a few hundred steps, so they are varied less than by default.
RECIPE = {
    "steps": 250,
    "batch_size": 4,
    "lr": 8e-3,
    "voxel_size": 0.1,
    "flip": False,
    "warmup": 0.1,
    "rotate": 0.2,
    "scale": (0.95, 1.05),
    "frame_step": 4,
    "crop": (256, 640),
    "image_budget": 1.4,
    "eval_every": 0,
    "workers": 5,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder in SemanticKITTI's layout, with sequence 08.")
    parser.add_argument("words", nargs="*", metavar="MODEL | KEY=VALUE", help="The default is both models.")
    parser.add_argument("--out", type=Path, default=Path("runs/points"))
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_intermixed_args()
    data, device = arguments.data, arguments.device
    settings = RECIPE | parse_assignments([word for word in arguments.words if word not in MODELS])

    rows = []
    for model in [word for word in arguments.words if word in MODELS] or MODELS:
        run, started = arguments.out / model, time.perf_counter()
        held_out = surefoot.train(model, data, run, device=device, overwrite=True, **settings)
        seconds, trained = time.perf_counter() - started, surefoot.load(run, device=device)
        fitted = trained.evaluate(data, "train")
        trained.predict_files(data, out=arguments.out / f"{model}-predictions")
        rows.append((model, seconds, held_out["point_accuracy"], held_out["miou"], fitted["point_accuracy"]))

    columns = ("Model", "Training seconds", "Accuracy on 08", "mIoU on 08", "Accuracy on the training scans")
    table = Table(*columns, hardware="CPU" if device == "cpu" else None)
    for model, seconds, *scores in rows:
        table.add(
            model, f"{seconds:.0f}", *(f"{score:.1f}" for score in scores), met=scores[-1] >= LEAST_ACCURACY
        )
    print(f"\nThe runs and pictures are under {arguments.out}.")
    table.finish()


if __name__ == "__main__":
    main()
