"""The `surefoot` program. Commands import torch only when they run, so that `--help` is instant."""

import sys
from typing import Annotated

import typer

from surefoot._cli import score
from surefoot._cli.cache import cache
from surefoot._cli.check import check
from surefoot._cli.compare import compare
from surefoot._cli.demo import demo
from surefoot._cli.deploy import export, predict
from surefoot._cli.doctor import doctor
from surefoot._cli.failures import exit_on_known_failures, warning_of_encodings, warning_plainly
from surefoot._cli.flags import CheckCommand, SettingsCommand, TrainCommand
from surefoot._cli.help import RUN_EPILOG, TRAIN_EPILOG, Group, models
from surefoot._cli.importing import import_weights
from surefoot._cli.merge import merge
from surefoot._cli.paths import with_user_paths
from surefoot._cli.replay import replay
from surefoot._cli.run import PARSING, run
from surefoot._cli.runs import evaluate, train
from surefoot._spelling import on_command_line
from surefoot._version import __version__

app = typer.Typer(cls=Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(with_user_paths(demo))
app.command(cls=CheckCommand)(with_user_paths(check))
app.command()(models)
app.command(cls=TrainCommand, epilog=TRAIN_EPILOG)(with_user_paths(train))
app.command("eval", cls=SettingsCommand, epilog=RUN_EPILOG)(with_user_paths(evaluate))
app.command()(with_user_paths(compare))
app.command(cls=SettingsCommand, epilog=RUN_EPILOG)(with_user_paths(predict))
app.command()(with_user_paths(merge))
app.command(cls=SettingsCommand, epilog=RUN_EPILOG)(with_user_paths(export))
app.command()(with_user_paths(import_weights))
app.add_typer(score.app, name="score")
app.command(context_settings=PARSING)(with_user_paths(run))
app.command()(with_user_paths(replay))
app.command()(with_user_paths(cache))
app.command()(with_user_paths(doctor))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"surefoot {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train and run 2D and 3D perception models."""


def main(arguments: list[str] | None = None) -> None:
    with on_command_line(), exit_on_known_failures(), warning_plainly(), warning_of_encodings():
        app(sys.argv[1:] if arguments is None else arguments, prog_name="surefoot")
