"""What a guarded interpreter does before the script starts. It runs in every worker, so it imports little."""

import atexit
import os
import sys
from importlib import import_module

from surefoot._guard.imports import when_imported

VARIABLE = "SUREFOOT_RUN"
DROP_IN_VARIABLE = "SUREFOOT_DROP_IN"


def arm() -> None:
    if encoded := os.environ.get(VARIABLE):
        atexit.register(_at_exit)  # Registered first, it runs last.
        when_imported("torch", lambda: _start_guard(encoded))
        # The guard stands on the runtime, and must not start from inside one of its half-imported modules.
        when_imported("surefoot._runtime", lambda: import_module("torch"))


def _start_guard(encoded: str) -> None:
    import json

    from surefoot._guard.settings import Settings

    settings = Settings(**json.loads(encoded))
    try:
        from surefoot._guard import ending, session

        session.begin(settings)
    except Exception as failure:
        if os.getpid() == settings.owner:
            raise
        # The script has started a program from another environment, whose torch may be too old.
        print(f"surefoot: {sys.executable} runs without the guard: {failure}", file=sys.stderr)
    else:
        ending.watch_script()
        ending.watch_forked_workers()


def _at_exit() -> None:
    if ending := sys.modules.get("surefoot._guard.ending"):
        ending.at_exit()
