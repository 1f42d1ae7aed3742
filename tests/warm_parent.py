"""What the server of `tests.processes` does once, so that each process forked from it need not."""

import gc

import matplotlib.backends.backend_svg  # noqa: F401
import torch
import torch._dynamo  # Every optimizer imports it.
import torch.distributed.run

import surefoot._tasks.api
import surefoot._tasks.jobs
import tests.cli.program  # noqa: F401

torch.set_num_threads(1)  # A pool of threads would not survive the fork.
surefoot.ops.resize_cross_entropy(torch.zeros(1, 2, 1, 1), torch.zeros(1, 2, 2, dtype=torch.uint8))
gc.freeze()  # Collecting would copy every page.
