"""Scoring a split, predicting on files and drawing a gallery, for any task."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from surefoot._engine.task import Legend, Task
from surefoot._stored import writing
from surefoot.data._check import Progress
from surefoot.errors import InputError
from surefoot.metrics import Scores

Item = TypeVar("Item")
Result = TypeVar("Result")


def prefetch(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """`map` on threads, in order, holding only a few results at a time."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _loaded(task: Task, samples: Sequence[Any], indices: Iterable[int]) -> Iterator[Any]:
    return prefetch(lambda index: task.preprocess(samples[index]), indices, task.threads)


class Evaluation:
    """One split, ready to be scored as often as the weights change. All ranks use it together."""

    def __init__(self, task: Task, dataset: Any, split: str) -> None:
        dataset.split(split)
        if lack := task.why_not_scored(dataset, split):
            problem, hint = f"there is nothing to score: {lack}", "Choose another --split."
            raise InputError(problem, source=dataset.root, hint=hint)
        self._task, self._metric = task, task.metric(dataset, split)
        self.samples = task.samples(dataset, split)

    def scores(self, progress: Progress | None = None) -> Scores:
        """Each sample is run once, by one of the ranks."""
        task, done = self._task, 0
        own = task.world.share(range(len(self.samples)))
        self._metric.reset()
        for count in task.score(self._metric, _loaded(task, self.samples, own)):
            done += count
            if progress:
                progress(done, len(own))
        return reduce(lambda joined, other: joined.merge(other), task.world.gather(self._metric)).compute()


def predict_files(task: Task, inputs: Sequence[Path], out: Path) -> int:
    """Write the results under `out`, and return the number of samples. The ranks share them."""
    writer, world = task.writer(inputs, out), task.world
    world.barrier()  # Or one rank's results could be taken by another for files that it must not replace.
    own = world.share(range(len(writer.samples)))
    predictions = (
        (index, loaded, task.predict(loaded))
        for index, loaded in zip(own, _loaded(task, writer.samples, own), strict=True)
    )

    def write(arguments: tuple[int, Any, Any]) -> Any:
        with writing(out, "detections"):
            return writer.write(*arguments)

    returned: list[Any] = []
    with task.terminal.bar("Predicting") as progress:
        for value in prefetch(write, predictions, task.threads):
            returned.append(value)
            progress(len(returned), len(own))
    joined = [value for share in world.gather(returned) for value in share]
    world.from_main(lambda: writer.finish(joined))
    return len(joined)


class Gallery(NamedTuple):
    """Captioned RGB pictures of predictions, and the colour of each class in them."""

    pictures: Sequence[tuple[str, np.ndarray]]
    note: str
    legend: Legend


def make_gallery(task: Task, samples: Sequence[Any], split: str) -> Gallery:
    everything = range(len(samples))
    worthy = [index for index in everything if task.is_worth_drawing(samples, index)] or everything
    places = np.unique(np.linspace(0, len(worthy) - 1, task.gallery_size).round().astype(int))
    pictures = [task.draw(task.preprocess(samples[worthy[place]])) for place in places]
    return Gallery(pictures, *task.gallery_key(split))
