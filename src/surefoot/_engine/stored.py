"""Versioned files: tensors with a JSON header in safetensors, or JSON alone. Neither can hold code."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from surefoot import __version__
from surefoot._files import atomic_path, write_text
from surefoot.errors import InputError

# Raising one needs a migration in `_checked`, and a file of the old version among the test fixtures.
VERSIONS = {"run": 1, "checkpoint": 1, "model": 1, "scores": 1, "batch": 1}
_HEADER_KEY = "surefoot"


class DamagedFileError(InputError):
    """A stored file that cannot be parsed, as opposed to one from a newer release."""


class Stored(NamedTuple):
    header: dict[str, Any]
    tensors: dict[str, Tensor]

    def under(self, prefix: str) -> dict[str, Tensor]:
        return {
            key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)
        }


def save_tensors(path: Path, kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    plain = {key: value.detach().cpu().contiguous() for key, value in tensors.items()}
    with _writing(path), atomic_path(path) as scratch:
        scratch.touch()
        usual_mode = scratch.stat().st_mode  # safetensors makes its files private.
        save_file(plain, scratch, {_HEADER_KEY: json.dumps(_stamped(kind, header))})
        scratch.chmod(usual_mode)


def load_tensors(path: Path, *kinds: str) -> Stored:
    with _reading(path), safe_open(path, "pt") as file:
        header = _checked(path, json.loads((file.metadata() or {}).get(_HEADER_KEY, "{}")), kinds)
        # Copied, so that nothing stays mapped to a file that may be replaced.
        return Stored(header, {key: file.get_tensor(key).clone() for key in file.keys()})  # noqa: SIM118


def save_json(path: Path, kind: str, content: Mapping[str, Any]) -> None:
    with _writing(path):
        write_text(path, json.dumps(_stamped(kind, content), indent=2) + "\n")


def load_json(path: Path, kind: str) -> dict[str, Any]:
    with _reading(path):
        return _checked(path, json.loads(path.read_bytes()), (kind,))


def _stamped(kind: str, content: Mapping[str, Any]) -> dict[str, Any]:
    return {"format": f"surefoot-{kind}", "version": VERSIONS[kind], "written_by": __version__, **content}


def _checked(path: Path, header: Any, kinds: tuple[str, ...]) -> dict[str, Any]:
    kind = str(header.get("format")).removeprefix("surefoot-") if isinstance(header, dict) else None
    if kind not in kinds or not isinstance(header.get("version"), int):
        raise InputError(f"is not a {kinds[0]} file that `surefoot train` wrote", source=path)
    if header["version"] > VERSIONS[kind]:
        raise InputError(
            f"has format version {header['version']}, but this release reads up to {VERSIONS[kind]}",
            source=path,
            value=header["version"],
            hint="Upgrade Surefoot.",
        )
    return header


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, json.JSONDecodeError, UnicodeDecodeError) as error:
        hint = "If it was copied or downloaded, fetch it again."
        raise DamagedFileError(f"is cut short or damaged ({error})", source=path, hint=hint) from None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}", source=path) from None


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        hint = "Earlier files are intact. Free some space or mend the folder, then go on with --resume."
        raise InputError(f"cannot be written: {error}", source=path, hint=hint) from None
