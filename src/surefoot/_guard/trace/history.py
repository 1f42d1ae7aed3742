"""Where the values in each storage came from.

A storage remembers the few calls that made its values, and the range that each made. Operators that only move
values pass those on. So history holds no tensor and no chain of calls: its size follows the live tensors.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from surefoot._guard.sites import Mark, Site
from surefoot._guard.trace.measuring import Span, fills_storage

MOST_SOURCES = 16
MOST_OPERANDS = 4


class How(Enum):
    MADE = auto()
    ALLOCATED = auto()  # Memory that nothing has written yet.
    FOUND = auto()  # The values were there when `op` first read them.
    CHANGED = auto()  # Something unseen wrote them after `op`.


class Write(NamedTuple):
    """A call, and the range of what it wrote if that was measured. Another process sends a `Site`."""

    op: str
    where: Mark | Site
    span: Span | None = None
    how: How = How.MADE

    def site(self) -> Site:
        return self.where.resolve() if isinstance(self.where, Mark) else self.where


class Source(NamedTuple):
    """A write that made new values, and those that made its inputs."""

    write: Write
    operands: tuple[Write, ...] = ()


@dataclass(slots=True)
class Contents:
    """One storage's history.

    Attributes:
        born: The call that created it, or the tensor that it is a copy of.
        latest: The last write to any part of it.
        sources: The makers of its values, oldest first.
        nan: With `infinity`, the first maker of such values, however they were computed on since.
    """

    born: Write
    latest: Write
    sources: tuple[Source, ...]
    nan: Source | None = None
    infinity: Source | None = None

    def unexplained(self) -> Source:
        """Who is behind a value that no measured write accounts for."""
        unmeasured = (source for source in reversed(self.sources) if source.write.span is None)
        return next(unmeasured, None) or Source(self.latest._replace(span=None, how=How.CHANGED))

    def notice(self, span: Span | None) -> None:
        """Take note of what a later look at the values has shown."""
        if self.nan is None and has_nan(span):
            self.nan = self.unexplained()
        if self.infinity is None and has_infinity(span):
            self.infinity = self.unexplained()


class History:
    """It is kept on the storages, and so dies with them. A weak dictionary costs several times as much."""

    def __init__(self) -> None:
        self._token = object()  # What an earlier tracer left on a storage is out of date.

    def of(self, tensor: Tensor) -> Contents | None:
        entry = getattr(tensor.untyped_storage(), "_surefoot", None)
        return entry[1] if entry is not None and entry[0] is self._token else None

    def put(self, tensor: Tensor, contents: Contents) -> Contents:
        tensor.untyped_storage()._surefoot = (self._token, contents)  # type: ignore[attr-defined]
        return contents

    def record(
        self,
        tensor: Tensor,
        write: Write,
        sources: tuple[Source, ...],
        nan: Source | None = None,
        infinity: Source | None = None,
    ) -> Contents:
        if (known := self.of(tensor)) is None:
            return self.put(tensor, Contents(write, write, sources, nan, infinity))
        if fills_storage(tensor):
            known.latest, known.sources, known.nan, known.infinity = write, sources, nan, infinity
        else:
            known.latest, known.sources = write, fewest((*known.sources, *sources))
            known.nan, known.infinity = nan or known.nan, infinity or known.infinity
        return known


def has_nan(span: Span | None) -> bool:
    return span is not None and span[0] != span[0]


def has_infinity(span: Span | None) -> bool:
    return span is not None and (span[0] == -math.inf or span[1] == math.inf)


def covers(span: Span | None, value: float) -> bool:
    return span is not None and span[0] <= value <= span[1]


def computed(write: Write, inputs: Sequence[Contents]) -> Source:
    makers = [(each.infinity or each.sources[-1]).write for each in inputs[:MOST_OPERANDS]]
    return Source(write, tuple(makers))


def moved(write: Write, inputs: Sequence[Contents], fillers: Iterable[object] = ()) -> tuple[Source, ...]:
    """The sources that can have got through, and the write itself if they do not explain its range."""
    sources = [source for each in inputs for source in each.sources]
    sources += [
        Source(write._replace(span=(each, each))) for each in fillers if isinstance(each, (int, float))
    ]
    if write.span is not None and not has_nan(write.span):
        low, high = write.span
        sources = [
            each for each in sources if not (span := each.write.span) or not (span[1] < low or span[0] > high)
        ]
        spans = [source.write.span for source in sources]
        if None not in spans and not all(any(covers(span, end) for span in spans) for end in write.span):
            sources.insert(
                0, computed(write, inputs)
            )  # A cast has rounded or wrapped, or a scatter added up.
    return fewest(sources) or (computed(write, inputs),)


def fewest(sources: Sequence[Source]) -> tuple[Source, ...]:
    """At most `MOST_SOURCES`. Repeats of a call are merged, then the oldest go, but not the extremes."""
    if len(sources) <= MOST_SOURCES:
        return tuple(sources)
    merged: dict[object, Source] = {}
    for source in sources:
        write = source.write
        where = (
            tuple([offset for _, offset in write.where.places])
            if isinstance(write.where, Mark)
            else write.where
        )
        key = (write.op, where, write.how, write.span is None, has_nan(write.span))
        if (earlier := merged.pop(key, None)) and (old := earlier.write.span) and (new := write.span):
            source = source._replace(write=write._replace(span=(min(old[0], new[0]), max(old[1], new[1]))))
        merged[key] = source
    left = list(merged.values())
    if len(left) <= MOST_SOURCES:
        return tuple(left)
    older, newest = left[: 2 - MOST_SOURCES], left[2 - MOST_SOURCES :]
    ranged = [(span, each) for each in older if (span := each.write.span) and not has_nan(span)]
    if ranged:
        newest[:0] = min(ranged, key=lambda pair: pair[0][0])[1], max(ranged, key=lambda pair: pair[0][1])[1]
    return tuple(newest)
