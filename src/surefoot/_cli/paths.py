"""Paths that the shell left as they were typed."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from surefoot._files import user_path


def with_user_paths(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def expanded(**given: Any) -> None:
        command(**given | {name: user_path(each) for name, each in given.items() if isinstance(each, Path)})

    return expanded
