"""What a task gives to the commands."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from surefoot._engine.memory import MemoryAdvice
from surefoot._engine.scores import Scores
from surefoot._engine.settings import TrainSettings
from surefoot._engine.task import Objective, Task
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World
from surefoot._stored import Stored


class Predictor(Protocol):
    """`noun` is what one sample is called."""

    noun: str

    def evaluate(self, data: Path, format: str | None, split: str) -> Scores: ...

    def predict(self, inputs: Sequence[Path], out: Path) -> int:
        """Write the results under `out`, and return the number of samples."""

    def predict_array(self, sample: object) -> Any: ...


@dataclass(frozen=True)
class Demo:
    """
    Attributes:
        generate: Writes a dataset into a folder.
        steps: By the type of device. On two CPU cores they take about two minutes.
        inputs: What to predict on, inside the dataset.
        pictures: Where `predict` leaves them, inside its folder.
    """

    generate: Callable[[Path], object]
    model: str
    settings: Mapping[str, object]
    steps: Mapping[str, int]
    inputs: str
    pictures: str


@dataclass(frozen=True)
class TaskKind:
    """
    Attributes:
        name: Stored in every run of the task.
        recipes: Each model's default settings.
        objective: For `surefoot replay`: the loss without the dataset, from the model, its settings, a stored
            file's header and the world.
    """

    name: str
    recipes: Mapping[str, TrainSettings]
    task: Callable[..., Task]
    predictor: Callable[[Stored, Mapping[str, object], World, Terminal], Predictor]
    demo: Demo
    objective: Callable[..., Objective]
    memory: MemoryAdvice
