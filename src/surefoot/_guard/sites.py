"""Where an operator was called. `capture` is cheap, and `Mark.resolve` does the work after a fault."""

import sys
import threading
import traceback
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

from torch.nn import Module, functional

from surefoot._guard.sources import Owner, full_name, is_guards, owner_of, short_name
from surefoot._guard.state import rank, state
from surefoot._runtime.internals import autograd_node, backward_roots, call_module, run_backward

_MODULE_CALL = call_module.__code__
_RUN_BACKWARD = run_backward.__code__
_THREAD_START = threading.Thread._bootstrap.__code__  # type: ignore[attr-defined]

Place = tuple[CodeType, int]  # A function, and the offset of an instruction in it.


class Line(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        name = short_name(self.file)
        where = f"{name}, line {self.line}" if name.startswith("Cell ") else f"{name}:{self.line}"
        return where if self.function == "<module>" else f"{where} in {self.function}"


@dataclass(frozen=True)
class Site:
    """A call, as its author knows it.

    Attributes:
        file: With `line` and `function`, the user's own line, or a library's if the user has none.
        library: The line of an installed package between the user's line and torch.
        module: The innermost module's path in its model, or its class if it is the outermost.
        called: The function of `torch.nn.functional` that led to the operator.
        node: The autograd node that was running, in a backward pass.
        step: How many optimizer steps had finished.
    """

    file: str | None = None
    line: int | None = None
    function: str | None = None
    library: Line | None = None
    module: str | None = None
    called: str | None = None
    node: str | None = None
    rank: int | None = None
    step: int = 0

    @property
    def backward(self) -> bool:
        return self.node is not None

    def __str__(self) -> str:
        where = "an unknown line"
        if self.file and self.line and self.function:
            where = str(Line(self.file, self.line, self.function))
        return f"{where} (module {self.module})" if self.module else where


class Mark(NamedTuple):
    """A stack, innermost first, that keeps no frame, module or tensor alive."""

    places: list[Place]
    modules: list[tuple[weakref.ref[Module], type]]
    node: str | None
    step: int

    def resolve(self) -> Site:
        own, library = _lines(self.places)
        file, line, function = own or (None, None, None)
        return Site(
            file, line, function, library, self._module(), _called(self.places), self.node, rank(), self.step
        )

    def _module(self) -> str | None:
        if modules := self._modules_still_running():
            return _path(modules)
        modules = [module for reference, _ in self.modules if (module := reference()) is not None]
        if self.modules and self.modules[0][0]() is None:
            return self.modules[0][1].__name__
        return _path(modules) if modules else None

    def _modules_still_running(self) -> list[Module]:
        """Every `self` that is a module, if the marked call is under way. It adds methods besides `forward`.

        `capture` cannot look there: reading a frame's locals keeps its tensors alive until it returns.
        """
        frames = [frame for frame in _stack(sys._getframe()) if not is_guards(frame.f_code.co_filename)]
        if [(frame.f_code, frame.f_lasti) for frame in frames] != [
            place for place in self.places if not is_guards(place[0].co_filename)
        ]:
            return []
        methods = [frame for frame in frames if frame.f_code.co_varnames[:1] == ("self",)]
        return [owner for frame in methods if isinstance(owner := frame.f_locals.get("self"), Module)]


def capture() -> Mark:
    """Mark the current call. In one of autograd's threads, the stack goes on at the call of `backward`."""
    node = autograd_node()
    mark = Mark([], [], None if node is None else node.name(), state.steps)
    outermost = _extend(mark, sys._getframe().f_back)
    if node is not None and not _is_started_by_python(threading.get_ident(), outermost):
        _extend(mark, _caller_of_backward())
    return mark


def mark_of(trail: TracebackType | None) -> Mark:
    """Mark the call that raised an exception."""
    mark = Mark([], [], None, state.steps)
    while trail is not None:
        mark.places.insert(0, (trail.tb_frame.f_code, trail.tb_lasti))
        if (
            trail.tb_frame.f_code is _MODULE_CALL
            and (module := trail.tb_frame.f_locals.get("self")) is not None
        ):
            mark.modules.insert(0, (weakref.ref(module), type(module)))
        trail = trail.tb_next
    return mark


def _extend(mark: Mark, frame: FrameType | None) -> CodeType | None:
    """Add a stack to `mark`, and return its outermost function."""
    add, code = mark.places.append, None
    while frame is not None:
        code = frame.f_code
        add((code, frame.f_lasti))
        if code is _MODULE_CALL:
            module = frame.f_locals["self"]
            mark.modules.append((weakref.ref(module), type(module)))
        frame = frame.f_back
    return code


def _is_started_by_python(thread: int, outermost: CodeType | None) -> bool:
    return outermost is _THREAD_START or thread == threading.main_thread().ident


def _caller_of_backward() -> FrameType | None:
    waiting = [
        frame
        for thread, frame in sys._current_frames().items()
        if frame.f_code is _RUN_BACKWARD and _is_started_by_python(thread, [*_stack(frame)][-1].f_code)
    ]
    if len(waiting) > 1:
        waiting = [frame for frame in waiting if _leads_to_current_node(backward_roots(frame))]
    return waiting[0] if waiting else None


def _leads_to_current_node(outputs: Sequence[object]) -> bool:
    current, seen = autograd_node(), set()
    nodes = [getattr(output, "grad_fn", None) or getattr(output, "node", None) for output in outputs]
    while nodes:
        node = nodes.pop()
        if node is current:
            return True
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return False


def _stack(frame: FrameType) -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(frame))


def _lines(places: list[Place]) -> tuple[Line | None, Line | None]:
    """The user's own line, and a library's line inside it."""
    innermost: dict[Owner, Place] = {}
    for place in places:
        innermost.setdefault(owner_of(place[0].co_filename), place)
        if Owner.USER in innermost:
            break
    found = [innermost[owner] for owner in (Owner.USER, Owner.LIBRARY, Owner.SUREFOOT) if owner in innermost]
    own = _line(*found[0]) if found else None
    return own, _line(*found[1]) if {Owner.USER, Owner.LIBRARY} <= innermost.keys() else None


def _line(code: CodeType, offset: int) -> Line:
    number = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return Line(full_name(code.co_filename), number or code.co_firstlineno, code.co_name)


def _called(places: list[Place]) -> str | None:
    called = None
    for code, _ in places:
        if owner_of(code.co_filename) is not Owner.PLUMBING:
            break
        if code.co_filename == functional.__file__ and not code.co_name.startswith(("_", "<")):
            called = code.co_name
    return called


def _path(modules: list[Module]) -> str:
    """The name of the first of `modules` in the last that holds it."""
    innermost = modules[0]
    for root in reversed(modules):
        if name := next((name for name, module in root.named_modules() if module is innermost), None):
            return name
    return type(innermost).__name__
