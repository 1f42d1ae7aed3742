"""What a task tells the engine: how samples become batches and losses, and predictions become scores."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, nn

from surefoot._engine.loader import Batch, TrainingData
from surefoot._engine.settings import Settings
from surefoot._engine.terminal import Terminal
from surefoot._engine.user_code import Source
from surefoot._engine.world import World
from surefoot.metrics import Metric
from surefoot.models._spec import ModelSpec

Legend = Sequence[tuple[str, tuple[int, int, int]]]


class Fit(NamedTuple):
    """What the dataset decides.

    Attributes:
        description: JSON that is stored with the weights, from which the task works without the dataset.
        options: For the model, if it takes them.
        statistics: Fields of the `DatasetStatistics` that the model fits itself to.
    """

    settings: Any
    description: Mapping[str, Any]
    options: Mapping[str, Any] = {}
    statistics: Mapping[str, Any] = {}


class Task(ABC):
    """A model on this rank's device, and all that surrounds it. It knows the model only by its spec.

    Training, `eval`, `predict` and `replay` all make one in the same way, from what a run stores.

    Attributes:
        noun: What one sample is called, and `targets` what is labelled in it.
        contract: What the model must take and return, for errors.
        training_advice: How to need less memory, as is `inference_advice`.
        backbone_lr_scales: What "auto" means from scratch, and from `pretrained`.
        has_fixed_shapes: Batches come in a few shapes, so a CUDA graph can hold the step for each.
        has_random_samples: A user's dataset may give another sample each time that it is indexed.
        custom_loss: The user's, if any.
    """

    name: ClassVar[str]
    noun: ClassVar[str]
    targets: ClassVar[str]
    settings_type: ClassVar[type[Settings]]
    contract: ClassVar[str]
    training_advice: ClassVar[str]
    inference_advice: ClassVar[str]
    backbone_lr_scales: ClassVar[tuple[float, float]] = (1.0, 1.0)
    has_fixed_shapes: ClassVar[bool] = True
    has_random_samples: ClassVar[bool] = False
    gallery_size: ClassVar[int] = 6
    most_threads: ClassVar[int] = 4

    custom_loss: Callable[..., Tensor] | None = None
    frozen_norms: Sequence[nn.Module] = ()

    def __init__(
        self,
        spec: ModelSpec,
        model: Any,
        settings: Any,
        description: Mapping[str, Any],
        world: World,
        terminal: Terminal,
    ) -> None:
        self.spec, self.model, self.settings, self.description = spec, model, settings, description
        self.world, self.device, self.terminal = world, world.device, terminal
        self.classes = tuple(description["classes"])
        self.threads = min(world.cores, self.most_threads)

    # Before there is a model.

    @classmethod
    def check_options(cls, spec: ModelSpec, settings: Any) -> dict[str, Any]:
        """For the task's check of a dataset."""
        return {}

    @classmethod
    def inherited(cls, settings: Any, start: Mapping[str, Any], dataset: Any) -> dict[str, Any]:
        """Settings that come from the run being fine-tuned, whose header is `start`."""
        return {}

    @classmethod
    def choose_classes(cls, settings: Any, dataset: Any) -> Any:
        """The dataset, with only the classes that are to be learnt."""
        return dataset

    @classmethod
    @abstractmethod
    def fit(cls, spec: ModelSpec, settings: Any, source: Source) -> Fit:
        """Fill in what the settings leave to the dataset."""

    # Training.

    @abstractmethod
    def training_data(self, source: Source) -> TrainingData:
        """All ranks call this together."""

    @abstractmethod
    def usual_length(self) -> tuple[int, int]:
        """What `epochs=auto` means: so many epochs, or more if it takes them to see so many samples."""

    @abstractmethod
    def loss(self, network: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """Scalars to log. "loss" is minimised; its mean over the ranks is the joined batch's loss."""

    def in_training_mode(self) -> nn.Module:
        self.model.train()
        for norm in self.frozen_norms:
            norm.eval()
        return self.model

    def use_loss(self, loss: Callable[..., Tensor]) -> None:
        self.custom_loss = loss

    def facts(self, data: TrainingData) -> dict[str, str]:
        """Lines about the samples, for people to read."""
        return {}

    # Predicting, scoring and drawing.

    @abstractmethod
    def preprocess(self, sample: Any) -> Any:
        """Read a sample that `samples` or a `Writer` gave. This runs ahead, on threads."""

    @abstractmethod
    def from_arrays(self, sample: object, views: Sequence[Any]) -> Any:
        """As `preprocess`, for what the user gives in memory."""

    @abstractmethod
    def predict(self, loaded: Any) -> Any:
        """Run the model, which is in evaluation mode, on what `preprocess` gave."""

    def result(self, loaded: Any, prediction: Any) -> Any:
        """What `TrainedModel.predict` returns."""
        return prediction

    def samples(self, dataset: Any, split: str) -> Sequence[Any]:
        """Those to score or to draw. All ranks call this together."""
        return dataset.split(split)

    def why_not_scored(self, dataset: Any, split: str) -> str | None:
        """What a split lacks, if it cannot be scored."""
        return None

    @abstractmethod
    def metric(self, dataset: Any, split: str) -> Metric: ...

    @abstractmethod
    def score(self, metric: Metric, samples: Iterable[Any]) -> Iterator[int]:
        """Add preprocessed samples to `metric`, yielding how many each time."""

    def is_worth_drawing(self, samples: Sequence[Any], index: int) -> bool:
        return True

    @abstractmethod
    def draw(self, loaded: Any) -> tuple[str, np.ndarray]:
        """A caption, and the ground truth with the prediction as an RGB picture."""

    @abstractmethod
    def gallery_key(self, split: str) -> tuple[str, Legend]:
        """A note on what `draw` shows, and the names of its colours."""

    # Files.

    @abstractmethod
    def writer(self, inputs: Sequence[Path], out: Path) -> "Writer":
        """Find the samples in files and folders, and refuse an `out` where results would do harm."""


class Writer(ABC):
    """The files that one call of `predict` writes for its `samples`."""

    samples: Sequence[Any]

    @abstractmethod
    def write(self, index: int, loaded: Any, prediction: Any) -> Any:
        """This runs on threads. What it returns must pickle."""

    @staticmethod
    def path(folder: Path, name: str, suffix: str) -> Path:
        """A name may hold subfolders. They are made."""
        path = folder / (name + suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def finish(self, returned: list[Any]) -> None:  # noqa: B027
        """The main rank calls this with what `write` returned for every sample."""
