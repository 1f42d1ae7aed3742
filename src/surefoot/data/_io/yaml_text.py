"""YAML whose values stay text, so that YAML 1.1 never reads `010` as 8, `1:30` as 90 or `no` as false."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from surefoot.errors import InputError

MAX_NESTING = 20
NULL = "tag:yaml.org,2002:null"
BACKSLASH = "Put a Windows path in single quotes, where a backslash means itself."


class TextLoader(yaml.BaseLoader):
    """Builds only text, lists and dicts. It refuses deep nesting, and a key that is given twice."""

    _depth = 0

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):  # The scanner converts escapes and versions unchecked.
            raise yaml.MarkedYAMLError(
                None, None, "an escape or version is out of range", self.get_mark()
            ) from None

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self._depth > MAX_NESTING:
            raise refusal(self.peek_event(), f"is nested deeper than the limit of {MAX_NESTING}")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, lines = super().compose_mapping_node(anchor), dict[str, int]()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in lines:  # PyYAML would keep the last.
                    problem = f"{key.value!r} is given twice, first on line {lines[key.value]}"
                    raise refusal(key, problem, "Keep one of them.")
                lines[key.value] = key.start_mark.line + 1
        return node


TextLoader.add_implicit_resolver(NULL, re.compile("(~|null|Null|NULL|)$"), ["~", "n", "N", ""])


class _Refusal(yaml.MarkedYAMLError):
    """Valid YAML that we do not take."""


def refusal(node: Any, problem: str, hint: str | None = None) -> yaml.YAMLError:
    """An error at a node's line, to raise inside `naming_lines`."""
    return _Refusal(problem=problem, problem_mark=node.start_mark, note=hint)


@contextmanager
def naming_lines(path: Path, text: str, hint: str) -> Iterator[None]:
    """Turn the errors of loading `text` into an `InputError`. `hint` describes the file's form."""
    try:
        yield
        return
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem, hint = f"character {error.character:#04x} is not allowed in YAML", "Save it as plain text."
    except yaml.MarkedYAMLError as error:
        # An unclosed quote or a missing colon shows only later. Its context says where it began.
        mark: Any = (
            isinstance(error, yaml.scanner.ScannerError) and error.context_mark
        ) or error.problem_mark
        line, problem = mark.line + 1, str(error.problem)
        if not isinstance(error, _Refusal):
            problem, hint = f"is not valid YAML ({problem})", BACKSLASH if "escape" in problem else hint
        hint = error.note or hint
    raise InputError(f"line {line}: {problem}", source=path, position=(line,), hint=hint) from None
