"""The configs that the OpenMMLab toolboxes ship, and that need a compiled operator which Surefoot lacks.

    python -m benchmarks.blocked_configs

Nothing is built or run. Each `type` in a resolved config is looked up in the toolboxes' and mmcv's sources,
and the names that it uses are followed to calls of `mmcv._ext` and to MinkowskiEngine. A call counts even on
a branch that the config does not take, so the count errs on the high side.
"""

import ast
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from copy import deepcopy
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import surefoot.compat
from benchmarks.measure import Table

MOST_BLOCKED = 10
# Each toolbox, and where its names are looked up, in order.
TOOLBOXES = {"mmseg": ("mmdet",), "mmdet": (), "mmrotate": ("mmdet",), "mmdet3d": ("mmdet",)}
MINKOWSKI = "MinkowskiEngine"
# Found by running them: types that pass an operator something that mmcv misreads, and Surefoot warns of.
MISREAD = {"SparseEncoderSASSD": "three_nn of points with four columns"}
# Branches of mmcv's sparse convolution, for four axes and for a caller's own grid. No config takes them.
UNUSED = {"get_indice_pairs_4d_forward", "get_indice_pairs_2d_backward", "get_indice_pairs_3d_backward"}


def folder(package: str) -> Path:
    return Path(find_spec(package).origin).parent


@cache
def definitions(package: str) -> dict[str, set[str]]:
    """The names used by each top-level class, function and assignment. An operator's starts with a dot."""
    uses = defaultdict(set)
    for file in (folder("mmcv") / "ops" if package == "mmcv" else folder(package)).rglob("*.py"):
        if {".mim", "configs"} & set(file.parts):
            continue
        for node in ast.parse(file.read_text()).body:
            targets = [getattr(target, "id", None) for target in getattr(node, "targets", ())]
            for name in filter(None, [getattr(node, "name", None), *targets]):
                for alias in {name, *_registered_names(node)}:
                    uses[alias].update(_used_names(node))
    return uses


def _registered_names(node: ast.AST) -> Iterator[str]:
    for decorator in getattr(node, "decorator_list", ()):
        yield from (each.value for each in ast.walk(decorator) if isinstance(each, ast.Constant))


def _used_names(node: ast.AST) -> Iterator[str]:
    for each in ast.walk(node):
        if isinstance(each, ast.Name):
            yield f".{MINKOWSKI}" if each.id == "ME" else each.id
        elif isinstance(each, ast.Attribute):
            owner = getattr(each.value, "id", None)
            if owner in ("ext_module", "ops"):
                yield "." * (owner == "ext_module") + each.attr


@cache
def operators(toolbox: str, start: str) -> frozenset[str]:
    sources = [definitions(package) for package in (toolbox, *TOOLBOXES[toolbox], "mmcv")]
    seen, unseen = set(), {start}
    while unseen:
        seen.add(name := unseen.pop())
        unseen |= set().union(*(uses.get(name, ()) for uses in sources)) - seen
    return frozenset(name[1:] for name in seen if name.startswith("."))


def settings(value: Any) -> Iterator[tuple[Any, Any]]:
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        yield from settings(each) if isinstance(each, dict | list | tuple) else [(key, each)]


def needs(toolbox: str) -> Iterator[tuple[Path, set[str]]]:
    """Each config that has a model, and the operators that it may call."""
    from mmengine import Config

    root, read = folder(toolbox) / ".mim" / "configs", cache(Config._file2dict)

    def read_once(filename: Path | str, **_: Any) -> Any:  # Most of the time would go to bases.
        return deepcopy(read(str(Path(filename).resolve())))

    for file in sorted(root.rglob("*.py")):
        try:
            with patch.object(Config, "_file2dict", read_once):
                config = read_once(file)[0]
        except Exception as error:
            print(f"mmengine cannot read {toolbox}::{file.relative_to(root)}: {error!r:.80}", file=sys.stderr)
            continue
        if "_base_" in file.parts or "model" not in config:
            continue
        pairs = [(key, value) for key, value in settings(config) if isinstance(value, str)]
        found = {
            each for key, name in pairs if key == "type" for each in operators(toolbox, name.split(".")[-1])
        }
        found |= {MISREAD[name] for _, name in pairs if name in MISREAD}
        if any(key == "sparseconv_backend" and value != "minkowski" for key, value in pairs):
            found.discard(MINKOWSKI)
        yield file.relative_to(root), found


def report(provided: Collection[str]) -> None:
    table, blocked, total = Table("Toolbox", "Config", "Lacks", hardware="Any machine"), 0, 0
    for toolbox in TOOLBOXES:
        for config, wanted in needs(toolbox):
            total += 1
            if lacking := sorted(wanted.difference(provided, UNUSED)):
                blocked += 1
                table.add(toolbox, str(config), ", ".join(lacking))
    table.add("All", f"{blocked} of {total}", f"At most {MOST_BLOCKED}", met=blocked <= MOST_BLOCKED)
    table.finish()


if __name__ == "__main__":
    surefoot.compat.install()
    import mmcv._ext

    report(vars(mmcv._ext))
