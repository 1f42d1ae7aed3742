"""The property that every parser has: any bytes give a result or an `InputError`, and soon."""

import random
import re
import signal
import warnings
from contextlib import contextmanager

from surefoot import InputError

PIECES = [
    *(char.encode() for char in " \t\n\r,;|\"'.-+#:=[]{}()&*!%?\\/_0e²\ufeff\0"),
    *(
        b"",
        b"nan",
        b"inf",
        b"-1",
        b"1e999",
        b"1e-320",
        b"9" * 12,
        b"null",
        b"true",
        b"[]",
        b"{}",
        b'""',
        b"\xff",
    ),
    *(b"\\u0000", b"\\ud800", b'"\\U99999999"', b"&a ", b"*a ", b"---\n", b"!!str ", b"<<: ", b"- "),
]
# Long runs find patterns that backtrack, parsers that recurse, and Python's limit on digits.
RUNS = [b"9" * 60_000 + b"x", b"9" * 5000, b"[" * 3000, b" " * 60_000 + b"x"]
PATIENCE_CPU_SECONDS = 10

_TOKEN = re.compile(rb'"[^"]*"|[\w.+-]+')


def damaged(clean, count, seed=0):
    """Seeded copies of a file, most of which keep enough of it to get past the first checks."""
    rng = random.Random(seed)
    tokens = [match.span() for match in _TOKEN.finditer(clean)]
    yield from (b"", rng.randbytes(200), clean * 2)
    for run in RUNS:
        start, stop = rng.choice([span for span in tokens if clean[span[0] : span[1]].isdigit()] or tokens)
        yield clean[:start] + run + clean[stop:]
    for _ in range(count):
        content = bytearray(clean)
        for _ in range(rng.choice([1, 1, 2, 3])):
            piece = rng.choice(PIECES) if rng.random() < 0.8 else rng.randbytes(rng.randint(1, 4))
            start = rng.randrange(len(content) + 1)
            stop = start + rng.choice([0, 0, 1, 1, len(piece), len(piece), 6, len(content)])
            start, stop = rng.choice(tokens) if rng.random() < 0.4 else (start, stop)
            content[start:stop] = piece
        yield bytes(content)


def check_parser(parse, clean, count, seed=0):
    """`parse` takes bytes, and asserts what must hold of its result. Returns the errors that it raised."""
    parse(clean)
    refusals = []
    for content in damaged(clean, count, seed):
        try:
            with _patience(), warnings.catch_warnings():
                warnings.simplefilter("error", RuntimeWarning)  # numpy's, for overflow and NaN
                parse(content)
        except InputError as error:
            refusals.append(error)
        except BaseException as error:
            error.add_note(f"The input was {content[:1000]!r}")
            raise
    assert refusals, "nothing was refused, so the damage did not reach the parser"
    return refusals


class _Hang(BaseException):
    """Not an `Exception`, which a parser might report as a damaged file."""


@contextmanager
def _patience():
    def give_up(*_):
        raise _Hang

    before = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
