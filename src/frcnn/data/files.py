"""Listing and reading files, and the names that label files give them."""

import json
import os
import re
import unicodedata
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TextIO, TypeVar
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

import msgspec
import yaml
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from frcnn.data.dataset import canonical_split
from frcnn.utils.console import log
from frcnn.utils.errors import DatasetError

T = TypeVar("T")

SPLITS = frozenset({"train", "val", "trainval", "test"})
_ENCODING = "utf-8-sig"
_PIECE_BYTES = 1 << 17
_MAX_BYTES = {".yaml": 10**7, ".yml": 10**7, ".xml": 10**9, "": 8 * 10**9}
# How Python writes a byte of a file name that is not UTF-8, in JSON and in our text files alike.
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9A-Za-z]+")
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff]")
_NUMBER = re.compile("[0-9]+")
_MAX_XML_DEPTH = 100
_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*\sencoding\s*=\s*["']([\w.-]+)""")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if path.stat().st_size > (limit := _MAX_BYTES.get(path.suffix.lower(), _MAX_BYTES[""])):
            raise DatasetError(f"{path} is larger than the limit of {limit // 10**6:,} MB; split it")
        yield
    except UnicodeDecodeError:
        raise DatasetError(f"{path} is not UTF-8 text; save it again as UTF-8") from None
    except OSError as error:
        raise DatasetError(f"{path} cannot be read: {error.strerror}") from error


@contextmanager
def text_file(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    with _reading(path), path.open(encoding=_ENCODING, errors=errors) as file:
        yield file


def read_bytes(path: Path) -> bytes:
    with _reading(path):
        return path.read_bytes()


def read_text(path: Path) -> str:
    with _reading(path):
        return path.read_bytes().decode(_ENCODING)


def numbered_lines(path: Path, errors: str = "strict") -> Iterator[tuple[int, str]]:
    """The lines that hold anything, stripped, each with its number."""
    with text_file(path, errors) as file:
        yield from ((number, text) for number, line in enumerate(file, 1) if (text := line.strip()))


def read_lines(path: Path) -> list[str]:
    return [line for _, line in numbered_lines(path)]


def decode_json(text: str, shape: type[T]) -> T:
    """Parse JSON as Python writes it. A `ValueError` says why it cannot be."""
    try:
        try:
            return msgspec.json.decode(text, type=shape, strict=False)
        except msgspec.DecodeError:
            if "NaN" not in text and "Infinity" not in text and not _ESCAPED_BYTE.search(text):
                raise
            return convert(json.loads(text), shape)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def convert(value: object, shape: type[T]) -> T:
    """Give parsed JSON a shape. A `ValueError` says where it does not fit."""
    return msgspec.convert(value, shape, strict=False)


def read_json(path: Path, shape: type[T], what: str) -> T:
    try:
        return decode_json(read_text(path), shape)
    except ValueError as error:
        raise DatasetError(f"{path} is not {what}: {error}") from error


def read_json_list(path: Path, shape: type[list[T]], what: str) -> Iterator[list[T]]:
    """A long list of objects in pieces, which takes half the memory of reading it whole, and less time."""
    data = read_bytes(path)
    start = 0
    done = 0
    # A cut inside an object or a string cannot be parsed. The whole file is then read, which names any fault.
    with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
        while (cut := data.find(b"},", start + _PIECE_BYTES)) >= 0:
            text = (b"[" if start else b"") + data[start:cut] + b"}]"
            piece = msgspec.json.decode(text, type=shape, strict=False)
            yield piece
            start = cut + len(b"},")
            done += len(piece)
        if start:
            yield msgspec.json.decode(b"[" + data[start:], type=shape, strict=False)
            return
    yield read_json(path, shape, what)[done:]


def first_json_bytes(path: Path) -> bytes:
    """A file's first bytes, from where its first value would begin."""
    return first_bytes(path).lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")


def read_yaml(path: Path) -> object:
    try:
        # The base loader runs no code and leaves every value as text, so a class may be called `no` or `010`.
        return yaml.load(read_text(path), yaml.BaseLoader)
    except RecursionError:
        raise DatasetError(f"{path} is nested too deeply") from None
    except yaml.YAMLError as error:
        raise DatasetError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}") from error


def first_bytes(path: Path, size: int = 1 << 16) -> bytes:
    """A file's first bytes, in which plain words can be sought whatever its encoding."""
    try:
        with path.open("rb") as file:
            return file.read(size).replace(b"\0", b"")
    except OSError:  # which is reported if the file turns out to be needed
        return b""


def outermost(paths: Iterable[Path]) -> list[Path]:
    """Those that lie least deep, so that a dataset nested in another is not taken for part of it."""
    listed = list(paths)
    min_depth = min((len(path.parts) for path in listed), default=0)
    return [path for path in listed if len(path.parts) == min_depth]


