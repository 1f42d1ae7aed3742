"""What the tasks on images share: reading them with the run's bands."""

from collections.abc import Mapping, Sequence
from typing import Any

from surefoot._engine.task import Task
from surefoot._tasks.image_bands import contract_for, inherited_bands, run_bands
from surefoot._tasks.inputs import Normalizer


class ImageTask(Task):
    @classmethod
    def inherited(cls, settings: Any, start: Mapping[str, Any], dataset: Any) -> dict[str, Any]:
        return inherited_bands(settings, start, dataset)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.bands = run_bands(self.description, self.settings)
        self.contract = contract_for(self.contract, self.bands)  # type: ignore[misc]
        mean, std = self.description["mean"], self.description["std"]
        is_half = self.settings.arithmetic(self.device, training=True) == "float16"
        self.normalize = Normalizer(self.device, mean, std, for_float16=is_half)

    def note_given(self, values: Mapping[str, object]) -> None:
        self.bands = run_bands(self.description, self.settings, is_given="bands" in values)

    def samples(self, dataset: Any, split: str) -> Sequence[Any]:
        return dataset._with_bands(self.bands).split(split)
