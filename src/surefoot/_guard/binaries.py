"""What a compiled library needs and which GPUs it was built for, read without loading it.

Only 64-bit little-endian ELF is understood. Any other file, or a damaged one, needs and holds nothing.
"""

import mmap
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_ELF_START = b"\x7fELF\x02\x01"
_SECTION_TABLE = struct.Struct("<40xQ10xHHH")  # offset, size of an entry, entries, which one has the names
_SECTION = struct.Struct("<I20xQQI")  # name, offset, size, its section of strings
_SYMBOL = struct.Struct("<IBxH16x")  # name, binding and type, the section that defines it
_DYNAMIC = struct.Struct("<qQ")
_GLOBAL_BINDING = 1
_NEEDED, _RPATH, _RUNPATH = 1, 15, 29

# NVIDIA does not document these. The tests compare them with what nvcc was asked for.
_FATBIN = struct.Struct("<I2xHQ")  # magic, size of this header, size of its images
_FATBIN_MAGIC = b"\x50\xed\x55\xba"
_IMAGE = struct.Struct("<H2xIQ12xI8xQ")  # kind, size of this header, size of the code, architecture, flags
_IMAGE_KINDS = {1: "compute", 2: "sm"}
_SUFFIX_FLAGS = {1 << 20: "a", 1 << 21: "f"}
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")


class _Section(NamedTuple):
    start: int
    stop: int
    strings: int


class _Library:
    def __init__(self, content: mmap.mmap) -> None:
        self.content = content
        table, step, count, names = _SECTION_TABLE.unpack_from(content)
        rows = [_SECTION.unpack_from(content, table + step * index) for index in range(count)]
        self.sections = {
            self.text(rows[names][1] + name): _Section(start, start + size, rows[link][1])
            for name, start, size, link in rows
        }

    def text(self, start: int) -> str:
        return self.content[start : self.content.find(b"\0", start)].decode(errors="replace")

    def rows(self, section: str, layout: struct.Struct) -> Iterable[tuple[int, ...]]:
        start, stop, _ = self.sections.get(section, (0, 0, 0))
        return layout.iter_unpack(self.content[start:stop])

    def symbols(self, wanted: Callable[[int, int], bool]) -> set[str]:
        return {
            self.text(self.sections[".dynsym"].strings + name)
            for name, info, home in self.rows(".dynsym", _SYMBOL)
            if wanted(info >> 4, home)
        }

    def dynamic(self, *tags: int) -> list[str]:
        rows = self.rows(".dynamic", _DYNAMIC)
        return [self.text(self.sections[".dynamic"].strings + value) for tag, value in rows if tag in tags]

    def images(self) -> Iterator[str]:
        start, stop, _ = self.sections.get(".nv_fatbin", (0, 0, 0))
        while (start := self.content.find(_FATBIN_MAGIC, start, stop)) >= 0:
            _, header, size = _FATBIN.unpack_from(self.content, start)
            image, start = start + header, start + max(header + size, _FATBIN.size)
            while image < start:
                kind, header, size, number, flags = _IMAGE.unpack_from(self.content, image)
                if kind in _IMAGE_KINDS:
                    suffix = "".join(letter for flag, letter in _SUFFIX_FLAGS.items() if flags & flag)
                    yield f"{_IMAGE_KINDS[kind]}_{number}{suffix}"
                image += max(header + size, _IMAGE.size)


def architectures(path: str | PathLike[str]) -> set[str]:
    """Names such as "sm_80" for machine code and "compute_90" for PTX."""
    return set(_read(path, _Library.images))


def runs_on(built_for: Iterable[str], capability: tuple[int, int]) -> bool:
    """Whether a GPU of this compute capability can run code for any of these architectures."""
    for match in filter(None, map(_ARCHITECTURE.fullmatch, built_for)):
        kind, suffix, built = match[1], match[4], (int(match[2]), int(match[3]))
        any_later_gpu = kind == "compute" and not suffix  # The driver compiles PTX when it is loaded.
        later_in_family = suffix != "a" and built[0] == capability[0]
        if built == capability or (built < capability and (any_later_gpu or later_in_family)):
            return True
    return False


def needed_libraries(path: str | PathLike[str]) -> list[str]:
    return _read(path, lambda library: library.dynamic(_NEEDED))


def library_folders(path: str | PathLike[str]) -> list[Path]:
    """Where the file itself tells the loader to look for what it needs."""
    origin = str(Path(path).parent)
    folders = ":".join(_read(path, lambda library: library.dynamic(_RPATH, _RUNPATH))).split(":")
    return [Path(re.sub(r"\$ORIGIN|\${ORIGIN}", lambda _: origin, folder)) for folder in folders if folder]


def needed_symbols(path: str | PathLike[str]) -> set[str]:
    """Those without which it cannot be loaded: weak ones are left out."""
    return set(_read(path, lambda library: library.symbols(_is_needed)))


def defined_symbols(path: str | PathLike[str]) -> set[str]:
    return set(_read(path, lambda library: library.symbols(lambda _, home: home != 0)))


def _is_needed(binding: int, home: int) -> bool:
    return binding == _GLOBAL_BINDING and home == 0


def _read(path: str | PathLike[str], question: Callable[[_Library], Iterable[T]]) -> list[T]:
    try:
        with Path(path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return list(question(_Library(content))) if content[:6] == _ELF_START else []
    except (OSError, ValueError, IndexError, OverflowError, struct.error):
        return []
