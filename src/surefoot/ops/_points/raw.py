"""The point operators as torch sees them, and their errors."""

import math
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from surefoot._runtime.arguments import bad_argument
from surefoot._runtime.checks import run_checked
from surefoot._runtime.compiling import compiled_together
from surefoot._runtime.declare import kernels, operator
from surefoot._runtime.faults import Fault
from surefoot.errors import InputError
from surefoot.ops._points.conventions import Layout, Style

_FAMILY = "surefoot.ops._points"
_STYLES = {2: Style(), 3: Style(local=1)}  # By the number of axes.
_LARGEST = {torch.float32: 1e18, torch.float64: 1e30}  # Squares stay finite.


def sample_spans(lengths: list[int], counts: list[int], device: torch.device) -> Tensor:
    """The table that the kernels' `sample` takes for clouds of several sizes."""
    columns = (accumulate(lengths, initial=0), lengths, accumulate(counts, initial=0), counts)
    return torch.tensor(list(zip(*columns, strict=False)), dtype=torch.int64).to(device, non_blocking=True)


def _empty_sample(points: Tensor, _lengths: Tensor | None, counts: list[int]) -> Tensor:
    return points.new_empty((*points.shape[:-2], sum(counts)), dtype=torch.int64)


@operator(fake=_empty_sample, reads_values=True)
def farthest_points(points: Tensor, lengths: Tensor | None, counts: list[int]) -> Tensor:
    op, indices = "farthest_point_sample", _empty_sample(points, lengths, counts)
    spans, clouds, largest = None, math.prod(points.shape[:-2]), points.shape[-2]
    if lengths is not None:
        sizes = lengths.tolist()
        for place, size in enumerate([*sizes, sum(sizes)]):
            if size < 0 or (place == len(sizes) and size != largest):
                raise _bad_length(op, "lengths", place, size, len(sizes), largest)
        spans, clouds, largest = sample_spans(sizes, counts, points.device), len(sizes), max(sizes, default=0)
    points = points.contiguous()
    arguments = (points, spans, clouds, largest, indices, _STYLES[points.ndim])
    _run(op, "sample", arguments, points, None, None, None)
    return indices


def _empty_indices(queries: Tensor, _points: Tensor, k: int, *_others: Any) -> Tensor:
    return queries.new_empty((*queries.shape[:-1], k), dtype=torch.int64)


def _empty_neighbours(queries: Tensor, points: Tensor, k: int, *_others: Any) -> tuple[Tensor, Tensor]:
    return _empty_indices(queries, points, k), queries.new_empty((*queries.shape[:-1], k))


@operator(fake=_empty_neighbours, reads_values=True)
def nearest_points(
    queries: Tensor, points: Tensor, k: int, query_lengths: Tensor | None, lengths: Tensor | None, op: str
) -> tuple[Tensor, Tensor]:
    results = _empty_neighbours(queries, points, k)
    queries, points = queries.contiguous(), points.contiguous()
    arguments = (queries, points, query_lengths, lengths, *results, _STYLES[points.ndim])
    _run(op, "find_nearest", arguments, points, queries, lengths, query_lengths)
    return results


@operator(fake=_empty_indices, reads_values=True)
def points_in_ball(
    queries: Tensor,
    points: Tensor,
    k: int,
    query_lengths: Tensor | None,
    lengths: Tensor | None,
    radius: float,
) -> Tensor:
    indices = _empty_indices(queries, points, k)
    queries, points = queries.contiguous(), points.contiguous()
    arguments = (queries, points, query_lengths, lengths, indices, 0.0, radius, _STYLES[points.ndim])
    _run("ball_query", "find_in_ball", arguments, points, queries, lengths, query_lengths)
    return indices


def _run(op: str, kernel: str, arguments: tuple[Any, ...], points: Tensor, *others: Tensor | None) -> None:
    family, limit = kernels(_FAMILY, points), _LARGEST[points.dtype]
    shapes = [None if tensor is None else tensor.shape for tensor in (points, *others)]
    explain = partial(_explain, op, limit, shapes)
    run_checked(_launch, points.device, explain, family, kernel, arguments, (points, *others, limit))


@compiled_together
def _launch(
    family: Any, kernel: str, arguments: tuple[Any, ...], checked: tuple[Any, ...], record: Tensor
) -> None:
    getattr(family, kernel)(*arguments)
    family.check(*checked, record)  # Last, so that launching it costs no time. Bad values harm no kernel.


def _explain(op: str, limit: float, shapes: list[Any], fault: Fault) -> InputError:
    place = fault.position
    for name, shape in zip(("points", "queries"), shapes, strict=False):
        if shape is not None and place < shape.numel():
            position, value = fault._replace(position=place).index_in(shape), fault.as_float()
            allowed, kept = "finite", f"{name}.isfinite()"
            if math.isfinite(value):
                allowed, kept = f"between {-limit:g} and {limit:g}", f"({name}.abs() < {limit:g})"
            return InputError(
                f"{name}{list(position)} is {value}, but must be {allowed}",
                source=op, argument=name, value=value, position=position, allowed=allowed,
                hint=f"Drop such points first: {name}[{kept}.all(-1)].",
            )  # fmt: skip
        place -= shape.numel()
    clouds = shapes[2][0]
    which, place = divmod(place, clouds + 1)
    return _bad_length(op, ("lengths", "query_lengths")[which], place, fault.value, clouds, shapes[which][0])


def _bad_length(op: str, name: str, place: int, value: int, clouds: int, total: int) -> InputError:
    hint = "Give the number of points in each cloud, not offsets or a cloud for each point."
    if place == clouds:
        return bad_argument(op, f"the sum of {name}", value, f"{total}, the number of rows", hint)
    return bad_argument(op, f"{name}[{place}]", value, f"from 0 to {total}", hint)


def _empty_gathered(features: Tensor, indices: Tensor, weights: Tensor | None, _checked: bool) -> Tensor:
    return features.new_empty(
        (*(indices.shape if weights is None else indices.shape[:-1]), features.shape[-1])
    )


@operator(fake=_empty_gathered, reads_values=True)
def gathered_points(features: Tensor, indices: Tensor, weights: Tensor | None, checked: bool) -> Tensor:
    gathered, gather = _empty_gathered(features, indices, weights, checked), kernels(_FAMILY, features).gather
    weights = None if weights is None else weights.contiguous()
    arguments = (
        features.contiguous(),
        indices.contiguous(),
        weights,
        gathered,
        Layout.ROWS,
        None,
        None,
        False,
    )
    if checked:
        run_checked(
            gather, features.device, partial(_bad_index, indices.shape, features.shape[-2]), *arguments
        )
    else:
        gather(*arguments)
    return gathered


def _bad_index(shape: torch.Size, count: int, fault: Fault) -> InputError:
    position, allowed = fault.index_in(shape), f"from -1 to {count - 1}"
    return InputError(
        f"indices{list(position)} is {fault.value}, but must be {allowed}",
        source="group_points", argument="indices", value=fault.value, position=position, allowed=allowed,
        hint="Pass the features of the points that were searched, not of the queries.",
    )  # fmt: skip
