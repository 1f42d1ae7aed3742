"""Describes what users can rely on in the Surefoot that is imported. To pin a release, check it out and run

    python -m tests.released.surface > tests/released/surface-VERSION.json

Never edit or replace an old file. Apart from the program's entry point, this uses public names only, so it
describes any version. Each entry is a list of words.
"""

import ast
import inspect
import io
import json
import os
import re
import shutil
import tarfile
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import torch
import typer

import surefoot
from surefoot._cli import app, main

RUNS = Path(__file__).with_name("format-1.tar.xz")
INPUTS = {
    "segmentation": "images/val",
    "rotated": "val/images",
    "lidar": "training/velodyne/000002.bin",
    "points": "clouds/val",
}
_PROTOCOLS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__")


def unpack_runs(folder):
    with tarfile.open(RUNS) as archive:
        archive.extractall(folder, filter="data")
    return folder


def command(*words, code=0):
    """Run the program in this process, and return what it prints."""
    with redirect_stdout(io.StringIO()) as out:
        try:
            main(list(map(str, words)))
        except SystemExit as stop:
            assert stop.code == code, f"{words} ended with {stop.code}"
    return out.getvalue()


def refusal(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except surefoot.InputError as error:
        return error
    raise AssertionError(f"{function.__name__} accepted {arguments} and {options}")


def public_names(module=surefoot):
    for name in module.__all__:
        value = getattr(module, name)
        yield f"{module.__name__}.{name}", value
        if isinstance(value, ModuleType):
            yield from public_names(value)


def signatures():
    """The parameters of every public function, class and method."""
    found = {}
    for name, value in public_names():
        if callable(value):
            found[name] = _parameters(value)
        if inspect.isclass(value):
            methods = {member: getattr(value, member) for member in _members(value)}
            found |= {f"{name}.{key}": _parameters(each) for key, each in methods.items() if callable(each)}
    return found


def _parameters(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    written = str(inspect.Signature([each for each in bare if each.name != "self"]))[1:-1]
    return re.split(r", (?=[*/]|\w+(?:=|,|$))(?![^(]*\))", written) if written else []


def _members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("surefoot")]
    names = {name for base in own for name in vars(base)}
    return sorted(name for name in names if not name.startswith("_") or name in _PROTOCOLS)


def named_tuples():
    """Programs unpack these, so they cannot gain a field."""
    return {name: list(value._fields) for name, value in public_names() if hasattr(value, "_fields")}


def attributes(runs):
    """What each public module and class holds, and an instance of each class that sets attributes."""
    found = {"surefoot": list(surefoot.__all__)}
    for name, value in public_names():
        if isinstance(value, ModuleType):
            found[name] = list(value.__all__)
        elif inspect.isclass(value):
            found[name] = sorted({*_members(value), *getattr(value, "__dataclass_fields__", ())})
    instances = [
        surefoot.InputError("a problem"),
        surefoot.load(runs / "rotated/run", device="cpu"),
        surefoot.nn.RoIAlignRotated(7, 1.0),
        surefoot.nn.SparseConv3d(4, 4),
        surefoot.nn.SyncBatchNorm(4),
        surefoot.nn.ViewPool(4, 4),
    ]
    found |= {f"{type(each).__name__}()": _state(each) for each in instances}
    return {
        name: [word for word in words if word[0] != "_" or word[-1] == "_"] for name, words in found.items()
    }


def _state(instance):
    held = [getattr(instance, part, ()) for part in ("__dict__", "_modules", "_parameters", "_buffers")]
    return sorted({name for part in held for name in part if name[0] != "_"} - {"training"})


def models(names):
    """Each model's public classes, attributes and options, with the defaults that it keeps."""
    classes = {name: value for name, value in public_names() if inspect.isclass(value)}
    found = {}
    for name in names:
        model = surefoot.create_model(name, 3)
        options = refusal(surefoot.create_model, name, 3, no_such_option=1).allowed.split(", ")
        found[f"{name} is"] = [key for key, cls in classes.items() if isinstance(model, cls)]
        found[f"{name} has"] = _state(model)
        found[f"{name} takes"] = options
        found[f"{name} keeps"] = [f"{key}={json.dumps(value)}" for key, value in model.options.items()]
    return found


def commands(group=None, prefix="surefoot"):
    """Arguments in order, in capitals, then flags. `[]` marks what is optional, and `...` what repeats."""
    group = group or typer.main.get_command(app)
    found = {prefix: [word for parameter in group.params for word in _usage(parameter)]}
    for name, inner in getattr(group, "commands", {}).items():
        found |= commands(inner, f"{prefix} {name}")
    return found


def _usage(parameter):
    is_argument = parameter.param_type_name == "argument"
    for name in [parameter.name.upper()] if is_argument else [*parameter.opts, *parameter.secondary_opts]:
        word = name + "..." * (parameter.nargs == -1)
        if not is_argument and not parameter.is_flag:
            word += f"={parameter.default}" if parameter.default not in (None, "") else "="
        yield word if parameter.required else f"[{word}]"


def settings(runs):
    """By task: its models, what `load` takes, and for each setting of `train` some values that it accepts."""
    found = {}
    for task in INPUTS:
        names = found[f"{task} models"] = surefoot.list_models(task)
        unknown = refusal(surefoot.load, runs / task / "run", no_such_setting=1)
        found[f"{task} load"] = unknown.allowed.split(", ")
        for model in names:
            for name in _train_without_data(model, no_such_setting=1).allowed.split(", "):
                values = [*found.get(f"{task}.{name}", ()), *_values(model, name)]
                found[f"{task}.{name}"] = list({repr(value): value for value in values}.values())
    return found


def _train_without_data(model, **settings):
    with tempfile.TemporaryDirectory() as folder:
        return refusal(surefoot.train, model, f"{folder}/absent", f"{folder}/run", device="cpu", **settings)


def _values(model, name):
    """The default, then the choices and bounds that the refusal of a bad value names."""
    # A list's length is checked before its items, and a wrong length has another hint.
    errors = (_train_without_data(model, **{name: [object()] * length}) for length in (2, 3, 6))
    error = next(error for error in errors if "to keep" in error.hint)
    yield json.loads(json.dumps(ast.literal_eval(re.search(r"to keep (.*)\.$", error.hint)[1])))
    yield from re.findall(r"'(\w+)'", error.allowed)
    yield from [True, False] * ("true or false" in error.allowed)
    yield from [None] * error.allowed.endswith("none")
    if "each" not in error.allowed:
        yield from map(ast.literal_eval, re.findall(r"at (?:least|most) ([0-9.]+)", error.allowed))


def outputs(runs, scratch):
    """The keys of what `--json` prints and of the JSON files that are written, with their values' types."""
    found, cpu = {}, ("--device", "cpu")

    def record(name, text):
        found[name] = sorted(set(_keys(json.loads(text), classes)))

    for task, inputs in INPUTS.items():
        run, data, out = runs / task / "run", runs / task / "data", scratch / task
        classes = json.loads((run / "run.json").read_text())["classes"]
        record(f"check {task}", command("check", data, "--json"))
        record(f"eval {task}", command("eval", run, "--data", data, "--json", *cpu))
        if task in ("rotated", "lidar"):
            command("predict", run, data / inputs, "--out", out, "min_score=0", "min_drawn_score=1", *cpu)
            record(f"predict {task}", min(out.glob("detections/*.json")).read_text())
        if task == "rotated":
            labels = data / "val/labelTxt"
            record("score dota", command("score", "dota", "--labels", labels, "--results", out, "--json"))
        if task == "lidar":
            labels = data / "training/label_2"
            record("score kitti", command("score", "kitti", "--labels", labels, "--results", out, "--json"))
            record(
                "eval lidar metric=iou", command("eval", run, "--data", data, "--json", "metric=iou", *cpu)
            )

    damaged = shutil.copytree(runs / "rotated/data", scratch / "damaged")
    (damaged / "val/labelTxt/0000.txt").write_text("1 2 3\n")
    record("check with an error", command("check", damaged, "--json", code=2))

    with suppress(IndexError), surefoot.guard(report=scratch / "fault.json"):
        torch.zeros(3)[torch.tensor([1, 7])]
    record("guard report", (scratch / "fault.json").read_text())

    # A broken library gives a finding on any machine.
    (scratch / "torchvision.py").write_text("raise ImportError('broken')")
    path = os.pathsep.join([str(scratch), str(Path(surefoot.__file__).parents[1])])
    with patch.dict(os.environ, PYTHONPATH=path, CUDA_VISIBLE_DEVICES=""):
        doctor = json.loads(command("doctor", "--json", code=1))
    doctor["extensions"].clear()  # These two vary with the machine.
    record("doctor", json.dumps({**doctor, "versions": dict.fromkeys(doctor["versions"])}))
    return found


def _keys(value, classes, path=""):
    """Such as `per_class.*.iou:number`, where `*` is a class. A null stands for any type."""
    yield path
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else ((None, item) for item in value)
        for key, item in pairs:
            step = "[]" if key is None else "." + ("*" if key in classes else key)
            yield from _keys(item, classes, (path + step).removeprefix("."))
    elif value is not None:
        yield path + {bool: ":bool", str: ":text"}.get(type(value), ":number")


def _without_parents(keys):
    return [
        key for key in keys if key and not any(re.match(re.escape(key) + r"[.:\[]", other) for other in keys)
    ]


def _dump(sections):
    """JSON with one entry a line."""
    blocks = (
        f'"{title}": {{\n'
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items())
        + "\n}"
        for title, entries in sections.items()
    )
    return "{\n" + ",\n".join(blocks) + "\n}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        runs = unpack_runs(Path(first))
        sections = {
            "signatures": signatures(),
            "named_tuples": named_tuples(),
            "attributes": attributes(runs),
            "models": models(surefoot.list_models()),
            "commands": commands(),
            "settings": settings(runs),
            "outputs": {name: _without_parents(keys) for name, keys in outputs(runs, Path(second)).items()},
        }
    print(_dump(sections))
