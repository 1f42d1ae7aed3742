"""`surefoot train`, `eval` and `models`."""

import os
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from surefoot._engine.overrides import parse_assignments
from surefoot._engine.terminal import printable

if TYPE_CHECKING:
    from surefoot.metrics import Scores

_MODELS = "Such as vit_segmenter, oriented_rcnn, pointpillars or sparse_unet. `surefoot models` lists all."

Data = Annotated[Path | None, Option(help="The dataset's folder. A run remembers its own.")]
Run = Annotated[Path, Argument(help="A run's folder, or a file of its weights.")]
Format = Annotated[
    str | None, Option(help="The dataset's format, if its layout is not recognised. A run remembers its own.")
]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. The default is a GPU if there is one.")]
Assignments = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings to change.")]


def train(
    model: Annotated[str, Argument(help=_MODELS)],
    out: Annotated[Path, Option(help="The run's folder.")],
    settings: Assignments = None,
    data: Data = None,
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
    from surefoot.models._spec import model_spec

    spec = model_spec(model)
    from_file, assigned = jobs.check_settings(spec, from_file, config), jobs.check_settings(spec, assigned)
    if "epochs" in assigned:
        from_file.pop("steps", None)  # It would outrank them.
    scores = jobs.train(
        spec,
        data,
        out,
        from_file | assigned,
        format=format,
        device=device,
        resume=resume,
        overwrite=overwrite,
        config=config,
    )
    if scores:
        print_scores(scores)
    say(f"The model is in {out / 'model.safetensors'}, and its report in {out / 'report.html'}.")


def evaluate(
    run: Run,
    settings: Assignments = None,
    data: Data = None,
    split: Annotated[str, Option(help="train, val or test.")] = "val",
    json: Annotated[bool, Option("--json", help="Print the scores as one JSON object.")] = False,
    device: Device = None,
    format: Format = None,
) -> None:
    """Score a run on a labelled split."""
    overrides = parse_assignments(settings or ())
    from surefoot._tasks import jobs

    with jobs.opened(run, overrides, device) as task:
        scores = jobs.evaluate(task, data, format, split)
    print_scores(scores, json=json)


def models() -> None:
    """List the models of each task, those of installed plugins included."""
    from surefoot._plugins import TASKS
    from surefoot.models import list_models

    for task in TASKS:
        say(f"{task}: {', '.join(list_models(task))}")


def print_scores(scores: "Scores", *, json: bool = False) -> None:
    from rich.console import Console

    from surefoot._engine.scores import score_table

    if json:
        say(dumps(scores.to_json()))
    else:
        Console(quiet=not _is_main_rank()).print(score_table(scores))


def say(line: str) -> None:
    if _is_main_rank():
        print(printable(line))


def _is_main_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"
