"""Reading a flat YAML file of settings.

Only YAML's parser runs, not its constructor. So no object is built, no alias is expanded, and YAML 1.1 never
gets to read `010` as 8, `1:30` as 90 or `no` as false: values stay text until `override` knows their type.
"""

import json
import re
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from surefoot._engine.overrides import has_ambiguous_commas, setting_name
from surefoot.errors import InputError

MAX_BYTES = 256 * 1024

_FORM = "Write one 'key: value' on each line, with a space after the colon, such as 'lr: 0.01'."
_BACKSLASH = "Put a Windows path in single quotes, where a backslash means itself."
_NULLS = ("", "~", "null", "Null", "NULL")
_PLAIN_TAGS = {None} | {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map")}
_QUOTED_OR_ODD_SPACE = re.compile(r"""("(?:[^"\\\n]|\\.)*"?|'[^'\n]*'?)|[\t\N{NO-BREAK SPACE}]""")


def read_config(path: str | PathLike[str]) -> dict[str, object]:
    """Return the file's settings for `override`. Each value is text, a list of texts, or None."""
    path = Path(path)
    return _Parser(path, _read_text(path)).settings()


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"cannot read the settings file: {error.strerror}", source=path, hint="Check its path."
        ) from None
    if len(data) > MAX_BYTES:
        allowed = f"{MAX_BYTES // 1024} KiB"
        raise InputError(
            f"a settings file may hold at most {allowed}",
            source=path,
            allowed=allowed,
            hint="Check that this is the file you meant.",
        )
    # YAML and JSON detect UTF-8, -16 and -32 alike. Undecodable bytes are harmless in a comment.
    text = data.decode(json.detect_encoding(data), errors="replace")
    text = re.sub(r"\r\n?", "\n", text).removesuffix("\x1a")
    text = re.sub(r"(?m)^```\w* *$", "", text)  # a code fence, copied along from a web page
    return _QUOTED_OR_ODD_SPACE.sub(lambda match: match[1] or " ", text)


class _Parser:
    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.text = text
        self.events = self._parse()
        self.anchors: dict[str, object] = {}

    def settings(self) -> dict[str, object]:
        settings = None
        for event in self.events:
            if isinstance(event, yaml.MappingStartEvent):
                if settings is not None:
                    raise self._error(event, "a second YAML document starts here", "Remove the '---' above.")
                settings = self._mapping()
            elif isinstance(event, yaml.NodeEvent) and not _is_null(event):
                raise self._error(event, "expected settings as 'key: value'", _FORM)
        return settings or {}

    def _mapping(self) -> dict[str, object]:
        settings: dict[str, object] = {}
        lines: dict[str, int] = {}
        while not isinstance(key := next(self.events), yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                raise self._error(key, "expected a setting's name", _FORM)
            name = setting_name(self._scalar(key))
            if name in lines:
                raise self._error(key, f"{name!r} is already set on line {lines[name]}", "Keep one of them.")
            lines[name] = self._line(key)
            settings[name] = self._value(name, next(self.events))
        return settings

    def _value(self, name: str, event: Any, in_list: bool = False) -> object:
        value: object
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self._error(event, f"*{event.anchor} refers to nothing", "Put the value in quotes.")
            value = self.anchors[event.anchor]
            if not (in_list and isinstance(value, list)):
                return value
        if isinstance(event, yaml.ScalarEvent):
            value = None if _is_null(event) else self._scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent) and not in_list:
            value = self._list(name, event)
        else:
            hint = "Settings are flat: give each its own unindented line, with one value or one list."
            raise self._error(event, f"{name!r} holds nested values", hint)
        if event.anchor:
            self.anchors[event.anchor] = value
        return value

    def _list(self, name: str, start: Any) -> list[object]:
        items = []
        while not isinstance(event := next(self.events), yaml.SequenceEndEvent):
            items.append(self._value(name, event, in_list=True))
        end: Any = event
        written = re.sub(r"#.*", "", self.text[start.start_mark.index : end.end_mark.index])
        # One list may run over several lines, and a line break is no sign of mixed separators.
        if start.flow_style and any(map(has_ambiguous_commas, written.splitlines())):
            hint = "Write decimals with a point, and a space after each comma: [0.5, 2]."
            raise self._error(start, f"a comma in {name!r} could be inside a number or between two", hint)
        return items

    def _scalar(self, event: yaml.ScalarEvent) -> str:
        if "\N{REPLACEMENT CHARACTER}" in event.value:
            raise self._error(event, "this is not UTF-8 text", "Save the file as UTF-8.")
        if event.style == '"' and re.search(r"[\x00-\x1f\x85\xa0\u2028\u2029]", event.value):
            raise self._error(event, f"{event.value!r} holds a control character", _BACKSLASH)
        return event.value

    def _parse(self) -> Iterator[Any]:
        index = 0
        events = yaml.parse(self.text, Loader=yaml.SafeLoader)
        while True:
            try:
                event: Any = next(events, None)
            except yaml.reader.ReaderError as error:
                problem = f"character {error.character:#04x} is not allowed in YAML"
                raise self._error_at(error.position, problem, "Save the file as plain UTF-8 text.") from None
            except yaml.MarkedYAMLError as error:
                # An unclosed quote or a missing colon shows only later; its context says where it began.
                scanning = isinstance(error, yaml.scanner.ScannerError)
                mark = (error.context_mark if scanning else None) or error.problem_mark
                hint = _BACKSLASH if "escape" in str(error.problem) else _FORM
                raise self._error_at(
                    mark.index if mark else index, f"invalid YAML: {error.problem}", hint
                ) from None
            except (ValueError, OverflowError):  # the scanner converts escapes and versions unchecked
                raise self._error_at(index, "invalid YAML: a number in it is out of range", _FORM) from None
            if event is None:
                return
            index = event.end_mark.index
            if (tag := getattr(event, "tag", None)) not in _PLAIN_TAGS:
                raise self._error(event, f"the tag {tag!r} is not supported", "Write the plain value.")
            yield event

    def _line(self, event: Any) -> int:
        return event.start_mark.line + 1

    def _error(self, event: Any, problem: str, hint: str) -> InputError:
        return self._error_at(event.start_mark.index, problem, hint)

    def _error_at(self, index: int, problem: str, hint: str) -> InputError:
        line = self.text.count("\n", 0, index) + 1
        return InputError(f"line {line}: {problem}", source=self.path, position=(line,), hint=hint)


def _is_null(event: yaml.Event) -> bool:
    return isinstance(event, yaml.ScalarEvent) and not event.style and not event.tag and event.value in _NULLS
