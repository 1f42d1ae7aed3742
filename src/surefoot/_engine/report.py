"""A run's report: one HTML file that needs neither a network nor scripts."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from surefoot._engine.scores import class_metrics, format_score, metric_title, summary_shown
from surefoot._files import atomic_path
from surefoot.metrics import Scores

_MAX_CURVE_POINTS = 400
_MAX_MARKED_POINTS = 25
_MAX_PICTURE_SIZE = (1600, 1600)
_TRAINING_COLOUR = "#2f6690"
_VALIDATION_COLOUR = "#1c7c62"


@dataclass(frozen=True)
class _Curve:
    group: str
    title: str
    latest: str
    uri: str


def write_report(
    path: Path,
    *,
    title: str,
    facts: Mapping[str, str],
    settings: Mapping[str, object],
    history: Sequence[Mapping[str, float]],
    scores: Scores | None,
    scores_title: str,
    pictures: Sequence[tuple[str, np.ndarray]],
    picture_note: str = "",
    legend: Sequence[tuple[str, tuple[int, int, int]]] = (),
) -> None:
    """Write the report atomically, leaving out the sections that have nothing to show.

    Each row of `history` holds "step" and any of the curves' keys, such as "train/loss". `pictures` pairs
    captions with RGB uint8 arrays, and `legend` names their colours.
    """
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        metric_title=metric_title,
        score=format_score,
        bar_length=_bar_length,
        class_metrics=class_metrics,
        summary_shown=summary_shown,
    )
    template = resources.files("surefoot._engine").joinpath("report.html.jinja").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        title=title,
        facts=facts,
        settings={name: _format_setting(value) for name, value in settings.items()},
        curves=_curves(history, [f"val/{metric}" for metric in (scores._aliases if scores else ())]),
        scores=scores,
        scores_title=scores_title,
        degrees=scores._degrees if scores else (),
        pictures=[(caption, _jpeg_uri(rgb)) for caption, rgb in pictures],
        picture_note=picture_note,
        legend=[(name, "#{:02x}{:02x}{:02x}".format(*colour)) for name, colour in legend],
    )
    with atomic_path(path) as scratch:
        # A file name that is not valid Unicode should not cost the whole report.
        scratch.write_text(page, encoding="utf-8", errors="replace")


def _curves(history: Sequence[Mapping[str, float]], left_out: Sequence[str]) -> list[_Curve]:
    # Keyed by step, so that steps logged again after a resume replace the earlier ones.
    series: dict[str, dict[float, float]] = defaultdict(dict)
    for row in history:
        step = row["step"]
        for key, value in row.items():
            if key not in ("step", *left_out) and math.isfinite(value):
                series[key][step] = value
    last_step = max((max(points) for points in series.values()), default=0)
    curves = []
    for key, points in series.items():
        group, _, metric = key.rpartition("/")
        steps = sorted(points)
        values = np.array([points[step] for step in steps], dtype=np.float64)
        colour = _TRAINING_COLOUR if group == "train" else _VALIDATION_COLOUR
        svg = _plot(np.array(steps), values, last_step, colour)
        curves.append(_Curve(group, metric_title(metric), _format_number(values[-1]), _uri("svg+xml", svg)))
    return curves


def _plot(steps: np.ndarray, values: np.ndarray, last_step: float, colour: str) -> bytes:
    from matplotlib import rc_context, style
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    # The user's matplotlibrc is set aside: it may ask for LaTeX, or for white text.
    with style.context("default"), rc_context({"svg.fonttype": "none", "svg.hashsalt": "surefoot"}):
        figure = Figure(figsize=(3.4, 1.9))
        axes = figure.add_axes((0.15, 0.13, 0.79, 0.82))
        if len(steps) > _MAX_CURVE_POINTS:
            # A line of means, in a band from lowest to highest so that no spike is hidden.
            starts = np.linspace(0, len(steps), _MAX_CURVE_POINTS, endpoint=False, dtype=int)
            counts = np.diff(starts, append=len(steps))
            lowest, highest = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
            steps, values = np.add.reduceat(steps, starts) / counts, np.add.reduceat(values, starts) / counts
            axes.fill_between(steps, lowest, highest, color=colour, alpha=0.2, linewidth=0)
        marker = "o" if len(steps) <= _MAX_MARKED_POINTS else ""
        axes.plot(steps, values, color=colour, linewidth=1.3, marker=marker, markersize=3, clip_on=False)
        axes.set_xlim(0, max(last_step, 1))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_formatter(lambda value, _: _format_number(value))
        axes.tick_params(length=0, labelsize=8, labelcolor="#66707a")
        axes.grid(axis="y", color="#e6e9ec", linewidth=0.7)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.spines["bottom"].set_color("#c3c9cf")
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None})
    return svg.getvalue()


def _jpeg_uri(rgb: np.ndarray) -> str:
    picture = Image.fromarray(rgb)
    picture.thumbnail(_MAX_PICTURE_SIZE)
    jpeg = io.BytesIO()
    picture.save(jpeg, format="JPEG", quality=85)
    return _uri("jpeg", jpeg.getvalue())


def _uri(image_type: str, data: bytes) -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(data).decode('ascii')}"


def _bar_length(score: float | None) -> str:
    return f"{min(score, 100):.1f}%" if score is not None and score > 0 else "0"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.4g}"


def _format_setting(value: object) -> str:
    """Spelt as in a settings file."""
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_format_setting, value))}]"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
