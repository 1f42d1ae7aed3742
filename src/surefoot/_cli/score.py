"""`surefoot score`: score result files, from any detector, as a benchmark's own evaluator does."""

from json import dumps
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from surefoot._cli.runs import print_scores
from surefoot._engine.terminal import Terminal

Labels = Annotated[Path, Option(help="The folder of label files.", show_default=False)]
Results = Annotated[Path, Option(help="The folder of result files.", show_default=False)]
Json = Annotated[bool, Option("--json", help="Print the scores as one JSON object.")]

app = typer.Typer(no_args_is_help=True, help="Score result files as a benchmark's own evaluator does.")


@app.command()
def dota(
    labels: Labels,
    results: Results,
    images: Annotated[Path | None, Option(help="A list of the images to score. The default is all.")] = None,
    count_difficult: Annotated[
        bool, Option("--count-difficult", help="Score difficult objects like any other.")
    ] = False,
    json: Json = False,
) -> None:
    """Score Task1_CLASS.txt files against DOTA labels: mAP (11-point and all-point) and AP50:95."""
    from surefoot._tasks.rotated.result_scores import score_results

    scores = score_results(labels, results, images, count_difficult=count_difficult, warn=Terminal().warn)
    if json:
        print(dumps(scores.to_json()))
    else:
        print_scores(scores)
