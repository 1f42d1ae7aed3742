"""Reading XML without expanding an entity or fetching anything."""

from pathlib import Path
from xml.etree.ElementTree import Element

from surefoot.data._io.text import read_text
from surefoot.errors import InputError


def read_xml(path: Path, max_bytes: int) -> Element:
    from defusedxml import DefusedXmlException, ElementTree

    try:
        return ElementTree.fromstring(read_text(path, max_bytes).lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"is not valid XML ({error})", source=path) from None
    except DefusedXmlException:
        problem = "declares XML entities, which are never expanded"
        hint = "Remove its <!DOCTYPE>, and write the values out."
        raise InputError(problem, source=path, hint=hint) from None
