"""What environment reports print about the compiled module."""

import torch

from surefoot._version import __version__


def get_compiler_version() -> str:
    return f"none (Surefoot {__version__} stands in)"


def get_cuda_version() -> str:
    return torch.version.cuda or "not available"
