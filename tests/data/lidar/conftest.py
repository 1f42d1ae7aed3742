import random

import pytest

PIECES = (
    b"",
    b" ",
    b"\n",
    b"0",
    b"-",
    b",",
    b'"',
    b"nan",
    b"1e99",
    b"1e-320",
    b"9" * 12,
    b"_",
    b"\xff",
    b"\0",
)


@pytest.fixture
def mutations():
    """Seeded damaged copies of a file, which keep enough of it to get past the first checks."""

    def damage(clean, count):
        rng = random.Random(0)
        for _ in range(count):
            content = bytearray(clean)
            for _ in range(rng.randint(1, 3)):
                start = rng.randrange(len(content) + 1)
                piece = rng.choice([*PIECES, rng.randbytes(4)])
                content[start : start + rng.choice([0, 1, len(piece), len(piece), 10_000])] = piece
            yield bytes(content)

    return damage
