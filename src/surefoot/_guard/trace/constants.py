"""A bad value that began as a Python number: the variable that holds it, and the line that sets that."""

import ast
import linecache
import math
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from surefoot._guard.sites import Line, Site
from surefoot._guard.sources import full_name

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_FLOAT32_PRECISION = 1e-7


class Constant(NamedTuple):
    name: str
    line: Line


def constant_behind(site: Site, value: float) -> Constant | None:
    """A variable in the statement at `site` that holds `value` now, and is set on another line."""
    if site.file is None or site.line is None:
        return None
    try:
        module = ast.parse("".join(linecache.getlines(site.file)))
    except (SyntaxError, ValueError):  # The file has been edited since it was loaded.
        return None
    around = [node for node in ast.walk(module) if isinstance(node, ast.stmt) and _holds(node, site.line)]
    if not around:
        return None
    functions = [node for node in around if isinstance(node, _FUNCTIONS)]
    scopes: list[ast.AST] = [*functions[::-1], module]
    variables = _variables(site)
    for name in _names(around[-1], ast.Load):
        if _is_same_number(variables.get(name.id), value):
            for scope in scopes:
                lines = [each.lineno for each in _names(scope, ast.Store) if each.id == name.id]
                if lines:
                    line = max((line for line in lines if line <= site.line), default=min(lines))
                    function = getattr(scope, "name", "<module>")
                    return None if line == site.line else Constant(name.id, Line(site.file, line, function))
    return None


def _holds(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or statement.lineno)


def _names(scope: ast.AST, use: type) -> Iterator[ast.Name]:
    """Those outside the functions and classes that `scope` defines."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.Name) and isinstance(node.ctx, use):
            yield node
        elif not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield from _names(node, use)


def _variables(site: Site) -> Mapping[str, Any]:
    """The function's variables if it is still running, and its module's."""
    stack = [frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)]
    frames = [frame for frame in stack if full_name(frame.f_code.co_filename) == site.file]
    for frame in frames:
        if frame.f_code.co_name == site.function:
            return {**frame.f_globals, **frame.f_locals}
    namespaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    return (
        frames[0].f_globals if frames else next((n for n in namespaces if n.get("__file__") == site.file), {})
    )


def _is_same_number(held: object, value: float) -> bool:
    if isinstance(held, bool) or not isinstance(held, int | float):
        return False
    return held == value or (
        isinstance(value, float) and math.isclose(held, value, rel_tol=_FLOAT32_PRECISION)
    )
