"""What mmcv 1.x needs from a current torch, NumPy and yapf. mmcv 2 has none of these modules."""

import sys
from typing import Any

import numpy as np
import torch

from surefoot._runtime.internals import sync_buffers


def accept_device_numbers() -> None:
    """`MMDataParallel` asks torch for a stream by a GPU's number, and torch now wants a device."""
    module: Any = sys.modules["mmcv.parallel._functions"]
    real = module._get_stream
    module._get_stream = lambda gpu: real(torch.device("cuda", gpu) if isinstance(gpu, int) else gpu)


def format_without_verifying() -> None:
    """yapf has dropped that argument."""
    module: Any = sys.modules["mmcv.utils.config"]
    real = module.FormatCode
    module.FormatCode = lambda *arguments, verify=False, **keywords: real(*arguments, **keywords)


def restore_distributed_names() -> None:
    """`MMDistributedDataParallel` uses two private names that torch has dropped."""
    wrapper = sys.modules["mmcv.parallel.distributed"].MMDistributedDataParallel
    wrapper._use_replicated_tensor_module = False
    wrapper._sync_params = sync_buffers
    if "_run_ddp_forward" not in vars(wrapper):  # The later releases unpack a batch there.
        wrapper.forward = _unpack_and_forward


def _unpack_and_forward(wrapper: Any, *inputs: Any, **keywords: Any) -> Any:
    """torch no longer calls the `scatter` that opens mmcv's `DataContainer`s."""
    if wrapper.device_ids:
        (inputs,), (keywords,) = wrapper.scatter(inputs, keywords, wrapper.device_ids)
    return torch.nn.parallel.DistributedDataParallel.forward(wrapper, *inputs, **keywords)


def restore_numpy_aliases() -> None:
    """The toolboxes of that time write `np.int` for `int`, and so on."""
    for kind in (int, float, object, str):
        vars(np).setdefault(kind.__name__, kind)
