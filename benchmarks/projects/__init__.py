"""Other people's projects, each from an unmodified and unbuilt clone, under `surefoot run --drop-in`.

    python -m benchmarks.projects.NAME CLONE [--out FOLDER] [CASE ...]

Each module makes up data, and calls the project's own scripts. docs/drop-in.md says what to install first.
"""

import argparse
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Project:
    clone: Path
    work: Path  # An empty folder, for the data and the results.
    device: str

    def run(self, *words: object, folder: str = ".", **variables: object) -> str:
        """Run a script from `folder` of the clone, and give what it printed."""
        paths = os.pathsep.join(filter(None, [str(self.clone), os.environ.get("PYTHONPATH")]))
        environment = (
            os.environ | {"PYTHONPATH": paths} | {name: str(each) for name, each in variables.items()}
        )
        command = [sys.executable, "-m", "surefoot", "run", "--drop-in", *map(str, words)]
        log = self.work / "log.txt"
        with log.open("w") as file:
            done = subprocess.run(command, cwd=self.clone / folder, env=environment, stdout=file, stderr=file)
        if done.returncode:
            raise RuntimeError(f"{words[0]} ended with {done.returncode}:\n{log.read_text()[-6000:]}")
        return log.read_text()


def last_number(label: str, log: str) -> float:
    """The one that last follows the pattern `label`. It must be finite."""
    found = re.findall(rf"{label}\s*(\S*?(?:[\d.]+(?:e-?\d+)?|nan|inf))", log)
    if not found or not math.isfinite(float(found[-1])):
        raise RuntimeError(f"no finite number follows {label!r} in:\n{log[-6000:]}")
    return float(found[-1])


def main(cases: Mapping[str, Callable[[Project], str]]) -> None:
    """Each case trains and predicts, and says what came of it."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clone", type=Path)
    parser.add_argument("cases", nargs="*", help=f"all by default: {', '.join(cases)}")
    parser.add_argument("--out", type=Path, help="keep the data, logs and results here")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_intermixed_args()
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.cases or cases:
            work, started = Path(arguments.out or scratch).resolve() / name, time.perf_counter()
            work.mkdir(parents=True)
            try:
                outcome = cases[name](Project(arguments.clone.resolve(), work, arguments.device))
            except RuntimeError as error:
                outcome, failed = f"FAILED: {error}", True
            print(f"{name}, {time.perf_counter() - started:.0f} s: {outcome}", flush=True)
    raise SystemExit(int(failed))
