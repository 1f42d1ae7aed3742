"""Writing files so that a crash never leaves half of one, and where caches go."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from surefoot.errors import InputError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_path(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path to write, which replaces `path` only if the block ends well.

    `durable` also waits for the disk, so that the file survives a power cut.
    """
    scratch = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        yield scratch
        if durable:
            _sync(scratch, os.O_RDWR)
        scratch.replace(path)
        if durable and os.name == "posix":
            _sync(path.parent, os.O_RDONLY)
    except OSError as error:
        if error.errno and error.filename in (None, str(scratch)):  # A failed `write` names no file.
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with suppress(OSError):  # On a read-only disk, even a file that is not there cannot be removed.
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def spare_inputs(inputs: Iterable[Path], replaced: Iterable[Path]) -> None:
    """Refuse a command that would replace or remove a file that it reads, under any spelling or link."""
    doomed = set(map(_entry, replaced)) - {None}
    for path in inputs:
        if doomed & {_entry(path), _entry(Path(os.path.realpath(path)))}:
            problem = "is an input of this command, and its results would replace it"
            raise InputError(problem, source=path, hint="Choose another --out.")


def _entry(path: Path) -> tuple[int, ...] | None:
    """Tells a name in a folder from all others. A hard link in another folder would outlive it."""
    try:
        parent = Path(os.path.realpath(path.parent))  # `new/..` is found only once `new` has been made.
        folder, file = parent.stat(), (parent / path.name).lstat()
    except (OSError, ValueError):
        return None
    return folder.st_dev, folder.st_ino, file.st_ino


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded, which no shell does for Python's strings or in `--out=~/run`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for a name such as `~draft`.)


def cache_folder() -> Path:
    """The folder for results that can be made again. It may not exist yet, and may be read-only."""
    if chosen := os.environ.get("SUREFOOT_CACHE"):
        return user_path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "surefoot"


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
