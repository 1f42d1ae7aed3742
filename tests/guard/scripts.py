"""Writing small scripts, and running them in new interpreters."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import dedent

from tests.cli.program import PATIENCE_SECONDS, Outcome

RUN = ("-m", "surefoot", "run")


def write(path, source):
    """Returns the number of the line that ends in `# FAULT`, if there is one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dedent(source))
    return next((n for n, line in enumerate(source.splitlines(), 1) if line.endswith("# FAULT")), None)


@contextmanager
def started(folder, *words, **variables):
    """`python WORDS` in a process group of its own, which does not outlive the block."""
    if folders := os.environ.get("PYTHONPATH"):  # They may be relative to the directory that it leaves.
        folders = [*variables.get("PYTHONPATH", "").split(os.pathsep), *folders.split(os.pathsep)]
        variables["PYTHONPATH"] = os.pathsep.join(str(Path(each).absolute()) for each in folders if each)
    with subprocess.Popen(
        [sys.executable, *map(str, words)],
        cwd=folder,
        env={**os.environ, "OMP_NUM_THREADS": "1", **variables},
        text=True,
        start_new_session=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, given=""):
    out, err = process.communicate(given, timeout=PATIENCE_SECONDS)
    return Outcome(process.returncode, out, err)


def python(folder, *words, given="", **variables):
    with started(folder, *words, **variables) as process:
        return finish(process, given)
