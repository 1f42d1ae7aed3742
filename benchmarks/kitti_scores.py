"""PointPillars, trained and scored on the same few KITTI frames, beside what their own labels score."""

import argparse
import json
from pathlib import Path

from benchmarks.camvid import timed
from benchmarks.measure import Table

RECIPES = {"cars": ["classes=Car"], "three-classes": []}
DIFFICULTIES = ("easy", "moderate", "hard")
LEAST_SHARE = 0.9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder in KITTI's layout, with train and val splits.")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="Changes to the recipe.")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["cars"])
    parser.add_argument("--out", type=Path, default=Path("runs/kitti"))
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_intermixed_args()
    data, device = arguments.data, ("--device", arguments.device)
    labels = data / "training/label_2"
    best = _car_scores(labels, labels, device)

    columns = ("Recipe", "Training seconds", "Difficulty", "Car 3D AP R40", "The labels", "Share")
    table = Table(*columns, hardware="CPU" if arguments.device == "cpu" else None)
    for recipe in arguments.recipes:
        run, results = arguments.out / recipe, arguments.out / f"{recipe}-results"
        settings = ["train_split=trainval", "eval_every=0", *RECIPES[recipe], *arguments.settings]
        _, seconds = timed(
            "surefoot",
            "train",
            "pointpillars",
            "--data",
            data,
            "--out",
            run,
            "--overwrite",
            *device,
            *settings,
        )
        timed("surefoot", "predict", run, data / "training", "--out", results, *device)
        for difficulty, score, most in zip(
            DIFFICULTIES, _car_scores(labels, results, device), best, strict=True
        ):
            figures = f"{score:.2f}", f"{most:.2f}", f"{score / most:.0%}"
            table.add(recipe, f"{seconds:.0f}", difficulty, *figures, met=score >= LEAST_SHARE * most)
    print(f"\nThe pictures are under {arguments.out}.")
    table.finish()


def _car_scores(labels: Path, results: Path, device: tuple[str, str]) -> list[float]:
    words = ["--labels", labels, "--results", results, "--classes", "Car", "--json", *device]
    return json.loads(timed("surefoot", "score", "kitti", *words)[0])["Car"]["3d"]["r40"]


if __name__ == "__main__":
    main()
