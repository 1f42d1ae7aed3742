"""Every public callable has an example in its docstring, and each example prints what it shows.

Examples run in an empty folder with `np`, `torch`, `nn` (torch's), `Path`, `surefoot`, `ops` and the names
of their own public package in scope. `...` matches anything, and runs of white space are equal.
"""

import doctest
import inspect
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import get_origin
from unittest.mock import patch

import numpy as np
import pytest
import torch

import surefoot
from surefoot import ops
from surefoot.data import _registry
from surefoot.models import _spec
from tests.processes import process_context

# A name that two packages publish runs in the scope of the first.
PACKAGES = (
    "surefoot.ops",
    "surefoot.nn",
    "surefoot.structures",
    "surefoot.models.layers",
    "surefoot.models",
    "surefoot.data.transforms",
    "surefoot.data",
    "surefoot.metrics",
    "surefoot.compat",
    "surefoot",
)
SCOPE = {"np": np, "torch": torch, "nn": torch.nn, "Path": Path, "surefoot": surefoot, "ops": ops}
CHANGES_THE_PROCESS = {"surefoot.compat.install"}


def published(package):
    module = import_module(package)
    return {name: getattr(module, name) for name in getattr(module, "__all__", ())}


def public_callables():
    paths = {}
    for package in PACKAGES:
        for name, value in published(package).items():
            if callable(value) and get_origin(value) is None:  # A type alias has no docstring of its own.
                paths.setdefault(id(value), f"{package}.{name}")
    return list(paths.values())


def docstrings(path, value):
    """Its own, then those of its public methods and properties, also where it inherits them from Surefoot."""
    found = {path: value.__doc__}
    for owner in value.__mro__ if inspect.isclass(value) else ():
        if owner.__module__.startswith("surefoot."):
            for name, member in vars(owner).items():
                is_public = not name.startswith("_") or name.endswith("__")
                if is_public and (inspect.isroutine(member) or isinstance(member, property)):
                    found.setdefault(f"{path}.{name}", member.__doc__)
    return found


def failures(path):
    package, _, name = path.rpartition(".")
    names = published(package)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    for title, text in docstrings(path, names[name]).items():
        test = doctest.DocTestParser().get_doctest(text or "", names | SCOPE, title, None, None)
        torch.manual_seed(0)
        if not runner.run(test, out=report.append).attempted and title == path:
            report.append(
                f"{path} has no example that runs. Add `Example:` and `>>>` lines to its docstring."
            )
    return "".join(report)


@pytest.fixture
def registers_nothing():
    surefoot.list_models()  # The built-in ones register on first use, and must stay.
    _registry.all_formats()
    with patch.dict(_spec._MODELS), patch.dict(_registry._FORMATS):
        yield


@pytest.mark.parametrize("path", public_callables())
def test_it_has_examples_that_hold(path, registers_nothing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if path in CHANGES_THE_PROCESS:
        with ProcessPoolExecutor(1, process_context()) as process:
            report = process.submit(failures, path).result()
    else:
        report = failures(path)
    if report:
        pytest.fail(report, pytrace=False)
