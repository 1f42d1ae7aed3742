"""Reading the meanings of settings and options from the docstrings that hold them."""

import inspect
import re
import textwrap
from functools import partial
from typing import Any

_ENTRY = re.compile(r"^(\w+)(?: \(.*?\))?:(.*(?:\n .*)*)", re.MULTILINE)


def entries(documented: Any, *sections: str) -> dict[str, str]:
    """The `name: meaning` entries under those Google-style headings. A class inherits its bases' entries."""
    while isinstance(documented, partial):
        documented = documented.func
    owners = [documented]
    if inspect.isclass(documented):
        owners = [each for base in documented.__mro__[::-1] for each in (base, vars(base).get("__init__"))]
    section = re.compile(rf"^(?:{'|'.join(sections)}):\n((?: .*\n|\n)*)", re.MULTILINE)
    return {
        name: " ".join(meaning.split())
        for owner in filter(None, owners)
        for body in section.findall(inspect.cleandoc(owner.__doc__ or "") + "\n")
        for name, meaning in _ENTRY.findall(textwrap.dedent(body))
    }
