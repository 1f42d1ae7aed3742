"""An operator's arguments as JSON and a few compact tensors, and back.

In the JSON, None, booleans, integers, text and lists stand for themselves. Any other value is an object with
one key, such as `{"float": "nan"}` or `{"tensor": 0}`, which counts into a list of tensor descriptions.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from surefoot._guard.constraints import distinct
from surefoot._guard.rules.rule import FLOATS, INTEGERS

_CONSTANTS = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32)
_SAVED_TYPES = (*FLOATS, *INTEGERS, torch.bool)


def pack(value: Any, tensors: list[Tensor]) -> Any:
    """Appends the tensors in `value` to `tensors`, each once."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, list | tuple):
        return [pack(item, tensors) for item in value]
    if isinstance(value, Tensor):
        if not any(value is known for known in tensors):
            tensors.append(value)
        return {"tensor": next(index for index, known in enumerate(tensors) if known is value)}
    for kind, cls in {"float": float, "complex": complex, "device": torch.device, **_CONSTANTS}.items():
        if isinstance(value, cls):
            return {kind: str(value).removeprefix("torch.")}
    return None  # A random generator, which no check reads.


def unpack(packed: Any, tensors: Sequence[object], device: torch.device) -> Any:
    match packed:
        case None | bool() | int() | str():
            return packed
        case list():
            return [unpack(item, tensors, device) for item in packed]
        case {"tensor": int(index)}:
            return tensors[index]
        case {"float": str(text)}:
            return float(text)
        case {"complex": str(text)}:
            return complex(text)
        case {"device": str()}:
            return device
    ((kind, name),) = packed.items()
    return _constant(kind, name)


def store(
    tensors: Sequence[Tensor], needed: Sequence[Tensor], bad_value: float | str, room: int
) -> tuple[list[dict[str, Any]], dict[str, Tensor]]:
    """A description of each tensor, and the values that fit in `room` bytes, by its number.

    The needed come first, then the small. Of a needed one that does not fit, an excerpt is kept.
    """
    descriptions = [_describe(tensor) for tensor in tensors]
    is_needed = [any(tensor is other for other in needed) for tensor in tensors]
    saved = {}
    for number in sorted(range(len(tensors)), key=lambda at: (not is_needed[at], tensors[at].numel())):
        if not _can_be_saved(tensors[number]):
            continue
        values = _compact(tensors[number])
        if values.nbytes <= room:
            room -= values.nbytes
            descriptions[number]["kept"] = "all"
        elif is_needed[number]:
            flat = values.reshape(-1)
            at = _first_place(flat, bad_value)
            descriptions[number] |= {"kept": "excerpt", "excerpt_of": list(values.shape), "excerpt_at": at}
            values = torch.stack([flat[0], flat[at]])
        else:
            continue
        saved[str(number)] = values.to("cpu", copy=True)  # safetensors refuses tensors that share memory.
    return descriptions, saved


def restore(
    descriptions: Sequence[Mapping[str, Any]], saved: Mapping[str, Tensor], device: torch.device
) -> list[Tensor]:
    """A tensor without values is one zero, expanded. An excerpt is its first value but for the bad one."""
    tensors = []
    for number, description in enumerate(descriptions):
        dtype, shape, kept = (
            _constant("dtype", description["dtype"]),
            description["shape"],
            description["kept"],
        )
        if any(size < 0 for size in shape):
            raise ValueError(f"a tensor has shape {shape}")
        values = (torch.zeros(()) if kept == "shape" else saved[str(number)]).to(device, dtype)
        if kept == "excerpt":
            first, bad = values
            values = first.expand(description["excerpt_of"]).clone(memory_format=torch.contiguous_format)
            values.view(-1)[int(description["excerpt_at"])] = bad
        tensors.append(values.expand(shape))
    return tensors


def _describe(tensor: Tensor) -> dict[str, Any]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"shape": list(tensor.shape), "dtype": dtype, "device": str(tensor.device), "kept": "shape"}


def _can_be_saved(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.dtype in _SAVED_TYPES and not tensor.is_meta


def _compact(tensor: Tensor) -> Tensor:
    """The same values, without the repeats of an expanded tensor, and in the narrowest integer type."""
    tensor = distinct(tensor.detach())
    if tensor.dtype in (torch.int32, torch.int64) and tensor.numel():
        least, most = (int(bound) for bound in tensor.aminmax())
        for dtype in _NARROW_INTEGERS:
            if torch.iinfo(dtype).min <= least and most <= torch.iinfo(dtype).max:
                return tensor.to(dtype)
    return tensor


def _first_place(flat: Tensor, value: float | str) -> int:
    """Or 0, if it is nowhere. A report spells NaN and infinity as text."""
    number = float(value) if isinstance(value, str) else value
    found = flat.isnan() if math.isnan(number) else flat == number
    return int(found.view(torch.uint8).argmax())


def _constant(kind: str, name: str) -> Any:
    constant = vars(torch).get(name)  # Not `getattr`, which imports submodules.
    if not isinstance(constant, _CONSTANTS[kind]):
        raise ValueError(f"{name!r} is not a {kind}")
    return constant
