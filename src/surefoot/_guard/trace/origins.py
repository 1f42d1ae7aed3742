"""From a storage's history to the sentences that say who made a value."""

import math
from dataclasses import dataclass
from typing import Any

from surefoot._guard.sites import Site
from surefoot._guard.trace.constants import Constant
from surefoot._guard.trace.history import Contents, How, Source, Write, covers, has_nan

MOST_RIVALS = 2
_LITERALS = {"tensor", "scalar_tensor"}  # torch also calls these for `mask[0] = 255`.
_VERBS = {
    How.MADE: "was made by {op} at {site}",
    How.ALLOCATED: "is in memory that {op} allocated at {site}, and no operator was seen to write",
    How.FOUND: "came from outside the traced operators, and was first read by {op} at {site}",
    How.CHANGED: "was written by code that tracing cannot see, such as NumPy, after {op} at {site}",
}


@dataclass(frozen=True)
class Origin:
    """Who made a value.

    Attributes:
        subject: The value, as the sentence names it.
        rivals: Other lines whose values are mixed into the same tensor, and span this one too.
        constant: A variable on the maker's line that holds the value.
        latest: The last write to the value's tensor, if that is on another line than the maker.
        table: The shape and the creation of the parameter that the value was an index into.
    """

    subject: str
    source: Source
    rivals: tuple[Write, ...] = ()
    constant: Constant | None = None
    latest: Write | None = None
    table: tuple[list[int], Write] | None = None

    def lines(self) -> list[str]:
        write = self.source.write
        site = write.site()
        verb = "came from Python or NumPy at {site}" if write.op in _LITERALS else _VERBS[write.how]
        first = f"{self.subject} " + verb.format(op=write.op, site=_place(site))
        if site.step:
            first += f", after {site.step:,} optimizer step{'s' * (site.step > 1)}"
        lines = [first]
        if self.constant:
            lines.append(f"that line uses {self.constant.name}, which is set at {self.constant.line}")
        lines += [f"from {_values_of(each)}" for each in self.source.operands]
        lines += [f"it could also be among {_values_of(each)}" for each in self.rivals]
        if self.latest:
            lines.append(f"its tensor was last written by {self.latest.op} at {_place(self.latest.site())}")
        if self.table:
            lines.append(f"the {self.table[0]} parameter that it indexes was made at {self.table[1].site()}")
        return list(dict.fromkeys(lines))

    def as_json(self) -> dict[str, Any]:
        constant, table = self.constant, self.table
        return {
            **_as_json(self.source.write),
            "operands": [_as_json(write) for write in self.source.operands],
            "rivals": [_as_json(write) for write in self.rivals],
            "constant": constant and {"name": constant.name, **constant.line._asdict()},
            "latest": self.latest and _as_json(self.latest),
            "table": table and {"shape": table[0], **_as_json(table[1])},
        }


def makers(contents: Contents, value: float) -> tuple[Source, tuple[Write, ...]]:
    """The likeliest maker of a value that the storage holds, and its rivals on other lines.

    A write whose least or greatest value it is has surely made one. Of others, the narrowest is likeliest.
    """
    if not math.isfinite(value):
        contents.notice((value, value))
        return (contents.nan if math.isnan(value) else contents.infinity) or contents.unexplained(), ()
    newest_first = contents.sources[::-1]
    spanning = [(span, each) for each in newest_first if (span := each.write.span) and covers(span, value)]
    if not spanning:  # A NaN hides the range of the values beside it.
        return next((each for each in newest_first if has_nan(each.write.span)), contents.unexplained()), ()
    spanning.sort(key=lambda pair: (value not in pair[0], pair[0][1] - pair[0][0]))
    span, best = spanning[0]
    others = {str(each.write.site()): each.write for _, each in spanning}
    del others[str(best.write.site())]
    return best, () if value in span else tuple(others.values())[:MOST_RIVALS]


def shown(value: float) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _place(site: Site) -> str:
    inside = f", inside {site.library}" if site.library else ""
    return f"{site}{inside}" + (f", in the backward pass ({site.node})" if site.node else "")


def _values_of(write: Write) -> str:
    whose = "given" if write.op in _LITERALS else f"of {write.op}"
    return f"{_range(write)} {whose} at {_place(write.site())}"


def _range(write: Write) -> str:
    if write.span is None or has_nan(write.span):
        return "the values"
    low, high = map(shown, write.span)
    return f"the {low}" if low == high else f"the values {low} to {high}"


def _as_json(write: Write) -> dict[str, Any]:
    site = write.site()
    return {
        "op": write.op,
        "how": write.how.name.lower(),
        "file": site.file,
        "line": site.line,
        "function": site.function,
        "module": site.module,
        "backward": site.node,
        "step": site.step,
        "range": write.span and list(write.span),
    }
