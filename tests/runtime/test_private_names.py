"""No module but `_runtime/internals.py` uses a private name of torch's or Triton's.

Source shows no types, so a name with a leading underscore is suspect unless Surefoot itself defines it.
"""

import ast
import re
from pathlib import Path

import pytest
from torch import nn

import surefoot
from surefoot._runtime import internals

ROOT = Path(surefoot.__file__).parent
LIBRARY = re.compile(r"(torch|torchvision|triton)(\.\w+)*")
PUBLIC_TRITON = re.compile(r"triton(\.(jit|__version__|language)(\.\w+)*)?")
# Private in all but spelling.
UNMARKED = {"found_inf", "grad_scale", "packed_metadata", "py_kernels", "run_start_callbacks", "t_outputs"}
STANDARD_LIBRARY = {
    *("_asdict", "_field_defaults", "_fields", "_make", "_replace"),  # Of named tuples, and public.
    *("_args_from_interpreter_flags", "_bootstrap", "_bootstrap_inner", "_config", "_current_frames"),
    *("_exit", "_extra_reducers", "_FuncPtr", "_getframe", "_name", "_target"),
}
MMCV = {"_get_stream", "_sync_params", "_use_replicated_tensor_module"}  # Set on its modules and classes.
TAKE_A_NAME = {"around", "attrgetter", "delattr", "getattr", "hasattr", "replace", "setattr"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and not name.startswith("_surefoot")


# A subclass that uses or defines one of these depends on torch's.
INHERITED = {
    name
    for base in (nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), internals.EagerMode)
    for name in dir(base)
    if is_private(name)
}


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=owner, attr=name, ctx=ast.Store()) if is_self(owner):
                yield name


def paths_in(node):
    """Dotted names, such as those of modules."""
    match node:
        case ast.Import(names=names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module=module, names=names):
            return [f"{module}.{alias.name}" for alias in names]
        case ast.Attribute(value=ast.Name() | ast.Attribute()):
            return [ast.unparse(node)]
        case ast.Constant(value=str(text)):
            return [text]
    return []


def attributes_in(node):
    """Those of other objects than `self`, also where a string names them."""
    match node:
        case ast.Attribute(value=owner, attr=name) if not is_self(owner):
            return [name]
        case ast.Call(func=ast.Name(id=function), args=strings) if function in TAKE_A_NAME:
            pass
        case ast.Call(func=ast.Attribute(value=ast.Call(func=ast.Name(id="vars"))), args=strings):
            pass
        case ast.Subscript(
            value=ast.Call(func=ast.Name(id="vars")) | ast.Attribute(attr="__dict__" | "f_locals")
        ):
            strings = [node.slice]
        case _:
            return []
    return [each.value for each in strings if isinstance(each, ast.Constant) and isinstance(each.value, str)]


def private_names(tree, own):
    allowed = (own | STANDARD_LIBRARY | MMCV) - INHERITED
    for node in ast.walk(tree):
        for path in filter(LIBRARY.fullmatch, paths_in(node)):
            is_tritons = path.startswith("triton") and not PUBLIC_TRITON.fullmatch(path)
            if is_tritons or any(map(is_private, path.split("."))):
                yield node.lineno, path
        for name in attributes_in(node):
            if name in UNMARKED or (is_private(name) and name not in allowed):
                yield node.lineno, name
        if isinstance(node, ast.ClassDef) and node.bases:
            for inner in ast.walk(node):
                match inner:
                    case ast.FunctionDef(name=name) if name in INHERITED:
                        yield inner.lineno, name
                    case ast.Attribute(value=owner, attr=name) if is_self(owner) and is_private(name):
                        if name not in allowed:
                            yield inner.lineno, name


def test_private_names_are_in_one_module():
    trees = {path: ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}
    del trees[Path(internals.__file__)]
    own = {name for tree in trees.values() for name in defined_in(tree)}
    found = [
        f"{path.relative_to(ROOT)}:{line}: {name}"
        for path, tree in trees.items()
        for line, name in private_names(tree, own)
    ]
    assert not found, "Move these to _runtime/internals.py:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_leaves",
        "from torch.nn.modules.batchnorm import _BatchNorm",
        "from triton.runtime import driver",
        "triton.compiler.CompiledKernel",
        "torch._C.DisableTorchFunction()",
        "sys.modules.get('torch._inductor.cudagraph_trees')",
        "tensor._base",
        "optimizer._step_count = 1",
        "hasattr(iterator, '_shutdown_workers')",
        "vars(optimizer)['found_inf'] = flag",
        "binary.packed_metadata",
        "class Net(nn.Module):\n def children(self): return self._modules",
        "class Norm(nn.BatchNorm2d):\n def _check_input_dim(self, input): pass",
    ],
)
def test_the_scan_finds(source):
    tree = ast.parse(source)
    assert list(private_names(tree, set(defined_in(tree))))
