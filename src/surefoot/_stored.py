"""Versioned files: tensors with a JSON header in safetensors, or JSON alone. Neither can hold code."""

import ctypes
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from surefoot._files import atomic_path, write_text
from surefoot._version import __version__
from surefoot.errors import InputError

_HEADER_KEY = "surefoot"
_RESUME_HINT = "Earlier files are intact. Free some space or mend the folder, then go on with --resume."
_TORCH_SAVE_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")


class _Format(NamedTuple):
    """Raising a version needs a migration in `_checked`, and a file of the old one among the fixtures."""

    version: int
    required: tuple[str, ...] = ()
    writer: str = "surefoot train"


_DESCRIPTION = ("task", "model", "options", "classes", "settings")
_TYPES = {"task": str, "model": str, "options": dict, "classes": list, "settings": dict, "step": int}
_TYPES |= {"folders": list, "digests": list, "splits": dict, "dropped": list}
_FORMATS = {
    "run": _Format(2, (*_DESCRIPTION, "samples")),
    "checkpoint": _Format(2, (*_DESCRIPTION, "step", "seconds")),
    "model": _Format(2, _DESCRIPTION),
    "data": _Format(1, ("folders", "digests", "splits", "dropped")),
    "scores": _Format(1),
    "batch": _Format(2, (*_DESCRIPTION, "step", "samples", "error")),
    "detections": _Format(1, ("objects",), "surefoot predict"),
    "predictions": _Format(1, ("task", "weights"), "surefoot predict"),
    "onnx": _Format(1, writer="surefoot export"),
    "replay": _Format(1, ("operator", "args", "kwargs", "tensors", "report"), "surefoot run"),
}


class DamagedFileError(InputError):
    """A stored file that cannot be parsed, as opposed to one from a newer release."""


class Header(dict[str, Any]):
    """Each task has keys of its own, which `_FORMATS` cannot require."""

    path: Path
    checksum: str | None = None

    def __missing__(self, key: str) -> Any:
        raise DamagedFileError(f"is damaged: it has no {key!r}", source=self.path)


class Stored(NamedTuple):
    path: Path
    header: Header
    tensors: dict[str, Tensor]

    @property
    def kind(self) -> str:
        return self.header["format"].removeprefix("surefoot-")

    def under(self, prefix: str) -> dict[str, Tensor]:
        return {
            key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)
        }


def save_tensors(path: Path, kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    # Copies, since safetensors refuses tied weights.
    layout = torch.contiguous_format
    plain = {key: value.detach().to("cpu", memory_format=layout, copy=True) for key, value in tensors.items()}
    # Not `save_file`: it goes through a private temporary file, which a kill would leave behind for good.
    written = json.loads(json.dumps(stamped(kind, header)))
    content = save(plain, {_HEADER_KEY: json.dumps(written | {"checksum": _checksum(written, plain)})})
    with writing(path, kind), atomic_path(path) as scratch:
        scratch.write_bytes(content)


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """Of contiguous tensors on the CPU. It is the same however the file lays them out."""
    total = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for name in sorted(tensors):
        value = tensors[name].cpu()  # Only there may its memory be read.
        total = zlib.crc32(f"{name} {value.dtype} {list(value.shape)}".encode(), total)
        if value.nbytes:  # NumPy lacks some of the types.
            total = zlib.crc32((ctypes.c_char * value.nbytes).from_address(value.data_ptr()), total)
    return f"crc32:{total:08x}"


def is_stored(path: Path) -> bool:
    """Whether Surefoot wrote this safetensors file."""
    try:
        with _opened(path) as file:
            return _HEADER_KEY in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """safetensors takes only UTF-8 paths, and a folder from an old archive may be named in Latin-1."""
    with path.open("rb") as file:
        is_utf8 = str(path).encode(errors="replace").decode() == str(path)
        with safe_open(path if is_utf8 else f"/dev/fd/{file.fileno()}", "pt") as opened:
            yield opened


def load_tensors(path: Path, *kinds: str) -> Stored:
    with _reading(path):
        _refuse_pickle(path)
        with _opened(path) as file:
            text = (file.metadata() or {}).get(_HEADER_KEY, "{}")
            header = _checked(path, json.loads(text), kinds)
            # Copied, so that nothing stays mapped to a file that may be replaced.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        header.checksum = header.pop("checksum", None)
        written = {key: value for key, value in json.loads(text).items() if key != "checksum"}
        if header.checksum not in (None, _checksum(written, tensors)):
            raise ValueError("its checksum does not match")
    return Stored(path, header, tensors)


def save_json(path: Path, kind: str, content: Mapping[str, Any]) -> None:
    with writing(path, kind):
        write_text(path, json.dumps(stamped(kind, content), indent=2) + "\n")


def load_json(path: Path, kind: str) -> dict[str, Any]:
    with _reading(path):
        return _checked(path, json.loads(path.read_bytes()), (kind,))


@contextmanager
def writing(path: Path, kind: str = "run") -> Iterator[None]:
    """Name `path` if the block fails to write it."""
    try:
        yield
    except OSError as error:
        resumable = _FORMATS[kind].writer == "surefoot train"
        hint = _RESUME_HINT if resumable else None
        raise InputError(f"cannot be written: {error.strerror or error}", source=path, hint=hint) from None


def _refuse_pickle(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(4) in _TORCH_SAVE_STARTS:
            hint = (
                "Give a file that Surefoot wrote. "
                "`surefoot import-weights` converts those of OpenMMLab's toolboxes."
            )
            raise InputError("is a pickle or archive, as `torch.save` writes", source=path, hint=hint)


def stamped(kind: str, content: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "format": f"surefoot-{kind}",
        "version": _FORMATS[kind].version,
        "written_by": __version__,
        **content,
    }


def _checked(path: Path, header: Any, kinds: tuple[str, ...]) -> Header:
    stated = header.get("format") if isinstance(header, dict) else None
    kind = next((kind for kind in kinds if stated == f"surefoot-{kind}"), None)
    if kind is None or not isinstance(header.get("version"), int):
        raise InputError(f"is not a {kinds[0]} file that `{_FORMATS[kinds[0]].writer}` wrote", source=path)
    if header["version"] > (newest := _FORMATS[kind].version):
        raise InputError(
            f"has format version {header['version']}, but this release reads up to {newest}",
            source=path,
            value=header["version"],
            hint="Upgrade Surefoot.",
        )
    header = Header(header)
    header.path = path.absolute()  # It outlasts a change of the working folder.
    for key in _FORMATS[kind].required:
        value = header[key]
        names = value if key == "classes" and isinstance(value, list) else ()
        if not isinstance(value, _TYPES.get(key, object)) or not all(isinstance(name, str) for name in names):
            raise DamagedFileError(f"is damaged: its {key!r} is {value!r:.60}", source=path)
    if header["version"] == 1 and "settings" in _FORMATS[kind].required:
        _migrate_settings(header["settings"])
    return header


def _migrate_settings(settings: dict[str, Any]) -> None:
    """Version 1's names are read as aliases. Only this one differs: it did nothing without `pretrained`."""
    if "pretrained_lr_scale" in settings and not settings.get("pretrained"):
        settings["pretrained_lr_scale"] = "auto"


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (SafetensorError, ValueError, RecursionError) as error:
        hint = "If it was copied or downloaded, fetch it again."
        raise DamagedFileError(f"is cut short or damaged ({error})", source=path, hint=hint) from None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}", source=path) from None
