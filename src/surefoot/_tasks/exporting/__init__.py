"""Writing a model as an ONNX file that needs neither Surefoot nor torch."""

from pathlib import Path

from surefoot._engine.task import Task
from surefoot.errors import InputError


def export(task: Task, out: Path) -> str:
    """Write an ONNX file, and say what it takes and gives."""
    if task.name != "segmentation":
        hint = "Run the others from Python, with surefoot.load."
        raise InputError(f"the run holds {task.spec.name}, but only segmenters export", hint=hint)
    if task.settings.inference != "whole":
        hint = "Add inference=whole, and cut large images up before giving them to the file."
        raise InputError("the run uses sliding windows, which cannot be exported", hint=hint)
    try:
        from surefoot._tasks.exporting.segmenter import export_segmenter
    except ModuleNotFoundError as error:
        raise InputError(f"exporting needs {error.name}", hint="Run: pip install onnxscript") from None
    from surefoot._tasks.segmentation import LONGEST_IN_SHORT_SIDES

    export_segmenter(task, out, LONGEST_IN_SHORT_SIDES)
    return "uint8 images (batch, height, width, 3) to masks (batch, height, width)"
