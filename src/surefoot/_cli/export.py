"""`surefoot export`: a segmenter as an ONNX file."""

from pathlib import Path
from typing import Annotated

from typer import Option

from surefoot._cli.runs import Assignments, Run
from surefoot._engine.overrides import parse_assignments
from surefoot._engine.terminal import Terminal, printable


def export(
    run: Run, out: Annotated[Path, Option(help="The file, ending in .onnx.")], settings: Assignments = None
) -> None:
    """Write a segmenter to ONNX: RGB bytes of any size go in, and masks come out."""
    overrides = parse_assignments(settings or ())
    from surefoot._engine.run_folder import load_weights
    from surefoot._tasks.segmentation.exporting import export_onnx

    export_onnx(load_weights(run, Terminal(quiet=False).warn), run, overrides, out)
    print(printable(f"Wrote {out}: uint8 images (batch, height, width, 3) to masks (batch, height, width)."))
