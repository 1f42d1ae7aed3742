"""What a CPU kernel's cached machine code is keyed on.

Numba checks only the kernel's own file, though it compiles in helpers and constants from others. So a digest
of Surefoot's version and of all those files goes into the kernel's name, which names its files in the cache.
"""

import hashlib
import re
import sys
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

from surefoot import _version

_IMPORT = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def source_key(module: ModuleType) -> str:
    """Of the version, `module`, and all that it imports from its own package, directly or not."""
    reached, digest = [module], hashlib.sha256(_version.__version__.encode())
    for each in reached:
        own, imported = _read(each)
        digest.update(own)
        reached += [other for other in imported if other not in reached]
    return digest.hexdigest()[:16]


@cache
def remove_outdated(folder: str, module_file: str, key: str) -> None:
    """Delete the code that was compiled from other sources of this module."""
    for path in Path(folder).glob(f"{Path(module_file).stem}.*.nb[ci]"):
        if key not in path.name:
            with suppress(OSError):  # Another process may be quicker.
                path.unlink()


@cache
def _read(module: ModuleType) -> tuple[bytes, list[ModuleType]]:
    """Its digest, and the modules that it imports at its top level. `ast` would slow the import."""
    try:
        source = Path(module.__file__ or "").read_bytes()
    except (AttributeError, OSError):  # In a frozen program only the version tells.
        return b"", []
    names: list[str] = []
    for origin, listed in _IMPORT.findall(source.decode(errors="replace")):
        words = re.findall(r"[\w.]+", listed)
        parent = resolve_name(origin, module.__package__) if origin else ""
        names += [parent, *(f"{parent}.{word}" for word in words)] if parent else words
    package = module.__name__.partition(".")[0]
    own = (name for name in dict.fromkeys(names) if name.partition(".")[0] == package)
    return hashlib.sha256(source).digest(), [sys.modules[name] for name in own if name in sys.modules]
