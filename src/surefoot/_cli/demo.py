"""`surefoot demo`: the whole job, on data that it draws itself."""

from itertools import count
from pathlib import Path
from typing import Annotated

from typer import Option

from surefoot._cli.runs import Device, print_scores

_STEPS = {"cpu": 500, "cuda": 2000}


def demo(
    out: Annotated[Path | None, Option(help="Where to put everything. The default is surefoot-demo.")] = None,
    device: Device = None,
    steps: Annotated[int | None, Option(help="The default takes about two minutes on two cores.")] = None,
) -> None:
    """Generate a small street dataset, train a segmenter on it, score it and draw its predictions."""
    from surefoot._data.segmentation.synthetic import generate_streets
    from surefoot._engine.world import choose_device
    from surefoot._tasks import jobs

    steps = _STEPS[choose_device(device).type] if steps is None else steps
    out = _unused_folder(out or Path("surefoot-demo"))
    data, run, predictions = out / "streets", out / "run", out / "predictions"
    print(f"Drawing street scenes in {data}", flush=True)
    generate_streets(data, train=240, val=24)

    settings = {"steps": steps, "batch_size": 8, "lr": 8e-3, "scale": (0.9, 1.4)}
    if scores := jobs.train("fast_scnn", data, run, settings, device=device):
        print_scores(scores)
    with jobs.open_predictor(run, {}, device) as predictor:
        predictor.predict([data / "images" / "val"], predictions)
    print(f"Open {run / 'report.html'}, and see the pictures in {predictions / 'overlays'}.")
    print("To train on your own data: surefoot train fast_scnn --data FOLDER --out run")


def _unused_folder(wanted: Path) -> Path:
    """`wanted`, or a numbered folder inside it if an earlier demo is there."""
    candidates = (wanted if number == 1 else wanted / str(number) for number in count(1))
    return next(
        path
        for path in candidates
        if not any((path / name).exists() for name in ("streets", "run", "predictions"))
    )
