"""Finding a dataset's files, and pairing its labels with its images."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from frcnn.core.errors import DatasetError
from frcnn.data.dataset import Sample, canonical_split
from frcnn.data.images import is_image

_SPLITS = frozenset({"train", "val", "trainval", "test"})
# Folders that say what kind of file they hold, not which part of the dataset.
_KIND_FOLDER = re.compile(r"(jpeg)?images?|imgs?|labels?|annotations?|xmls?", re.IGNORECASE)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DatasetError(f"{path} is not UTF-8 text; save it again as UTF-8") from None
    except OSError as error:
        raise DatasetError(f"{path} cannot be read: {error.strerror}") from error


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that hold anything, stripped, each with its number."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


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


def written_path(text: str) -> PurePosixPath:
    """A path as an annotation file gives it, from any system."""
    return PurePosixPath(text.strip().replace("\\", "/"))


def splits_named_in(name: str) -> frozenset[str]:
    """The split that a name such as `valid` or `instances_train2017` stands for, if any."""
    return frozenset(map(canonical_split, re.findall(r"[A-Za-z]+", name))) & _SPLITS


class Folder:
    """The files under a dataset's root, listed once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = list(walk(root))
        self.images = [path for path in self.files if is_image(path)]
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_place: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for image in self.images:
            self._by_stem[image.stem.casefold()].append(image)
            self._by_place[*self._place(image.parent), image.stem.casefold()].append(image)

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in suffixes]

    def splits_of(self, path: Path) -> frozenset[str]:
        """The split that the innermost telling folder above a file names."""
        folders = reversed(path.relative_to(self.root).parts[:-1])
        return next(filter(None, map(splits_named_in, folders)), frozenset())

    def find_image(self, name: str, near: Path, splits: frozenset[str] = frozenset()) -> Path | None:
        """The image that a file in the folder `near` calls `name`, wherever the export put it.

        Of several with that stem, the one whose folders agree best wins; a tie finds none. An image in
        another split's folder is never taken, since splits often number their files alike.
        """
        written = written_path(name)
        stem = (written.stem if is_image(Path(written)) else written.name).casefold()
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
        parts = folder.relative_to(self.root).parts if isinstance(folder, Path) else folder.parts
        return tuple(part.casefold() for part in parts if not _KIND_FOLDER.fullmatch(part))
