"""Reading XML that may come from anywhere."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from frcnn.core.errors import DatasetError
from frcnn.data.files import read_bytes

_MOST_DEPTH = 100


class _Builder(TreeBuilder):
    """Gives tags and attributes in lower case and without a namespace."""

    depth = 0

    def start(self, tag: str, attrs: dict[str, str]) -> Element:
        self.depth += 1
        if self.depth > _MOST_DEPTH:
            raise ParseError(f"it is nested more than {_MOST_DEPTH} deep")
        return super().start(_plain(tag), {_plain(name): value for name, value in attrs.items()})

    def end(self, tag: str) -> Element:
        self.depth -= 1
        return super().end(_plain(tag))


def _plain(name: str) -> str:
    return name.rpartition("}")[2].lower()


def read_xml(path: Path) -> Element:
    parser = DefusedXMLParser(target=_Builder())
    try:
        parser.feed(read_bytes(path).lstrip())
        return parser.close()
    except DefusedXmlException:
        raise DatasetError(
            f"{path} defines XML entities, which are not expanded; remove its DOCTYPE"
        ) from None
    except (ParseError, ValueError, LookupError) as error:
        raise DatasetError(f"{path} cannot be read as XML: {error}") from error


def number(text: str | None, name: str) -> float:
    """A finite number. A `ValueError` says why there is none."""
    if not (text := (text or "").strip()):
        raise ValueError(f"{name} is missing")
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{name} is {text[:40]!r}, not a number")
    return value


def is_true(text: str | None) -> bool:
    return (text or "").strip().lower() in ("1", "1.0", "true", "yes")
