"""Training, scoring and predicting from start to end, whatever the task."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from surefoot._engine.memory import advising
from surefoot._engine.overrides import override
from surefoot._engine.resuming import changes_on_resume, require_same, run_record
from surefoot._engine.run_folder import RunFolder, load_weights
from surefoot._engine.scores import Scores
from surefoot._engine.settings import TrainSettings
from surefoot._engine.terminal import Terminal
from surefoot._engine.trainer import Trainer
from surefoot._engine.world import join_world
from surefoot._stored import save_json
from surefoot._tasks.kind import Predictor, TaskKind
from surefoot._tasks.lidar.kind import KIND as LIDAR
from surefoot._tasks.points.kind import KIND as POINTS
from surefoot._tasks.rotated.kind import KIND as ROTATED
from surefoot._tasks.segmentation.kind import KIND as SEGMENTATION
from surefoot.data._locate import UnknownLayoutError
from surefoot.data._registry import find_dataset, formats
from surefoot.errors import InputError, _unknown_name

KINDS = {kind.name: kind for kind in (SEGMENTATION, ROTATED, LIDAR, POINTS)}


def train(
    model: str,
    data: Path,
    out: Path,
    overrides: Mapping[str, object],
    *,
    format: str | None = None,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> Scores | None:
    """Train `model`, and return its validation scores, if the data has such a split."""
    kind = _kind_of(model)
    check_settings(model, overrides)
    folder = RunFolder(out)
    with (
        advising(f"{kind.memory.training} Add --resume to keep what was saved."),
        naming_other_tasks(data, format),
        join_world(device) as world,
    ):
        terminal = Terminal(quiet=not world.is_main)
        try:
            earlier = world.from_main(lambda: folder.claim(resume=resume, overwrite=overwrite))
            if earlier:
                require_same(out, "the model", earlier["model"], model)
            checkpoint = world.from_main(lambda: folder.load_checkpoint(terminal.warn)) if earlier else None
            settings = _settings(kind.recipes[model], earlier["settings"] if earlier else {}, overrides)
            options = checkpoint.header["options"] if checkpoint else None
            task = world.main_first(
                lambda: kind.task(model, data, format, settings, options, world, terminal)
            )

            record = run_record(task)
            changes = changes_on_resume(out, earlier, record) if checkpoint and earlier else []
            trainer = Trainer(task, folder, checkpoint, terminal, kind.memory.inference)
            if changes:
                terminal.warn(f"changing {'; '.join(changes)}: this will not end as the unbroken run would")
            if resume and not checkpoint:
                terminal.say(f"{out} has no checkpoint yet: starting from the first step.")
            del checkpoint
            scores = trainer.run(lambda: _begin(folder, record, fresh=not earlier))
            world.barrier()
            return scores
        finally:
            folder.release()


def check_settings(model: str, overrides: Mapping[str, object], source: Path | None = None) -> None:
    override(_kind_of(model).recipes[model], overrides, str(source) if source else None)


@contextmanager
def open_predictor(run: Path, overrides: Mapping[str, object], device: str | None) -> Iterator[Predictor]:
    with join_world(device) as world:
        terminal = Terminal(quiet=not world.is_main)
        stored = load_weights(run, terminal.warn)
        kind = kind_named(stored.header["task"], run)
        with advising(kind.memory.inference):
            yield kind.predictor(stored, overrides, world, terminal)


@contextmanager
def naming_other_tasks(data: Path, format: str | None) -> Iterator[None]:
    """If the block does not recognise `data` and another task does, say which."""
    try:
        yield
    except UnknownLayoutError as error:
        with suppress(InputError):
            found = find_dataset(data, None, format).format
            task = formats()[found].task
            error.problem = f"is laid out as {found!r}, which is for {', '.join(KINDS[task].recipes)}"
            error.hint = f"Choose the model to suit the data, or give other data. {error.hint}"
        raise


def kind_named(name: str, source: Path | None = None) -> TaskKind:
    if name not in KINDS:
        raise _unknown_name("task", name, KINDS, str(source) if source else None)
    return KINDS[name]


def _kind_of(model: str) -> TaskKind:
    kinds = {name: kind for kind in KINDS.values() for name in kind.recipes}
    if model not in kinds:
        raise _unknown_name("model", model, kinds)
    return kinds[model]


def _settings(
    recipe: TrainSettings, stored: Mapping[str, Any], overrides: Mapping[str, object]
) -> TrainSettings:
    length = {"steps": None} if "epochs" in overrides else {}
    return override(recipe, {**stored, **length, **overrides})


def _begin(folder: RunFolder, record: Mapping[str, Any], *, fresh: bool) -> None:
    """The first change to the folder, made only once everything has been checked."""
    if fresh:
        folder.clear()
    save_json(folder.record, "run", record)
