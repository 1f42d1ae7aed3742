import io
import json
import math

import numpy as np
from rich.console import Console

from surefoot._engine.scores import score_table
from surefoot.metrics import Scores

SCORES = Scores(
    {"miou": 48.25, "pixel_accuracy": 90.0},
    {"road": {"iou": 96.5, "accuracy": 98.0}, "per_class": {"iou": 0.0, "accuracy": None}},
)


def printed_lines(scores):
    output = io.StringIO()
    Console(file=output, width=100, force_terminal=False).print(score_table(scores))
    return [" ".join(line.split()) for line in output.getvalue().splitlines()]


def test_json_starts_with_the_headline():
    data = json.loads(json.dumps(SCORES.to_json()))
    assert list(data) == ["miou", "pixel_accuracy", "per_class"]
    assert data["per_class"] == SCORES.per_class == SCORES["per_class"]
    assert SCORES.headline == ("miou", 48.25)


def test_json_is_strict():
    scores = Scores({"miou": math.nan, "other": np.float32(1.5)}, {"road": {"iou": math.inf}})
    data = json.loads(json.dumps(scores.to_json(), allow_nan=False))
    assert data == {"miou": None, "other": 1.5, "per_class": {"road": {"iou": None}}}


def test_table_has_readable_titles():
    rows = {
        "Class IoU Accuracy",
        "road 96.50 98.00",
        "per_class 0.00 n/a",
        "mIoU 48.25",
        "Pixel accuracy 90.00",
    }
    assert rows <= set(printed_lines(SCORES))


def test_class_names_stay_text_in_the_terminal():
    scores = Scores({"miou": 1.0}, {"[/bold] :car: \x1b[2J": {"iou": 1.0}})
    assert r"[/bold] :car: \x1b[2J 1.00" in printed_lines(scores)
