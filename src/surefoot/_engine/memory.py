"""Recognising a lack of memory, and saying which settings to lower."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from surefoot._spelling import spelt

# As torch on a GPU and on a CPU, cuBLAS and cuDNN, OpenCV, C++ and a loader worker put it.
_EXHAUSTED = re.compile(
    r"out of memory|can't allocate memory|not enough memory|STATUS_\w*ALLOC(ATION)?_FAILED"
    r"|Insufficient memory|std::bad_alloc|Caught \w*MemoryError"
)


def causes(error: BaseException) -> Iterator[BaseException]:
    """`error`, and those that it was raised in handling. Tidying up after a fault may itself fail."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        yield link
        seen.append(link)
        link = link.__cause__ or link.__context__


def lack_of_memory(error: BaseException) -> str | None:
    """What could not be allocated, if that is why `error` was raised."""
    for cause in causes(error):
        lines = [line for line in str(cause).splitlines() if line.strip()]
        if isinstance(cause, MemoryError) or (isinstance(cause, OSError) and cause.errno == errno.ENOMEM):
            return lines[0] if lines else "an allocation failed"
        if not isinstance(cause, ValueError | OSError) and (found := list(filter(_EXHAUSTED.search, lines))):
            # A worker's error ends with the cause, and torch's goes on about its allocator.
            line = lines[-1] if "DataLoader worker" in found[0] else found[0]
            return ". ".join(re.sub(r"\[enforce fail at .*?\] .*?\. ", "", line).split(". ")[:3])
    return None


@contextmanager
def advising(advice: str) -> Iterator[None]:
    """Add `advice` as a note to an error for lack of memory, unless an inner block has added its own."""
    try:
        yield
    except Exception as error:
        if lack_of_memory(error) and not getattr(error, "__notes__", None):
            error.add_note(spelt(advice))
        raise
