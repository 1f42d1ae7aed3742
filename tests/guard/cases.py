"""The scripts in `faults/`: each `bad_` one holds a mistake, and each `ok_` one a legal look-alike."""

import io
import json
from contextlib import redirect_stdout
from pathlib import Path

import torch

import surefoot

FOLDER = Path(__file__).parent / "faults"
CASES = {case["script"]: case for case in json.loads((FOLDER / "expected.json").read_text())}
LEGAL = sorted(path.name for path in FOLDER.glob("ok_*.py"))
_DEVICE_CHOICE = '"cuda" if torch.cuda.is_available() else "cpu"'


def run_case(name, device, *, fixed=False):
    """Run a script in this process, and return what it prints."""
    source = (FOLDER / name).read_text()
    for old, new in [(_DEVICE_CHOICE, repr(str(device))), *([CASES[name]["fix"]] if fixed else [])]:
        assert old in source
        source = source.replace(old, new)
    with redirect_stdout(io.StringIO()) as printed:
        exec(compile(source, FOLDER / name, "exec"), {"__name__": "__main__"})
    return printed.getvalue()


def report_of(name, device, options):
    """The report of a bad script's fault, and a sum that the device works out afterwards."""
    report = None
    try:
        with surefoot.guard(**options):
            run_case(name, device)
    except surefoot.InputError as error:
        report = error.report
    return report, torch.arange(5, device=device).sum().item()


def output_of(name, device, options):
    """What a legal or mended script prints without the guard, and with it."""
    plain = run_case(name, device, fixed=name in CASES)
    with surefoot.guard(**options):
        return plain, run_case(name, device, fixed=name in CASES)
