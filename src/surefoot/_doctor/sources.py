"""What a source tree imports, and which extensions it declares. Its files are parsed, and never run."""

import ast
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_NOT_SOURCE = {"__pycache__", "build", "node_modules", "site-packages"}
_DECLARES_EXTENSION = re.compile(r"extension$|_ext$", re.IGNORECASE)


class Use(NamedTuple):
    """A dotted name that an import reaches. It is optional if a `try` forgives its absence."""

    name: str
    module: str
    place: str
    optional: bool


@dataclass
class Sources:
    modules: set[str] = field(default_factory=set)
    extensions: set[str] = field(default_factory=set)
    uses: list[Use] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)


def read_sources(root: Path) -> Sources:
    sources = Sources()
    for path in _python_files(root):
        file, parts = path.relative_to(root).as_posix(), _module_parts(root, path)
        module = ".".join(parts).removesuffix(".__init__")
        sources.modules.add(module)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # About its escape sequences.
                tree = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            sources.unread.append(file)
            continue
        if path.name.startswith("setup"):
            sources.extensions.update(_declared_extensions(tree))
        else:
            for name, line, optional in _names(tree, parts[:-1]):
                sources.uses.append(Use(name, module, f"{file}:{line}", optional))
    return sources


def _python_files(root: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(root):
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in _NOT_SOURCE)
        paths = (Path(folder, name) for name in sorted(files) if name.endswith(".py"))
        yield from filter(Path.is_file, paths)


def _module_parts(root: Path, path: Path) -> tuple[str, ...]:
    """From the outermost package, which may be `root` itself."""
    packages = [
        each for each in path.parents if each.is_relative_to(root) and (each / "__init__.py").exists()
    ]
    return path.relative_to(packages[-1].parent if packages else root).with_suffix("").parts


def _declared_extensions(tree: ast.AST) -> Iterator[str]:
    """As by `CUDAExtension("a.b", ...)`, or by OpenMMLab's `make_cuda_ext(name="b", module="a")`."""
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and _DECLARES_EXTENSION.search(ast.unparse(call.func)):
            given = dict(zip(["name"], call.args, strict=False)) | {
                str(it.arg): it.value for it in call.keywords
            }
            module, name = (getattr(given.get(key), "value", None) for key in ("module", "name"))
            if isinstance(name, str):
                yield f"{module}.{name}" if isinstance(module, str) else name


def _names(tree: ast.AST, package: tuple[str, ...]) -> Iterator[tuple[str, int, bool]]:
    nodes = list(ast.walk(tree))
    tries = [node for node in nodes if isinstance(node, ast.Try)]
    fallbacks = _within(handler for node in tries for handler in node.handlers)
    forgiving = (it for it in tries if any(not isinstance(each.body[-1], ast.Raise) for each in it.handlers))
    guarded = fallbacks | _within(step for node in forgiving for step in node.body)
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    aliases: dict[str, tuple[str, bool]] = {}
    for node in sorted(imports, key=lambda it: (it not in fallbacks, it.lineno)):  # The last binding holds.
        parent: list[str] = []
        if isinstance(node, ast.ImportFrom):
            parent += package[: max(len(package) + 1 - node.level, 0)] if node.level else ()
            parent += [node.module] if node.module else []
        for alias in node.names:
            name, first = ".".join([*parent, alias.name]), alias.name.partition(".")[0]
            bound = name if alias.asname or parent else first
            aliases[alias.asname or first] = bound, node in guarded
            yield name.removesuffix(".*"), node.lineno, node in guarded
    for end in nodes:
        if isinstance(end, ast.Attribute) and isinstance(end.ctx, ast.Load):
            attributes, owner = [end.attr], end.value
            while isinstance(owner, ast.Attribute):
                attributes, owner = [owner.attr, *attributes], owner.value
            if isinstance(owner, ast.Name) and owner.id in aliases:
                bound, optional = aliases[owner.id]
                yield ".".join([bound, *attributes]), end.lineno, optional or end in guarded


def _within(nodes: Iterable[ast.AST]) -> set[ast.AST]:
    return {inner for node in nodes for inner in ast.walk(node)}
