"""Whether the driver, the GPUs and this build of torch go together."""

import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from surefoot._doctor.problem import Problem
from surefoot._guard.binaries import runs_on
from surefoot._runtime.triton_advice import CHOOSE_A_BUILD

# Any minor version of CUDA runs on the first driver of its major version.
_LEAST_DRIVERS = {"11": 450, "12": 525, "13": 580}
_LEAST_CAPABILITY_FOR_TRITON = (8, 0)


class Driver(NamedTuple):
    """What nvidia-smi says, whether or not torch works."""

    version: str | None = None
    gpus: Sequence[str] = ()
    complaint: str | None = None


def ask_driver() -> Driver:
    command = ["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    except OSError:
        return Driver()
    except subprocess.TimeoutExpired:
        return Driver(complaint="it does not answer")
    rows = [line.split(", ", 1) for line in answer.stdout.splitlines() if ", " in line]
    if answer.returncode or not rows:
        return Driver(complaint=(answer.stdout + answer.stderr).strip().partition("\n")[0] or None)
    return Driver(rows[0][0], [name for _, name in rows])


def gpu_problems(driver: Driver, build: Mapping[str, Any], seen: Mapping[str, Any]) -> Iterator[Problem]:
    """`build` and `seen` are the probe's "torch" and "gpus" steps."""
    if seen["devices"]:
        if build["cuda"]:
            yield from _architecture_problems(seen["devices"], seen["architectures"])
        elif build.get("hip"):
            problem = "Surefoot's kernels compile for AMD's gfx942, but have never run on an AMD GPU"
            yield Problem("warning", "rocm", problem, "If an operator fails there, use --device cpu.")
    elif driver.gpus:
        yield _why_unseen(driver, build, seen["complaint"])
    elif build.get("hip"):
        problem = f"is built for ROCm {build['hip']}, but sees no AMD GPU"
        remedy = (
            "If this machine has one, check that rocminfo lists it, that you may open /dev/kfd and /dev/dri, "
            "and that HIP_VISIBLE_DEVICES does not hide it."
        )
        yield Problem("warning", "torch", problem, remedy)
    elif driver.complaint:
        updated = "mismatch" in driver.complaint
        remedy = (
            "The driver was updated while it was loaded: restart the machine."
            if updated
            else "If this machine has a GPU, reinstall its driver. Start a container with --gpus all."
        )
        yield Problem("error" if updated else "warning", "driver", f"nvidia-smi: {driver.complaint}", remedy)


def _architecture_problems(gpus: Sequence[Mapping[str, Any]], built_for: Sequence[str]) -> Iterator[Problem]:
    for name, (major, minor) in {gpu["name"]: gpu["capability"] for gpu in gpus}.items():
        if not runs_on(built_for, (major, minor)):
            problem = f"was built for {', '.join(built_for)}, but {name} is sm_{major}{minor}"
            remedy = f"Install a build for a CUDA version that supports this GPU, {CHOOSE_A_BUILD}."
            yield Problem("error", "torch", problem, remedy)
        elif (major, minor) < _LEAST_CAPABILITY_FOR_TRITON:
            problem = f"is made for sm_80 and later, but {name} is sm_{major}{minor}"
            yield Problem("warning", "triton", problem, "If an operator fails there, use --device cpu.")


def _why_unseen(driver: Driver, build: Mapping[str, Any], complaint: str | None) -> Problem:
    gpu, cuda = driver.gpus[0], build["cuda"]
    if not cuda:
        problem = f"{build['version']} was built without CUDA, so it cannot use the {gpu}"
        return Problem("error", "torch", problem, f"Install a CUDA build, {CHOOSE_A_BUILD}.")
    least = _LEAST_DRIVERS.get(cuda.partition(".")[0], 0)
    series = (driver.version or "").partition(".")[0]
    if series.isdecimal() and int(series) < least:
        problem = f"{driver.version} is too old for this torch's CUDA {cuda}"
        remedy = f"Install driver {least} or newer, or torch for an older CUDA, {CHOOSE_A_BUILD}."
        return Problem("error", "driver", problem, remedy)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and not complaint:
        problem = f"is {visible!r}, which hides the {gpu}"
        return Problem("warning", "CUDA_VISIBLE_DEVICES", problem, "Unset it to use the GPU.")
    problem = f"cannot use the {gpu}" + (f": {complaint}" if complaint else "")
    remedy = "Check that you may open /dev/nvidia*. After a suspend or a driver update, restart the machine."
    return Problem("error", "torch", problem, remedy)