def walk(root: Path, warn: Callable[[str], None] = log.warning) -> Iterator[Path]:
    """Every file under a folder in a steady order, but for hidden ones and those that macOS adds to zips.

    Links are followed. A folder that holds links to folders is entered only once, so no loop can form.
    """
    listings: dict[Path, list[str]] = {}
    holding_links: set[Path] = set()
    waiting = deque([root] if root.is_dir() else [])
    while waiting:
        folder = waiting.popleft()
        real = folder.resolve()
        if real in holding_links:
            warn(f"{folder} leads back to {real}; the link was not followed")
            continue
        listings[folder], subfolders = _listing(folder, warn)
        for subfolder in subfolders:
            if subfolder.is_symlink():  # links wait until the real folders have been listed
                waiting.append(subfolder)
                holding_links.update([real, *real.parents])
            else:
                waiting.appendleft(subfolder)
    for folder in sorted(listings, key=lambda path: path.parts):
        yield from (folder / name for name in listings[folder])


def _listing(folder: Path, warn: Callable[[str], None]) -> tuple[list[str], list[Path]]:
    """The names of a folder's files, and its subfolders."""
    names: list[str] = []
    subfolders: list[Path] = []
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        warn(f"{folder} cannot be read ({error.strerror}); its files were left out")
        return names, subfolders
    for entry in entries:
        if entry.name.startswith((".", "__MACOSX")):
            continue
        try:
            if entry.is_dir():
                subfolders.append(folder / entry.name)
            elif entry.is_file() or (entry.is_symlink() and "." in entry.name):
                names.append(entry.name)  # a file's broken link is reported by whoever needs the file
            else:
                warn(f"{entry.path} leads to no file or folder; it was left out")
        except OSError as error:
            warn(f"{entry.path} cannot be read ({error.strerror}); it was left out")
    return names, subfolders


def folder_of(source: Path) -> Path:
    """A dataset's folder. An annotation file lies in it, or in its subfolder `annotations`."""
    if source.is_dir():
        return source
    parent = source.absolute().parent
    return parent.parent if parent.name.lower() == "annotations" else source.parent


class NumberedName(NamedTuple):
    """A file's stem, such that `frame_2` and `frame_10` have one pattern and sort in that order."""

    pattern: str
    numbers: tuple[int, ...]
    stem: str


def numbered_name(path: Path) -> NumberedName:
    name = roboflow_original(path) or path.stem
    return NumberedName(_NUMBER.sub("0", name), tuple(map(int, _NUMBER.findall(name))), path.stem)


def roboflow_original(path: Path) -> str | None:
    """Roboflow calls each of its copies of a photo `NAME.rf.HASH`."""
    return path.stem.partition(".rf.")[0] if _ROBOFLOW_COPY.fullmatch(path.stem) else None


def unescaped(name: str) -> str:
    """A file name from a text file, with the bytes that are not UTF-8 put back."""
    return _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), name) if "\\" in name else name


def written_path(text: str) -> PurePosixPath:
    """A path as an annotation file gives it, from any system."""
    return PurePosixPath(unescaped(text.strip()).replace("\\", "/"))


def as_seen(name: str) -> str:
    """A name without what copying changes and nobody sees: the encoding of accents, and spacing."""
    if not name.isascii():
        name = _INVISIBLE.sub("", unicodedata.normalize("NFC", name))
    return " ".join(name.split())


def folded(name: str) -> str:
    """Also without its letter case, which file systems change."""
    return as_seen(name).casefold()


def as_file_name(name: str) -> str:
    """A name from a dataset, made safe to stand in a file's name on any system."""
    return re.sub(r'[\x00-\x1f/\\:*?"<>|]|^\.', "_", name)


def splits_listed_in(text: object) -> frozenset[str]:
    """The splits that a label file gives an image, with spaces between them."""
    return frozenset(map(canonical_split, text.split() if isinstance(text, str) else ()))


def splits_named_in(name: str) -> frozenset[str]:
    """The split that a name such as `valid` or `instances_train2017` stands for, if any."""
    return frozenset(map(canonical_split, re.findall(r"[A-Za-z]+", name))) & SPLITS


class _PlainTreeBuilder(TreeBuilder):
    """Gives tags and attributes in lower case and without a namespace."""

    depth = 0

    def start(self, tag: str, attrs: dict[str, str]) -> Element:
        self.depth += 1
        if self.depth > _MAX_XML_DEPTH:
            raise ParseError(f"it is nested more than {_MAX_XML_DEPTH} deep")
        return super().start(_plain(tag), {_plain(name): value for name, value in attrs.items()})

    def end(self, tag: str) -> Element:
        self.depth -= 1
        return super().end(_plain(tag))


def _plain(name: str) -> str:
    return name.rpartition("}")[2].lower()


def read_xml(path: Path) -> Element:
    parser = DefusedXMLParser(target=_PlainTreeBuilder())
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
