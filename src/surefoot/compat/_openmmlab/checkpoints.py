"""What mmengine's checkpoints hold besides tensors, made acceptable to torch's safe loading.

Its logs are NumPy arrays in a `HistoryBuffer`, whose four statistics are pickled as calls of `getattr`. The
real `getattr` would let a file reach any function, so the file gets one that finds those four alone.
"""

from collections.abc import Callable
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch

_STATISTICS = ("min", "max", "mean", "current")
_NUMPY_KINDS = "?bBhHiIlLqQefdU"


def allow_in_checkpoints() -> None:
    from mmengine import ConfigDict
    from mmengine.logging import HistoryBuffer

    torch.serialization.add_safe_globals([*harmless_globals(HistoryBuffer), ConfigDict])


def harmless_globals(history: type) -> list[Any]:
    """For `safe_globals`. `history` is the class that the logs are to load as."""

    def statistic(owner: object, name: object) -> Callable[..., Any] | None:
        if owner is not history or name not in _STATISTICS:
            raise UnpicklingError(f"the checkpoint asks for the attribute {name!r} of {owner!r}")
        return getattr(history, str(name), None)

    logs = (history, "mmengine.logging.history_buffer.HistoryBuffer"), (statistic, "builtins.getattr")
    return [*logs, *_numpy_globals()]


def allow_numpy() -> None:
    torch.serialization.add_safe_globals(_numpy_globals())


def _numpy_globals() -> list[Any]:
    builders = np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]
    homes = ("numpy.core.multiarray", "numpy._core.multiarray")  # In NumPy 1, and in NumPy 2.
    return [
        np.ndarray,
        np.dtype,
        *{type(np.dtype(kind)) for kind in _NUMPY_KINDS},
        *((builder, f"{home}.{builder.__name__}") for builder in builders for home in homes),  # type: ignore[union-attr]
    ]
