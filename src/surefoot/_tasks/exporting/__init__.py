"""Writing a model as an ONNX file that needs neither Surefoot nor torch.

The model's own code is traced, with Surefoot's operators translated into standard ones. The task's steps
before and after it are joined on, and the file is compared with `predict` before it is written.
"""

import json
from copy import deepcopy
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from surefoot._engine.task import Task
from surefoot._engine.user_code import blaming
from surefoot._engine.world import World, choose_device
from surefoot._files import atomic_path, spare_inputs
from surefoot._stored import stamped, writing
from surefoot.errors import InputError
from surefoot.nn._sparse_conv import SparseLayer

# Each has `convert`, `check` and `facts`. They are imported late, since ONNX's packages are optional.
_MODULES = {"segmentation": "segmenter", "detection": "detector", "rotated": "detector", "lidar": "detector"}
_MOST_BYTES = 2**31 - 2**24  # ONNX's limit on a file, less room for the graph.


def export(task: Task, out: Path) -> str:
    """Write an ONNX file. Returns what it takes and gives, and whether it was checked."""
    _refuse_what_cannot_export(task, out)
    try:
        kind = import_module(f"{__name__}.{_MODULES[task.name]}")
    except ModuleNotFoundError as error:
        raise InputError(f"exporting needs {error.name}", hint="Run: pip install onnxscript") from None
    from surefoot._tasks.exporting.checks import EXPECTED

    with writing(out, "onnx"):
        out.parent.mkdir(parents=True, exist_ok=True)
    with blaming(task.spec.name, EXPECTED):
        task = _on_the_cpu(task)
        file = kind.convert(task)
    facts = {
        "model": task.description["model"],
        "task": task.name,
        "classes": task.classes,
        **kind.facts(task),
    }
    file.metadata_props.add(key="surefoot", value=json.dumps(stamped("onnx", facts)))

    if not find_spec("onnxruntime"):
        task.terminal.warn("the file was not checked against the model. Run: pip install onnxruntime")
        verdict = "not checked"
    elif kind.check(task, file):
        verdict = "checked against the model in ONNX Runtime"
    else:
        task.terminal.warn(
            "the model found no clear boxes in the check's samples, so compare the file on yours"
        )
        verdict = "run in ONNX Runtime, but with no boxes to compare"
    with writing(out, "onnx"), atomic_path(out) as scratch:
        scratch.write_bytes(file.SerializeToString())
    return f"{_listed(file.graph.input)} to {_listed(file.graph.output)}; {verdict}"


def _refuse_what_cannot_export(task: Task, out: Path) -> None:
    if task.name not in _MODULES or any(isinstance(layer, SparseLayer) for layer in task.model.modules()):
        problem = f"{task.spec.name} works on sparse voxels, for which ONNX has no operators"
        hint = "Run it with `surefoot predict`, or from Python with surefoot.load(run).predict(points)."
        raise InputError(problem, hint=hint)
    if getattr(task.settings, "inference", "whole") == "sliding":
        hint = "Add inference=whole, and cut large images up before giving them to the file."
        raise InputError("the run uses sliding windows, which cannot be exported", hint=hint)
    if getattr(task.settings, "has_tta", False):
        scales = " tta_scales=1" * hasattr(task.settings, "tta_scales")
        hint = f"Add tta_flip=false{scales}, and augment what you give the file."
        raise InputError("test-time augmentation is on, and cannot be exported", hint=hint)
    if out.suffix.lower() != ".onnx":
        raise InputError("is not the name of an ONNX file", source=out, hint="End --out with .onnx.")
    if weights := getattr(task.description, "path", None):
        spare_inputs([weights], [out])
    if (size := sum(each.nbytes for each in task.model.parameters())) > _MOST_BYTES:
        problem = f"{task.spec.name} has {size / 2**30:.1f} GiB of weights, but an ONNX file holds under 2"
        raise InputError(problem, hint="Run it from Python, with surefoot.load.")


def _on_the_cpu(task: Task) -> Task:
    world = World(choose_device("cpu"))
    model = deepcopy(task.model).to(world.device).eval()
    settings = task.settings
    if getattr(settings, "inference", None) == "auto":
        settings, (tall, wide) = replace(settings, inference="whole"), settings.window
        task.terminal.warn(f"the file sees each image whole, so cut up those far larger than {tall} x {wide}")
    return type(task)(task.spec, model, settings, task.description, world, task.terminal)


def _listed(values: Any) -> str:
    """As in "boxes (objects, 5), scores (objects)"."""
    axes = (
        [axis.dim_param or str(axis.dim_value) for axis in one.type.tensor_type.shape.dim] for one in values
    )
    return ", ".join(f"{one.name} ({', '.join(names)})" for one, names in zip(values, axes, strict=True))
