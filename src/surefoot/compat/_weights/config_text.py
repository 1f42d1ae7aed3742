"""Reading the config that a checkpoint carries. It is Python source, which is parsed and never run."""

import ast
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from surefoot.errors import InputError

# The oldest checkpoints join their config's files, each under a line with its path.
_PATH_LINE = re.compile(r"^(/|[A-Za-z]:\\).*\.py\r?$", re.MULTILINE)


def parse_config(text: str) -> dict[str, Any] | None:
    """The assigned literals and `dict(...)` calls, with None for anything computed; None if unreadable."""
    names: dict[str, Any] = {}
    try:
        for statement in ast.parse(_PATH_LINE.sub("", text.removeprefix("\ufeff"))).body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    names[name] = _merged(names.get(name), _value(value, names))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return names


def look_up(config: Any, path: str, default: Any = None) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, Mapping) else None
    return default if config is None else config


def steps_of(pipeline: Any) -> Iterator[Mapping[str, Any]]:
    yield from (step for step in pipeline if isinstance(step, Mapping)) if isinstance(pipeline, list) else ()


def require(source: Path, model: str, config: Any, expected: Mapping[str, Any]) -> None:
    """Refuse settings that change what a network computes, but no tensor's shape. Absent ones pass."""
    for path, wanted in expected.items():
        if (found := look_up(config, f"model.{path}", wanted)) != wanted:
            raise InputError(
                f"its config has model.{path} = {found}, but Surefoot's {model} has {wanted}",
                source=source,
                argument=path,
                value=found,
                allowed=str(wanted),
                hint="Import another variant, or run this one in its toolbox with: surefoot run --drop-in",
            )


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name):
            return names.get(name)
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item, names) for item in items]
        case ast.Call(func=ast.Name(id="dict"), keywords=keywords):
            return {keyword.arg: _value(keyword.value, names) for keyword in keywords}
        case ast.Dict(keys=keys, values=values):
            pairs = zip(keys, values, strict=True)
            return {key.value: _value(item, names) for key, item in pairs if isinstance(key, ast.Constant)}
    return None


def _merged(base: Any, changes: Any) -> Any:
    """As a config file changes those that it inherits from."""
    if not (isinstance(base, dict) and isinstance(changes, dict)) or changes.get("_delete_"):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}
