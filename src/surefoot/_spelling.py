"""Messages are written with the command line's spelling of options. Callers in Python get Python's."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_SWITCHES = "resume|overwrite"
_FLAGS = "out|data|split|format|device|steps|batch-size|checkpoint-every"
# Settings whose values are words or lists. Any other word after a = may already be Python.
_WORDY = (
    "bands|class_weights|columns|decoded_cache|features|inference|metric|missing_masks|precision|pretrained"
    "|recipe"
)
_CONSTANTS = {"true": "True", "false": "False", "none": "None"}
_OPTION = re.compile(
    r"`surefoot [^`]*`"  # A whole command stays as it is.
    r"|(?<![^\s(])(?:"
    rf"--(?P<switch>{_SWITCHES})"
    rf"|--(?P<flag>{_FLAGS})(?: (?P<argument>cpu|\d+|dota-v\d\.\d))?"
    rf"|(?P<key>{_WORDY}|\w+(?==(?:{'|'.join(_CONSTANTS)})\b))=(?P<value>\w+(?:,\w+)*)"
    r")(?=[.,:;)]*(?:\s|$))"
)

_is_command_line = False


@contextmanager
def on_command_line() -> Iterator[None]:
    global _is_command_line  # Threads and forked workers must see it too.
    before, _is_command_line = _is_command_line, True
    try:
        yield
    finally:
        _is_command_line = before


def spelt(message: str) -> str:
    """Outside a command, `--resume` becomes `resume=True`, and `metric=iou` becomes `metric="iou"`."""
    return message if _is_command_line else _OPTION.sub(_in_python, message)


def _in_python(match: re.Match[str]) -> str:
    if match["switch"]:
        return f"{match['switch']}=True"
    if not (name := match["flag"] or match["key"]):
        return match[0]
    words = (match["argument"] or match["value"] or "").split(",")
    items = [_CONSTANTS.get(word, word if _is_python(word) else f'"{word}"') for word in words]
    return f"{name.replace('-', '_')}=" + (f"[{', '.join(items)}]" if items[1:] else items[0])


def _is_python(word: str) -> bool:
    return not word or word.isdigit() or word in _CONSTANTS.values()
