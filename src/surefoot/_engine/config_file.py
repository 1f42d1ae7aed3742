"""Reading a YAML file of settings. Values stay text until their type is known."""

import re
from collections.abc import Iterator
from itertools import count
from os import PathLike
from pathlib import Path

import yaml

from surefoot._engine.overrides import has_ambiguous_commas, setting_name
from surefoot.data._io.text import decode, read_bytes
from surefoot.data._io.yaml_text import BACKSLASH, MAX_NESTING, NULL, TextLoader, naming_lines, refusal

MAX_BYTES = 256 * 1024

_FORM = "Write one 'key: value' on each line, with a space after the colon, such as 'lr: 0.01'."
_FLAT = "Give each setting its own unindented line, with one value or one list. Only 'model' holds more."
_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("null", "str", "int", "float", "bool", "seq", "map")}
_QUOTED_OR_ODD_SPACE = re.compile(r"""("(?:[^"\\\n]|\\.)*"?|'[^'\n]*'?)|[\t\N{NO-BREAK SPACE}]""")


def read_config(path: str | PathLike[str]) -> dict[str, object]:
    """The file's settings. Each is text, a list of texts or None, and a `model.KEY` may be nested deeper."""
    path = Path(path)
    text = re.sub(r"\r\n?", "\n", decode(read_bytes(path, MAX_BYTES), path)).removesuffix("\x1a")
    text = re.sub(r"(?m)^```\w* *$", "", text)  # a code fence, copied along from a web page
    hint = "Indent with spaces, not tabs." if "\n\t" in text and "\n " in text else _FORM
    text = _QUOTED_OR_ODD_SPACE.sub(lambda match: match[1] or " ", text)
    settings: dict[str, object] = {}
    lines: dict[str, int] = {}
    with naming_lines(path, text, hint):
        documents = [node for node in yaml.compose_all(text, TextLoader) if node.tag != NULL]
        if len(documents) > 1:
            raise refusal(documents[1], "a second YAML document starts here", "Remove the '---' above.")
        values_read = count()  # Without aliases, a file has fewer values than bytes.
        for name, key, node in _entries(documents[0]) if documents else ():
            if name in lines:
                raise refusal(key, f"{name!r} is already set on line {lines[name]}", "Keep one of them.")
            if not name.startswith("model.") and _is_nested(node):
                raise refusal(node, f"{name!r} holds nested values", _FLAT)
            settings[name], lines[name] = _value(node, values_read), key.start_mark.line + 1
    return settings


def _entries(mapping: yaml.Node, prefix: str = "") -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    if not isinstance(mapping, yaml.MappingNode):
        raise refusal(mapping, "expected settings as 'key: value'")
    for key, node in mapping.value:
        name = prefix + setting_name(_key(key))
        if name == "model" and isinstance(node, yaml.MappingNode):
            yield from _entries(node, "model.")
        elif name != "model" or node.tag != NULL:  # All of its options may be commented out.
            yield name, key, node


def _key(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise refusal(node, "expected a setting's name")
    return node.value


def _is_nested(node: yaml.Node) -> bool:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return not all(isinstance(item, yaml.ScalarNode) for item in items)


def _value(node: yaml.Node, values_read: Iterator[int], depth: int = 0) -> object:
    if next(values_read) > MAX_BYTES or depth > MAX_NESTING:
        raise refusal(node, "aliases repeat this too often", "Write the values out.")
    if node.tag not in _PLAIN_TAGS:
        raise refusal(node, f"the tag {node.tag!r} is not supported", "Write the plain value.")
    if isinstance(node, yaml.MappingNode):
        return {_key(key): _value(item, values_read, depth + 1) for key, item in node.value}
    if isinstance(node, yaml.SequenceNode):
        if node.flow_style and not _is_nested(node) and any(map(has_ambiguous_commas, _lines_of(node))):
            hint = "Write decimals with a point, and a space after each comma: [0.5, 2]."
            raise refusal(node, "a comma here could be inside a number or between two", hint)
        return [_value(item, values_read, depth + 1) for item in node.value]
    if getattr(node, "style", None) == '"' and re.search(r"[\x00-\x1f\x85\xa0\u2028\u2029]", node.value):
        raise refusal(node, f"{node.value!r} holds a control character", BACKSLASH)
    return None if node.tag == NULL else node.value


def _lines_of(node: yaml.Node) -> list[str]:
    """As written, without comments. A line break is no sign of mixed separators."""
    written = (node.start_mark.buffer or "")[node.start_mark.index : node.end_mark.index]
    return re.sub(r"#.*", "", written).splitlines()
