"""`surefoot doctor`: say whether this installation works, and how to mend it."""

from json import dumps
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from surefoot._engine.terminal import Terminal, printable

if TYPE_CHECKING:
    from surefoot._doctor.examination import Examination


def doctor(
    json: Annotated[bool, typer.Option("--json", help="Print the whole report as one JSON object.")] = False,
) -> None:
    """Check the libraries, GPUs and compiled extensions here, and test the operators on each device."""
    from surefoot._doctor.examination import examine

    if (terminal := Terminal()).draws_bars:
        terminal.say("Testing the operators. The first time, they have to be compiled.")
    examination = examine()
    if json:
        print(dumps(examination.to_json()))
    else:
        _print_report(examination)
    if not examination.ok:
        raise typer.Exit(1)


def _facts(examination: "Examination") -> dict[str, str]:
    facts = {name: version or "none" for name, version in examination.versions.items()}
    for gpu in examination.gpus:
        major, minor = gpu["capability"]
        facts[gpu["device"]] = f"{gpu['name']}, sm_{major}{minor}, {gpu['memory_bytes'] / 2**30:.0f} GiB"
    if not examination.gpus:
        facts["GPUs"] = "none that torch can use"
    for package, built_for in examination.extensions.items():
        facts[f"extension {package}"] = " ".join(built_for) or "no GPU code"
    for device, passed in examination.self_test.items():
        facts[f"self-test on {device}"] = f"{sum(passed.values())} of {len(passed)} operators are right"
    return facts


def _print_report(examination: "Examination") -> None:
    console = Console(highlight=False)
    table = Table(Column(style="bold"), Column(overflow="fold"), box=None, show_header=False, pad_edge=False)
    for row in _facts(examination).items():
        table.add_row(*(Text(printable(cell)) for cell in row))
    console.print(table, "")
    for severity, subject, problem, remedy in examination.findings:
        label = (f"{severity}: ", "bold red" if severity == "error" else "yellow")
        console.print(Text.assemble(label, printable(f"{subject}: {problem}\n  {remedy}")), soft_wrap=True)
    errors = sum(finding.severity == "error" for finding in examination.findings)
    verdict = f"Errors: {errors}. Warnings: {len(examination.findings) - errors}."
    console.print(verdict, style="bold green" if examination.ok else "bold red")
