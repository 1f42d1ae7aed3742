"""`surefoot train`, `eval`, `predict`, `export` and `models`."""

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
    from surefoot.metrics import Scores

_MODELS = "Such as fast_scnn, oriented_rcnn, pointpillars or sparse_unet. `surefoot models` lists them all."

Data = Annotated[Path, Option(help="The dataset's folder.")]
Run = Annotated[Path, Argument(help="A run's folder, or a file of its weights.")]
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
    from surefoot._tasks import jobs

    with jobs.opened(run, overrides, device) as task:
        scores = jobs.evaluate(task, data, format, split)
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
    from surefoot._engine.inference import predict_files
    from surefoot._tasks import jobs

    with jobs.opened(run, overrides, device) as task:
        count = predict_files(task, paths, out)
    _say(f"Wrote the results for {count} {task.noun}{'s' * (count != 1)} to {out}.")


def export(
    run: Run, out: Annotated[Path, Option(help="The file, ending in .onnx.")], settings: Assignments = None
) -> None:
    """Write a segmenter to ONNX: RGB bytes of any size go in, and masks come out."""
    overrides = parse_assignments(settings or ())

    from surefoot._engine.world import World, choose_device
    from surefoot._tasks import jobs

    task = jobs.load_task(run, overrides, World(choose_device("cpu")))
    _say(f"Wrote {out}: {task.export(out)}.")


def models() -> None:
    """List the models of each task, those of installed plugins included."""
    from surefoot._plugins import TASKS
    from surefoot.models import list_models

    for task in TASKS:
        _say(f"{task}: {', '.join(list_models(task))}")


def _is_assignment(word: str) -> bool:
    key, equals, _ = word.partition("=")
    return (
        bool(equals) and setting_name(key).removeprefix("model.").isidentifier() and not Path(word).exists()
    )


def print_scores(scores: "Scores", *, json: bool = False) -> None:
    from rich.console import Console

    from surefoot._engine.scores import score_table

    if json:
        _say(dumps(scores.to_json()))
    else:
        Console(quiet=not _is_main_rank()).print(score_table(scores))


def _say(line: str) -> None:
    if _is_main_rank():
        print(printable(line))


def _is_main_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"
