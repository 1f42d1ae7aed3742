"""What the doctor finds."""

from typing import Literal, NamedTuple


class Problem(NamedTuple):
    """An error stops something from working. A warning makes it slower, or matters on other machines."""

    severity: Literal["error", "warning"]
    subject: str
    problem: str
    remedy: str
