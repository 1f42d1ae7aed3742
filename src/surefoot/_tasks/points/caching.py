"""Preparing the scenes of a split, once, with the work shared among the ranks."""

import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from surefoot._engine.settings import TrainSettings
from surefoot._engine.terminal import Terminal
from surefoot._engine.world import World
from surefoot._tasks.prefetch import prefetch
from surefoot.data._points.dataset import Scene
from surefoot.data._points.photos import PhotoChoice
from surefoot.data._points.store import Entry, Preparation, Store
from surefoot.data._points.voxels import Voxels
from surefoot.errors import InputError

_MOST_THREADS = 4  # Each holds a cloud.


class SceneCache:
    """With no folder to keep them in, scenes go to a temporary one that lasts as long as this does."""

    def __init__(
        self,
        how: Preparation,
        choice: PhotoChoice | None,
        where: str | None,
        world: World,
        terminal: Terminal,
    ) -> None:
        self._world, self._terminal = world, terminal
        folder = TrainSettings(decoded_cache=where).cache("voxels")
        if folder and where == "auto" and not _is_writable(folder):
            terminal.warn(f"{folder} cannot be written, so voxels are not kept: set decoded_cache=FOLDER")
            folder = None
        if not folder:
            self._temporary = TemporaryDirectory(prefix="surefoot-voxels-")
            folder = Path(self._temporary.name)
        self._store = Store(folder, how, repr(choice))

    def entries(self, scenes: Sequence[Scene]) -> list[Entry]:
        """Prepare what is missing or stale. All ranks call this together."""
        world, failure = self._world, None
        entries = [self._store.entry(scene) for scene in scenes]
        try:
            self._prepare(world.share(entries))
        except InputError as error:
            failure = error
        if failure := next(filter(None, world.gather(failure)), None):
            raise failure
        if world.size > 1:
            # Machines need not share a disk. Ranks start far apart, and skip what another has finished.
            start = world.rank * len(entries) // world.size
            self._prepare([*entries[start:], *entries[:start]])
        return entries

    def _prepare(self, entries: Sequence[Entry]) -> None:
        if not (missing := [entry for entry in entries if not entry.is_ready()]):
            return
        title = "Mapping points to pixels" if any(one.scene.photos for one in missing) else "Making voxels"
        if not self._terminal.draws_bars:
            self._terminal.say(f"{title}: {len(missing):,} cloud{'s' * (len(missing) != 1)}.")
        made = prefetch(self._voxels, missing, min(self._world.cores, _MOST_THREADS))
        with self._terminal.bar(title) as progress:
            for done, (entry, voxels) in enumerate(zip(missing, made, strict=True)):
                progress(done, len(missing), entry.scene.name)
                if voxels is not None:
                    entry.write(voxels, self._store.how.views(entry.scene, voxels, self._world.device))

    def _voxels(self, entry: Entry) -> Voxels | None:
        return None if entry.is_ready() else self._store.how.voxels(entry.scene, entry.scene.cloud())


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)
