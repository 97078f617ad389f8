"""Finding a dataset's files, and pairing its labels with its images."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import TextIO, TypeVar

import msgspec
import yaml

from frcnn.core.errors import DatasetError
from frcnn.data.dataset import Sample, canonical_split
from frcnn.data.images import is_image

T = TypeVar("T")

_ENCODING = "utf-8-sig"
_PIECE_BYTES = 1 << 17
_MOST_BYTES = {".yaml": 10**7, ".yml": 10**7, ".xml": 10**9, "": 8 * 10**9}
_SPLITS = frozenset({"train", "val", "trainval", "test"})
# Folders that say what kind of file they hold, not which part of the dataset.
_KIND_FOLDER = re.compile(r"(jpeg)?images?|imgs?|labels?|annotations?|xmls?", re.IGNORECASE)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if path.stat().st_size > (limit := _MOST_BYTES.get(path.suffix.lower(), _MOST_BYTES[""])):
            raise DatasetError(f"{path} is larger than the limit of {limit // 10**6:,} MB; split it")
        yield
    except UnicodeDecodeError:
        raise DatasetError(f"{path} is not UTF-8 text; save it again as UTF-8") from None
    except OSError as error:
        raise DatasetError(f"{path} cannot be read: {error.strerror}") from error


@contextmanager
def text_file(path: Path) -> Iterator[TextIO]:
    with _reading(path), path.open(encoding=_ENCODING) as file:
        yield file


def read_bytes(path: Path) -> bytes:
    with _reading(path):
        return path.read_bytes()


def read_text(path: Path) -> str:
    with _reading(path):
        return path.read_bytes().decode(_ENCODING)


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that hold anything, stripped, each with its number."""
    with text_file(path) as file:
        yield from ((number, text) for number, line in enumerate(file, 1) if (text := line.strip()))


def read_lines(path: Path) -> list[str]:
    return [line for _, line in numbered_lines(path)]


def read_json(path: Path, shape: type[T], what: str) -> T:
    text = read_text(path)
    try:
        try:
            return msgspec.json.decode(text, type=shape, strict=False)
        except msgspec.DecodeError:
            if "NaN" not in text and "Infinity" not in text:  # which are no JSON, but Python writes them
                raise
            return msgspec.convert(json.loads(text), shape, strict=False)
    except RecursionError:
        raise DatasetError(f"{path} is nested too deeply to be {what}") from None
    except (msgspec.MsgspecError, ValueError) as error:
        raise DatasetError(f"{path} is not {what}: {error}") from error


def read_json_list(path: Path, shape: type[list[T]], what: str) -> Iterator[list[T]]:
    """A long list of objects in pieces, which stay in the processor's cache and spare memory."""
    data, start, done = read_bytes(path), 0, 0
    # A cut inside an object or a string cannot be parsed. The whole file is then read, which names any fault.
    with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
        while (end := data.find(b"},", start + _PIECE_BYTES) + 1) or start:
            text = b"[" * bool(start) + (data[start:end] + b"]" if end else data[start:])
            yield (piece := msgspec.json.decode(text, type=shape, strict=False))
            if not end:
                return
            start, done = end + 1, done + len(piece)
    yield read_json(path, shape, what)[done:]


def json_opening(path: Path) -> bytes:
    """A file's first bytes, from where its first value would begin."""
    return opening(path).lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")


def read_yaml(path: Path) -> object:
    try:
        # The base loader runs no code and leaves every value as text, so a class may be called `no` or `010`.
        return yaml.load(read_text(path), yaml.BaseLoader)
    except RecursionError:
        raise DatasetError(f"{path} is nested too deeply") from None
    except yaml.YAMLError as error:
        raise DatasetError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}") from error


def opening(path: Path, size: int = 1 << 16) -> bytes:
    """A file's first bytes, in which plain words can be sought whatever its encoding."""
    with path.open("rb") as file:
        return file.read(size).replace(b"\0", b"")


def outermost(paths: Iterable[Path]) -> list[Path]:
    """Those that lie least deep, so that a dataset nested in another is not taken for part of it."""
    listed = list(paths)
    least = min((len(path.parts) for path in listed), default=0)
    return [path for path in listed if len(path.parts) == least]


