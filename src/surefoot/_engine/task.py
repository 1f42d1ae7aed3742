"""What the trainer asks of a task."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn

from surefoot._engine.scores import Scores
from surefoot._engine.settings import TrainSettings
from surefoot._engine.world import World

Batch = dict[str, Tensor]
Draw = tuple[int, np.random.Generator]


class Gallery(NamedTuple):
    """Captioned RGB pictures of predictions, and the colour of each class in them."""

    pictures: Sequence[tuple[str, np.ndarray]]
    note: str
    legend: Sequence[tuple[str, tuple[int, int, int]]]


class TrainingData(Protocol):
    """Runs in loader workers, so it must pickle."""

    def __len__(self) -> int: ...

    def name(self, index: int) -> str:
        """How a sample is named in errors."""

    def batch(self, draws: Sequence[Draw]) -> Batch:
        """Load and augment samples, taking each one's randomness from its own generator alone."""


class Objective(Protocol):
    """One training step's loss.

    Attributes:
        fixed_shapes: Batches come in a few shapes and `loss` never waits for the GPU, so a CUDA graph can
            hold the step for each shape.
    """

    fixed_shapes: bool

    def loss(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """Scalars to log. "loss" is minimised; its mean over the ranks is the joined batch's loss."""


class Task(Protocol):
    """A model, a dataset and the way from one to the other, on this rank's device."""

    @property
    def settings(self) -> TrainSettings:
        """With everything that depends on the dataset filled in."""

    @property
    def world(self) -> World: ...

    @property
    def model(self) -> nn.Module: ...

    @property
    def data(self) -> TrainingData: ...

    @property
    def objective(self) -> Objective: ...

    def description(self) -> dict[str, Any]:
        """JSON, stored with the weights, from which the task rebuilds the model for `eval` and `predict`."""

    def facts(self) -> Mapping[str, str]:
        """Lines about the model and the data for people to read."""

    def lr_scale(self, parameter_name: str) -> float: ...

    def validate(self) -> Scores | None:
        """Score the model, on all ranks together. None if there is no validation data."""

    def gallery(self) -> Gallery: ...
