"""`surefoot` as a rank that torchrun has forked.

Unless `PRECISION` says otherwise it is in float64, where rounding cannot hide or mimic a difference.
With `DIE_IN_STEP` set, rank 1 is killed in that step of torchrun's first attempt.
"""

import os
import signal

import torch

from surefoot._cli import main
from tests.cli.program import die, in_step

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A forked rank inherits torchrun's handler.
    torch.set_default_dtype(getattr(torch, os.environ.get("PRECISION", "float64")))
    step = os.environ.get("DIE_IN_STEP")
    if step and os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        in_step(int(step), die)
    try:
        main()
    except SystemExit as stop:
        if stop.code:  # torchrun expects a forked rank to return.
            raise
