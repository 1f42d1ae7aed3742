"""The result of an evaluation, whatever the task."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from rich import box
from rich.table import Table
from rich.text import Text

from surefoot._engine.terminal import printable

_SPELLINGS = {"miou": "mIoU", "iou": "IoU", "map": "mAP", "ap": "AP", "lr": "Learning rate"}
_SPELLINGS |= {word: word.upper() for word in ("2d", "3d", "bev", "ap25", "ap70")}
_MOST_WIDE_TITLES = 4  # More are stacked, to fit 80 columns.
_TITLES = {
    "ap75": "AP75",
    "ap50_95": "AP50:95",
    "ap_all_point": "AP all-point",
    "map_all_point": "mAP all-point",
}


@dataclass(frozen=True)
class Scores:
    """Scores in percent.

    Attributes:
        summary: Metric to value, with the headline first.
        per_class: Class name to metric to value, or to None where the metric is undefined.
    """

    summary: dict[str, float]
    per_class: dict[str, dict[str, float | None]]

    @property
    def headline(self) -> tuple[str, float]:
        return next(iter(self.summary.items()))

    @property
    def class_metrics(self) -> list[str]:
        """Every metric that any class has, in order of first appearance."""
        return list(dict.fromkeys(metric for row in self.per_class.values() for metric in row))

    def to_json(self) -> dict[str, Any]:
        """An object for `json.dumps`. JSON has no NaN, so a score that is not finite becomes None."""
        per_class = {name: _finite_row(row) for name, row in self.per_class.items()}
        return {**_finite_row(self.summary), "per_class": per_class}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        summary = {
            key: math.nan if value is None else value for key, value in data.items() if key != "per_class"
        }
        return cls(summary, {name: dict(row) for name, row in data["per_class"].items()})

    def table(self) -> Table:
        """One row per class, with the summary beneath, where it stays on screen after a long list."""
        summary = [f"{metric_title(key):<20}{format_score(value):>7}" for key, value in self.summary.items()]
        caption = Text("\n".join(f"  {line}" for line in summary))
        caption.stylize("bold", 0, len(caption.plain.partition("\n")[0]))
        table = Table(
            box=box.SIMPLE,
            caption=caption,
            caption_justify="left",
            caption_style="none",
            min_width=max(map(len, summary), default=0) + 4,
        )
        table.add_column("Class", overflow="fold")
        metrics = self.class_metrics
        space = " " if len(metrics) <= _MOST_WIDE_TITLES else "\n"
        for metric in metrics:
            table.add_column(Text(metric_title(metric).replace(" ", space)), justify="right", no_wrap=True)
        for name, row in self.per_class.items():
            table.add_row(Text(printable(name)), *(format_score(row.get(metric)) for metric in metrics))
        return table


def metric_title(key: str) -> str:
    """How a metric is shown: "miou" as "mIoU", "pixel_accuracy" as "Pixel accuracy"."""
    if key in _TITLES:
        return _TITLES[key]
    first, *rest = key.split("_")
    return " ".join(
        [_SPELLINGS.get(first, first.capitalize()), *(_SPELLINGS.get(word, word) for word in rest)]
    )


def format_score(value: float | None) -> str:
    return "n/a" if _finite(value) is None else f"{value:.2f}"


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _finite_row(row: Mapping[str, float | None]) -> dict[str, float | None]:
    return {metric: _finite(value) for metric, value in row.items()}
