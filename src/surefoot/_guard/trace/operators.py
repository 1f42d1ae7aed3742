"""What each of torch's operators does with values: computes them, moves them, or leaves them alone."""

# ruff: noqa: SIM905  As lists, these names would take a line each.
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from surefoot._runtime.internals import OpOverload, is_dispatched, schema_of, unhooked


class Role(Enum):
    IGNORED = auto()  # Views and the like. History belongs to the storage, so they need none.
    ALLOCATES = auto()
    MOVES = auto()  # Its first output holds values of its inputs.
    COMPUTES = auto()
    COMMUNICATES = auto()  # Its result may arrive later, and waiting could deadlock the ranks.
    FOREIGN = auto()


_IGNORED = """
    _unsafe_view _local_scalar_dense item is_nonzero set resize resize_as record_stream is_pinned detach
    squeeze unsqueeze t transpose as_strided unsafe_split unsafe_split_with_sizes unsafe_chunk
""".split()
_ALLOCATES = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided".split()
_COPIES = "_to_copy to clone contiguous _pin_memory pin_memory type_as".split()
_MOVES = """
    copy _copy_from reshape flatten cat concat concatenate stack hstack vstack index _unsafe_index
    index_select gather take take_along_dim masked_select embedding index_put _index_put_impl index_copy
    index_fill put scatter masked_scatter masked_fill slice_scatter select_scatter where maximum minimum
    max min amax amin clamp clamp_min clamp_max clip flip roll rot90 repeat repeat_interleave tile pad
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d pad_sequence tril triu sort topk kthvalue median mode unique_dim unique_consecutive
    _unique _unique2 upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d
    max_pool2d_with_indices pixel_shuffle pixel_unshuffle im2col fill
""".split()
# They take only a shape from `self`, as do the `*_like` and `new_*` operators.
_OVERWRITES = "copy fill zero normal uniform random bernoulli exponential geometric cauchy log_normal".split()
_SELECTORS = {"index", "indices", "mask", "condition", "repeats"}
_FILLERS = {"value", "padding_value", "self", "other", "min", "max"}
_UNDECLARED_WRITES = {"running_mean", "running_var"}  # The schemas of batch norm do not own up to these.
_OWN_NAMESPACES = {"aten", "prims", "quantized", "mkldnn", "mkl", "onednn"}
_SILENT_NAMESPACES = {"prim", "profiler"}
_COLLECTIVE_NAMESPACES = {"c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem"}
_USERS_NAMES = {"lift_fresh": "tensor", "_to_copy": "to", "_index_put_impl_": "index_put_"}

Argument = tuple[int, str]  # Its position and its name.


class Kind(NamedTuple):
    """An operator, as the tracer treats it.

    Attributes:
        run: Calls it, past the hook on `torch.ops`.
        reads: The tensor arguments whose values reach the output.
        writes: The tensor arguments that it changes.
        statistics: Batch norm's running statistics.
        fillers: The numbers that a moving operator puts among the moved values.
        may_alias: Whether it returns its input when there is nothing to do, as `to` does.
        is_copy: Whether the output is the same tensor to a user, in another place or dtype.
        has_workspace: Whether outputs after the first may hold padding that was never written.
    """

    name: str
    role: Role
    run: Any = None
    reads: tuple[Argument, ...] = ()
    writes: tuple[Argument, ...] = ()
    statistics: tuple[Argument, ...] = ()
    fillers: tuple[Argument, ...] = ()
    may_alias: bool = False
    is_copy: bool = False
    has_workspace: bool = False


def is_foreign(namespace: str) -> bool:
    return not (
        namespace in _OWN_NAMESPACES or namespace in _SILENT_NAMESPACES or namespace in _COLLECTIVE_NAMESPACES
    )


def pick(arguments: tuple[Argument, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [args[position] if position < len(args) else kwargs.get(name) for position, name in arguments]


def kind_of(operator: Any) -> Kind:
    if not isinstance(operator, OpOverload):  # Such as cond and flex_attention.
        return Kind(operator.name(), Role.FOREIGN, operator)
    namespace, _, name = schema_of(operator).name.partition("::")
    if is_foreign(namespace):
        return Kind(f"{namespace}.{name}", Role.FOREIGN, unhooked(operator))
    if namespace in _SILENT_NAMESPACES or not is_dispatched(operator.name()):  # Such as size.
        return Kind(name, Role.IGNORED, unhooked(operator))
    stem = name if name.endswith("__") else name.removesuffix("_")
    is_composite = operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    role = _role(namespace, stem, is_view=operator.is_view and not is_composite)
    if role is Role.COMPUTES and operator.is_view and stem != "lift_fresh":
        role = Role.MOVES
    ignores_self = name.endswith("_like") or name.startswith("new_") or stem == "lift_fresh"
    ignores_self |= stem in _OVERWRITES and (stem != name or stem == "fill")
    reads, writes, statistics, fillers = [], [], [], []
    for position, argument in enumerate(schema_of(operator).arguments):
        place = (position, argument.name)
        if role is Role.MOVES and argument.name in _FILLERS:
            fillers.append(place)
        if "Tensor" not in str(argument.type):
            continue
        if argument.alias_info is not None and argument.alias_info.is_write:
            writes.append(place)
        if argument.name in _UNDECLARED_WRITES:
            statistics.append(place)
        selects = role is Role.MOVES and argument.name in _SELECTORS
        if not (argument.is_out or selects or (ignores_self and position == 0)):
            reads.append(place)
    return Kind(
        _USERS_NAMES.get(name, name if name.startswith("__") else name.lstrip("_")),
        role,
        unhooked(operator),
        tuple(reads),
        tuple(writes),
        tuple(statistics),
        tuple(fillers),
        may_alias=is_composite,
        is_copy=stem in _COPIES,
        has_workspace="backward" not in name,
    )


def _role(namespace: str, stem: str, *, is_view: bool) -> Role:
    if namespace in _COLLECTIVE_NAMESPACES:
        return Role.COMMUNICATES
    if stem in _IGNORED or (is_view and stem != "lift_fresh"):
        return Role.IGNORED
    if stem in _ALLOCATES:
        return Role.ALLOCATES
    return Role.MOVES if stem in _MOVES or stem in _COPIES else Role.COMPUTES