def walk(root: Path) -> Iterator[Path]:
    """Every file under a folder in a steady order, but for hidden ones and those that macOS adds to zips."""
    for folder, subfolders, names in os.walk(root, followlinks=True):
        here = Path(folder)
        subfolders[:] = sorted(
            name
            for name in subfolders
            # A link to a folder above would be followed for ever.
            if not name.startswith((".", "__MACOSX"))
            and not here.resolve().is_relative_to((here / name).resolve())
        )
        yield from (here / name for name in sorted(names) if not name.startswith("."))


def folder_of(source: Path) -> Path:
    """A dataset's folder. An annotation file lies in it, or in its subfolder `annotations`."""
    if source.is_dir():
        return source
    return (
        source.absolute().parents[1]
        if source.absolute().parent.name.lower() == "annotations"
        else source.parent
    )


def written_path(text: str) -> PurePosixPath:
    """A path as an annotation file gives it, from any system."""
    return PurePosixPath(text.strip().replace("\\", "/"))


def as_file_name(name: str) -> str:
    """A name from a dataset, made safe to stand in a file's name on any system."""
    return re.sub(r'[\x00-\x1f/\\:*?"<>|]|^\.', "_", name)


def splits_named_in(name: str) -> frozenset[str]:
    """The split that a name such as `valid` or `instances_train2017` stands for, if any."""
    return frozenset(map(canonical_split, re.findall(r"[A-Za-z]+", name))) & _SPLITS


class Folder:
    """The files under a dataset's root, listed once."""

    def __init__(self, root: Path, *, listed: bool = True) -> None:
        self.root = root
        self.files = list(walk(root)) if listed else []
        self.images = [path for path in self.files if is_image(path)]
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_place: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for image in self.images:
            stem = _folded(image.stem)
            self._by_stem[stem].append(image)
            self._by_place[*_telling(self._below(image)[:-1]), stem].append(image)

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in suffixes]

    def splits_of(self, path: Path) -> frozenset[str]:
        """The split that the innermost telling folder above a file names."""
        folders = reversed(self._below(path)[:-1])
        return next(filter(None, map(splits_named_in, folders)), frozenset())

    def find_image(self, name: str, near: Path, splits: frozenset[str] = frozenset()) -> Path | None:
        """The image that a file in the folder `near` calls `name`, wherever the export put it.

        Of several with that stem, the one whose folders agree best wins; a tie finds none. An image in
        another split's folder is never taken, since splits often number their files alike.
        """
        if not self.images:
            return None
        written = written_path(name)
        stem = _folded(written.stem if is_image(written) else written.name)
        place = (*self._place(near), *self._place(written.parent))
        found = self._by_place.get((*place, stem)) or [
            image
            for image in self._by_stem.get(stem, ())
            if not splits or not (own := self.splits_of(image)) or own & splits or "trainval" in own | splits
        ]
        if len(found) < 2:
            return found[0] if found else None

        def agreement(image: Path) -> tuple[int, bool, bool]:
            shared = len(set(place) & set(self._place(image.parent))) + len(splits & self.splits_of(image))
            return shared, image.name == written.name, image.parent == near

        runner_up, best = sorted(found, key=agreement)[-2:]
        return best if agreement(best) > agreement(runner_up) else None

    def image_of(self, labels: Path) -> Path | None:
        """The image of a label file: `a.xml` and `a.jpg.xml` both belong to `a.jpg`."""
        near, splits = labels.parent, self.splits_of(labels)
        return self.find_image(f"{labels.stem}.jpg", near, splits) or self.find_image(
            labels.stem, near, splits
        )

    def backgrounds(self, labelled: Iterable[Path]) -> list[Sample]:
        """The images that lie beside labelled ones but have no label file, and so hold no objects."""
        taken = set(labelled)
        folders = {path.parent for path in taken}
        return [
            Sample(image.stem, image, image, splits=self.splits_of(image))
            for image in self.images
            if image.parent in folders and image not in taken
        ]

    def _place(self, folder: Path | PurePosixPath) -> tuple[str, ...]:
        """Where a folder lies, such that `images/train` and `labels/train` lie in the same place."""
        return _telling(self._below(folder) if isinstance(folder, Path) else folder.parts)

    def _below(self, path: Path) -> tuple[str, ...]:
        """The parts of a path under the root, and none if it lies elsewhere."""
        parts, root = path.parts, self.root.parts
        return parts[len(root) :] if parts[: len(root)] == root else ()


@lru_cache
def _telling(parts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(_folded(part) for part in parts if not _KIND_FOLDER.fullmatch(part))


def _folded(name: str) -> str:
    """A name without what file systems change: letter case, and how accents are encoded."""
    return unicodedata.normalize("NFC", name).casefold()
