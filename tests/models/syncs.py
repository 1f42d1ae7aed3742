"""Finding, without a GPU, the operators that would make the host wait for one."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_WAITING = {
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select"),
    *("_unique2", "unique_dim", "unique_consecutive", "bincount", "repeat_interleave", "nms"),
}


class NoSyncs(TorchDispatchMode):
    """Refuses reading values, shapes that depend on values, and tensors copied from Python lists.

    Attributes:
        calls: Each operator's name with the shapes of its tensor arguments, in order.
    """

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        assert name not in _WAITING, f"{operator} waits for the GPU"
        if name.startswith("lift_fresh"):
            assert args[0].ndim == 0, "a tensor is copied from the host"
        if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
            assert all(index is None or index.dtype != torch.bool for index in args[1]), "a mask is an index"
        self.calls.append((name, [tuple(arg.shape) for arg in args if isinstance(arg, torch.Tensor)]))
        return operator(*args, **(kwargs or {}))
