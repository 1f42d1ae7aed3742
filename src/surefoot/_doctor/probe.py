"""The doctor's child process: `python -m surefoot._doctor.probe [DEVICE]`.

Without a device it describes the libraries; with one it tests the operators there. It announces each step
before taking it, so that a crash or a hang is pinned on that step.
"""

import json
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

_MARK = "surefoot-probe "
_PATIENCE_SECONDS = 300
IMPORT_STEP = "import surefoot.ops"


class Outcome(NamedTuple):
    result: Any = None
    failure: str | None = None


def run_probe(device: str | None = None) -> dict[str, Outcome]:
    """Each step that the child began, by name."""
    # -P keeps a file such as torch.py in the current folder from being imported.
    command = [sys.executable, "-P", "-m", __name__, *([device] if device else [])]
    try:
        child = subprocess.run(command, capture_output=True, timeout=_PATIENCE_SECONDS)
        output, last_words = child.stdout, child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        how = f"signal {-child.returncode}" if child.returncode < 0 else f"exit code {child.returncode}"
        ending = f"the process ended with {how}" + (f": {last_words}" if last_words else "")
    except subprocess.TimeoutExpired as timeout:
        output, ending = timeout.stdout or b"", f"there was no answer in {_PATIENCE_SECONDS} s"
    outcomes = {}
    for line in output.decode(errors="replace").splitlines():
        if line.startswith(_MARK):
            name, outcome = json.loads(line.removeprefix(_MARK))
            outcomes[name] = Outcome(*outcome) if outcome else Outcome(failure=ending)
    return outcomes or {IMPORT_STEP if device else "torch": Outcome(failure=ending)}


def _torch() -> dict[str, Any]:
    import torch

    return {"version": torch.__version__, "cuda": torch.version.cuda, "hip": torch.version.hip}


def _gpus() -> dict[str, Any]:
    import torch

    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {
        "architectures": torch.cuda.get_arch_list(),
        "complaint": str(complaints[0].message) if complaints else None,
        "devices": [
            {"name": gpu.name, "capability": [gpu.major, gpu.minor], "memory_bytes": gpu.total_memory}
            for gpu in map(torch.cuda.get_device_properties, range(count))
        ],
    }


def _torchvision() -> str:
    import torch
    import torchvision

    torchvision.ops.nms(torch.zeros(1, 4), torch.zeros(1), 0.5)  # It imports even without its operators.
    return torchvision.__version__


def _version(module: str) -> str:
    return import_module(module).__version__


def _import_operators() -> None:
    import_module("surefoot._doctor.known_answers")


def _steps(device: str | None) -> Iterator[tuple[str, Callable[[], Any]]]:
    if device is None:
        yield "torch", _torch
        yield "gpus", _gpus
        yield "torchvision", _torchvision
        for module in ("numba", "triton"):
            yield module, partial(_version, module)
        return
    yield IMPORT_STEP, _import_operators
    if answers := sys.modules.get("surefoot._doctor.known_answers"):
        for name in answers.KNOWN_ANSWERS:
            yield name, partial(answers.check, name, device)


def _tell(name: str, outcome: Outcome | None) -> None:
    print(f"\n{_MARK}{json.dumps([name, outcome])}", flush=True)


def main(device: str | None = None) -> None:
    for name, step in _steps(device):
        _tell(name, None)
        try:
            outcome = Outcome(step())
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            outcome = Outcome(failure=f"{type(error).__name__}: {first_line}")
        _tell(name, outcome)


if __name__ == "__main__":
    main(*sys.argv[1:])
