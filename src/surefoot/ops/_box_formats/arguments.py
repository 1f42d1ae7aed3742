"""The shape check for tensors with any leading dimensions."""

from torch import Tensor

from surefoot._runtime.arguments import FLOATS, bad_argument, check_tensor


def check_last_axis(op: str, name: str, tensor: Tensor, sizes: tuple[int, ...], allowed: str) -> None:
    rank = tensor.ndim if isinstance(tensor, Tensor) else 0
    check_tensor(op, name, tensor, ("any",) * rank, FLOATS)
    if rank == 0 or tensor.shape[-1] not in sizes:
        raise bad_argument(op, name, f"of shape {tuple(tensor.shape)}", allowed)
