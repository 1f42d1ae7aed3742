"""What one `guard` block or `surefoot run` asks for."""

import os
from dataclasses import dataclass, field

from surefoot.errors import InputError


@dataclass(frozen=True, eq=False)
class Settings:
    """The mode, and where reports go.

    Attributes:
        report: An absolute path, so that a script may change directory.
        always_replay: Whether a replay file goes to the cache when there is no report to put it beside.
        owner: The process that asked. Any other process with these settings is one of its workers.
    """

    deferred: bool = False
    trace: bool = False
    eager: bool = False
    report: str | None = None
    always_replay: bool = False
    owner: int = field(default_factory=os.getpid)

    def __post_init__(self) -> None:
        if self.deferred and self.trace:
            hint = "Tracing waits for every operator, and deferring waits for none. Choose one."
            raise InputError("deferred and trace cannot be combined", hint=hint)
