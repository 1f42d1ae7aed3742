"""Calling the user's samples, transform and loss: seeded, and with errors that say what was expected."""

import gc
import random
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import compress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from surefoot._engine.memory import lack_of_memory
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World
from surefoot._guard.block import guard
from surefoot.data import Sample
from surefoot.data.transforms._basic import EXPECTED, adapt
from surefoot.errors import InputError

_NOT_THE_USERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parents[1]))
_thread = threading.local()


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


class Seeder:
    """Seeds every generator that the user's code may draw from, and then restores the process's own."""

    def __init__(self) -> None:
        self._pipelines: list[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Seeder, ()  # A spawned worker has pipelines of its own.

    @contextmanager
    def __call__(self, rng: np.random.Generator) -> Iterator[None]:
        seed = int(rng.spawn(1)[0].integers(2**31))  # Spawning leaves its own draws as they are.
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        cv2.setRNGSeed(seed)
        # Shared, not seeded one by one: steps with equal seeds would always fire together.
        generators = rng.spawn(1)[0], random.Random(seed + 1)
        for pipeline in self._albumentations():
            pipeline.set_random_state(*generators)
        _thread.is_seeded = True
        try:
            yield
        finally:
            _thread.is_seeded = False
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])

    def _albumentations(self) -> list[Any]:
        """Each has generators of its own, and may be held anywhere: by a Dataset, a closure or a module."""
        if self._pipelines is None and (library := sys.modules.get("albumentations")):
            kinds = (library.BaseCompose, library.BasicTransform)
            everything = gc.get_objects()  # Millions, so each class is tested once, and the loops are in C.
            classes = dict(zip(map(id, map(type, everything)), map(type, everything), strict=True))
            wanted = {key for key, kind in classes.items() if issubclass(kind, kinds)}
            found = compress(everything, map(wanted.__contains__, map(id, map(type, everything))))
            self._pipelines = [one for one in found if hasattr(one, "set_random_state")]
        return self._pipelines or []


class Repeatable:
    """A user's split that may augment at random. Outside training, an index always gives one sample."""

    def __init__(self, samples: Any) -> None:
        self._samples, self._seeded = samples, Seeder()

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        if getattr(_thread, "is_seeded", False):
            return self._samples[index]
        with self._seeded(np.random.default_rng(index)):
            return self._samples[index]


class Source:
    """The training samples, after the user's transform. Each depends on its index and generator alone.

    Attributes:
        resumed: The header of the run that goes on, whose measurements of the data must be kept.
        start: That of the run that is fine-tuned.
    """

    resumed: Mapping[str, Any] | None = None
    start: Mapping[str, Any] | None = None

    def __init__(self, dataset: Any, split: str, transform: Any = None) -> None:
        self.dataset, self.split, self.samples = dataset, split, dataset.split(split)
        self.transform = None if transform is None else adapt(transform, dataset.task)
        self.splits, self._seeded = dataset._parts(split), Seeder()

    def __len__(self) -> int:
        return len(self.samples)

    def name(self, index: int) -> str:
        return self.dataset._name(self.split, index)

    def use_bands(self, bands: Any) -> None:
        self.dataset = self.dataset._with_bands(bands)
        self.samples = self.dataset.split(self.split)

    def use_cache(self, folder: Path | None, terminal: Terminal, *, alone: bool = False) -> None:
        if folder:
            self.dataset = self.dataset._cached(folder, alone=alone)
            self.samples = self.dataset.split(self.split)
            self.dataset._announce_cache(self.splits, terminal)

    def seeded(self, rng: np.random.Generator) -> AbstractContextManager[None]:
        """Read a sample inside this, since one that no format listed may be random."""
        return nullcontext() if self.dataset.format else self._seeded(rng)

    def transformed(self, sample: Sample, rng: np.random.Generator, name: str) -> Any:
        assert self.transform
        culprit, loaded = f"the transform, on {name}", sample.replace()
        # One that works in place must not change the dataset.
        arrays = {key: getattr(loaded, key) for key in ("image", "mask", "points", "boxes", "labels")}
        copy = loaded.replace(**{key: np.array(one) for key, one in arrays.items() if one is not None})
        with blaming(culprit, EXPECTED), self._seeded(rng):
            result = self.transform(copy, rng)
        return self.dataset._conform(result, culprit)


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
        world: World,
    ) -> None:
        own, device, self._world = getattr(loss, "ignore_index", None), world.device, world
        self._loss, self._unlabelled = loss, unlabelled
        self._ignore_index = own if isinstance(own, int) else unlabelled
        self._expected = f"A loss takes float logits {shapes} of int64, and returns one number."
        self._refusal: str | None = None
        logits = torch.zeros(shape, device=device, requires_grad=True)
        labels = torch.zeros_like(logits[:, 0], dtype=torch.int64)
        with guard():  # On a GPU, a label out of range would otherwise end the process.
            self._call(logits, labels)
            try:
                self._call(logits, labels.index_fill(0, labels.new_zeros(1), unlabelled))
            except InputError as error:
                self._refusal = error.problem

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        """A batch with no label counts as 0, where a mean would be NaN. Ranks count by their labels."""
        labelled = (labels != self._unlabelled).sum()
        if logits.requires_grad:
            logits.register_hook(lambda gradient: torch.where(labelled > 0, gradient, 0))
        loss = torch.where(labelled > 0, self._call(logits, labels), 0)
        if self._world.size == 1:
            return loss
        return loss * (labelled * self._world.size / self._world.sum(labelled.clone()).clamp(min=1))

    def _call(self, logits: Tensor, labels: Tensor) -> Tensor:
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
