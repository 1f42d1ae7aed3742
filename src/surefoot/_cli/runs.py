"""`surefoot train`, `eval` and `predict`."""

import os
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from surefoot._engine.overrides import parse_assignments, setting_name
from surefoot._engine.terminal import printable
from surefoot._files import user_path

if TYPE_CHECKING:
    from surefoot._engine.scores import Scores

_MODELS = (
    "Segmentation: fast_scnn, bisenetv2, icnet, lraspp, pspnet. "
    "Rotated boxes: oriented_rcnn, rotated_faster_rcnn. LiDAR boxes: pointpillars. "
    "Point labels: sparse_unet, deepviewagg."
)
Data = Annotated[Path, Option(help="The dataset's folder.")]
Run = Annotated[Path, Argument(help="A run's folder, or its model.safetensors.")]
Format = Annotated[str | None, Option(help="The dataset's format, if its layout is not recognised.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. The default is a GPU if there is one.")]
Assignments = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings to change.")]


def train(
    model: Annotated[str, Argument(help=_MODELS)],
    data: Data,
    out: Annotated[Path, Option(help="The run's folder.")],
    settings: Assignments = None,
    steps: Annotated[int | None, Option(help="The default is the recipe's epochs over the data.")] = None,
    batch_size: Annotated[int | None, Option(help="Samples a step, over all ranks together.")] = None,
    device: Device = None,
    seed: Annotated[int | None, Option(help="Decides the first weights, the order and the crops.")] = None,
    checkpoint_every: Annotated[int | None, Option(help="Steps between checkpoints.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out, if there is one.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    config: Annotated[Path | None, Option(help="A YAML file of settings.")] = None,
    format: Format = None,
) -> None:
    """Check a dataset and train a model on it. Under torchrun, on several GPUs or machines."""
    from surefoot._engine.config_file import read_config

    flags = {"steps": steps, "batch_size": batch_size, "seed": seed, "checkpoint_every": checkpoint_every}
    words = [*(settings or ()), *(f"{name}={value}" for name, value in flags.items() if value is not None)]
    assigned, from_file = parse_assignments(words), read_config(config) if config else {}

    from surefoot._tasks import jobs

    if config:
        jobs.check_settings(model, from_file, source=config)
    if "epochs" in assigned:
        from_file.pop("steps", None)  # It would outrank them.
    overrides = {**from_file, **assigned}
    scores = jobs.train(
        model, data, out, overrides, format=format, device=device, resume=resume, overwrite=overwrite
    )
    if scores:
        print_scores(scores)
    _say(f"The model is in {out / 'model.safetensors'}, and its report in {out / 'report.html'}.")


def evaluate(
    run: Run,
    data: Data,
    settings: Assignments = None,
    split: Annotated[str, Option(help="train, val or test.")] = "val",
    json: Annotated[bool, Option("--json", help="Print the scores as one JSON object.")] = False,
    device: Device = None,
    format: Format = None,
) -> None:
    """Score a run on a labelled split."""
    overrides = parse_assignments(settings or ())
    from surefoot._tasks.jobs import naming_other_tasks, open_predictor

    with open_predictor(run, overrides, device) as predictor, naming_other_tasks(data, format):
        scores = predictor.evaluate(data, format, split)
    print_scores(scores, json=json)


def predict(
    run: Run,
    inputs: Annotated[list[str], Argument(help="Images or scans, folders of them, and KEY=VALUE settings.")],
    out: Annotated[Path, Option(help="The folder for the results.")],
    device: Device = None,
) -> None:
    """Write each sample's mask, boxes or point labels, and a picture of them."""
    words = list(filter(_is_assignment, inputs))
    paths = [user_path(word) for word in inputs if word not in words]
    if not paths:
        raise typer.BadParameter("give at least one image or folder", param_hint="INPUTS")
    overrides = parse_assignments(words)
    from surefoot._tasks.jobs import open_predictor

    with open_predictor(run, overrides, device) as predictor:
        count = predictor.predict(paths, out)
    _say(f"Wrote the results for {count} {predictor.noun}{'s' * (count != 1)} to {out}.")


def _is_assignment(word: str) -> bool:
    key, equals, _ = word.partition("=")
    return bool(equals) and setting_name(key).isidentifier() and not Path(word).exists()


def print_scores(scores: "Scores", *, json: bool = False) -> None:
    from rich.console import Console

    if json:
        _say(dumps(scores.to_json()))
    else:
        Console(quiet=not _is_main_rank()).print(scores.table())


def _say(line: str) -> None:
    if _is_main_rank():
        print(printable(line))


def _is_main_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"
