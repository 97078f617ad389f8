"""Reading XML that may come from anywhere."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from frcnn.data.files import read_bytes
from frcnn.utils.errors import DatasetError

_MAX_DEPTH = 100
_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*\sencoding\s*=\s*["']([\w.-]+)""")


class _Builder(TreeBuilder):
    """Gives tags and attributes in lower case and without a namespace."""

    depth = 0

    def start(self, tag: str, attrs: dict[str, str]) -> Element:
        self.depth += 1
        if self.depth > _MAX_DEPTH:
            raise ParseError(f"it is nested more than {_MAX_DEPTH} deep")
        return super().start(_plain(tag), {_plain(name): value for name, value in attrs.items()})

    def end(self, tag: str) -> Element:
        self.depth -= 1
        return super().end(_plain(tag))


def _plain(name: str) -> str:
    return name.rpartition("}")[2].lower()


def read_xml(path: Path) -> Element:
    parser = DefusedXMLParser(target=_Builder())
    data = read_bytes(path).lstrip()
    declared = _DECLARED_ENCODING.match(data)
    try:
        # The parser by itself knows no encoding with several bytes to a character but Unicode's.
        parser.feed(data.decode(declared[1].decode()) if declared else data)
        return parser.close()
    except DefusedXmlException:
        raise DatasetError(
            f"{path} defines XML entities, which are not expanded; remove its DOCTYPE"
        ) from None
    except (ParseError, ValueError, LookupError) as error:
        hint = "" if declared or data.isascii() else "; if it is not UTF-8, save it as that"
        raise DatasetError(f"{path} cannot be read as XML: {error}{hint}") from error
