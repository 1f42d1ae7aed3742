"""Calling the user's samples, transform and loss: seeded, and with errors that say what was expected."""

import random
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from surefoot._engine.memory import lack_of_memory
from surefoot._guard.block import guard
from surefoot.data import Sample
from surefoot.data.transforms._basic import EXPECTED, adapt
from surefoot.errors import InputError

_NOT_THE_USERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parents[1]))
_MOST_PARTS_SEARCHED = 32  # A longer list holds samples.


@contextmanager
def blaming(culprit: str, expected: str) -> Iterator[None]:
    """Turn the block's exception into an `InputError`. It names the line, as a worker's traceback is lost."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or lack_of_memory(error):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        own = [one for one in frames if not one.filename.startswith(_NOT_THE_USERS)]
        place = f" (at {own[-1].filename}:{own[-1].lineno})" if own else ""
        problem = f"raised {type(error).__name__}: {error}{place}"
        raise InputError(problem, source=culprit, hint=expected) from error


def name_of(code: object) -> str | None:
    return None if code is None else getattr(code, "__name__", type(code).__name__)


def describe(value: object) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"
    return f"a dict of {', '.join(map(str, value))}" if isinstance(value, Mapping) else type(value).__name__


def unexpected(culprit: str, value: object, expected: str) -> InputError:
    return InputError(f"returned {describe(value)}", source=culprit, hint=expected)


class Source:
    """The training samples, after the user's transform. Each is a function of its index and generator alone.

    Args:
        originals: The splits as the user gave them, whose own code may draw random numbers.
    """

    def __init__(self, dataset: Any, split: str, transform: Any = None, originals: Any = ()) -> None:
        self.dataset, self.split, self.samples = dataset, split, dataset.split(split)
        self._given = transform
        self.transform = None if transform is None else adapt(transform, dataset.task)
        self.splits, self._originals = dataset._parts(split), tuple(originals)

    def __len__(self) -> int:
        return len(self.samples)

    def name(self, index: int) -> str:
        return self.dataset._name(self.split, index)

    def use_cache(self, folder: Path | None, *, alone: bool = False) -> None:
        if folder:
            self.dataset = self.dataset._cached(folder, alone=alone)
            self.samples = self.dataset.split(self.split)

    def seeded(self, rng: np.random.Generator) -> AbstractContextManager[None]:
        """Read a sample inside this."""
        return _seeded(rng, self._originals) if self._originals else nullcontext()

    def get(self, index: int, rng: np.random.Generator) -> Sample:
        """In memory."""
        with self.seeded(rng):
            sample = self.samples[index].replace()
        return self.transformed(sample, rng, self.name(index)).replace() if self.transform else sample

    def transformed(self, sample: Sample, rng: np.random.Generator, name: str) -> Any:
        assert self.transform
        culprit, loaded = f"the transform, on {name}", sample.replace()
        # One that works in place must not change the dataset.
        arrays = {key: getattr(loaded, key) for key in ("image", "mask", "points", "boxes", "labels")}
        copy = loaded.replace(**{key: np.array(one) for key, one in arrays.items() if one is not None})
        with blaming(culprit, EXPECTED), _seeded(rng, [self._given]):
            result = self.transform(copy, rng)
        return self.dataset._conform(result, culprit)


@contextmanager
def _seeded(rng: np.random.Generator, owners: Any) -> Iterator[None]:
    """Seed every generator that the code of `owners` may use, and put the process's own back afterwards."""
    seed = int(rng.spawn(1)[0].integers(2**31))  # Spawning leaves its own draws as they are.
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    cv2.setRNGSeed(seed)
    # Shared, not seeded one by one: steps with equal seeds would always fire together.
    generators = rng.spawn(1)[0], random.Random(seed + 1)
    for owner in owners:
        for pipeline in _pipelines_in(owner):
            pipeline.set_random_state(*generators)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _pipelines_in(owner: Any, depth: int = 5) -> Iterator[Any]:
    """Those of albumentations have their own generators, and are often held by a Dataset or its wrapper."""
    if hasattr(owner, "set_random_state"):
        yield owner
    elif depth and not isinstance(owner, type | Sample):
        is_short_list = isinstance(owner, list | tuple) and len(owner) <= _MOST_PARTS_SEARCHED
        for part in owner if is_short_list else getattr(owner, "__dict__", {}).values():
            yield from _pipelines_in(part, depth - 1)


def call_loss(loss: Callable[..., Tensor], expected: str, *arguments: Any) -> Tensor:
    with blaming("the loss", expected):
        value = loss(*arguments)
    if not (isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()):
        raise unexpected("the loss", value, expected)
    if torch.is_grad_enabled() and not value.requires_grad:
        hint = f"Keep to torch's differentiable operations: no argmax, detach or numpy. {expected}"
        raise InputError("returned a value with no gradient", source="the loss", hint=hint)
    return value.reshape(())


class LabelLoss:
    """The user's loss of logits and labels, tried once so that it never meets a label that it cannot take.

    Args:
        shape: Of some small logits, with the classes second. `shapes` describes the real ones.
        unlabelled: The label of what has none. A loss with an `ignore_index` of its own gets that instead.
    """

    def __init__(
        self,
        loss: Callable[..., Tensor],
        shape: tuple[int, ...],
        shapes: str,
        unlabelled: int,
        device: torch.device,
    ) -> None:
        own = getattr(loss, "ignore_index", None)
        self._loss, self._unlabelled = loss, unlabelled
        self._ignore_index = own if isinstance(own, int) else unlabelled
        self._expected = f"A loss takes float logits {shapes} of int64, and returns one number."
        self._refusal: str | None = None
        logits = torch.zeros(shape, device=device, requires_grad=True)
        labels = torch.zeros_like(logits[:, 0], dtype=torch.int64)
        with guard():  # On a GPU, a label out of range would otherwise end the process.
            self(logits, labels)
            try:
                self(logits, labels.index_fill(0, labels.new_zeros(1), unlabelled))
            except InputError as error:
                self._refusal = error.problem

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        labels = labels.long()
        unlabelled = labels == self._unlabelled
        if self._refusal and unlabelled.any():
            problem = f"fails on the label {self._ignore_index}, which marks padding and what has no label"
            hint = f"Give it ignore_index={self._ignore_index}, or mask those out. It said: {self._refusal}"
            raise InputError(problem, source="the loss", hint=hint)
        with torch.autocast(logits.device.type, enabled=False):
            return call_loss(
                self._loss, self._expected, logits, labels.masked_fill(unlabelled, self._ignore_index)
            )
