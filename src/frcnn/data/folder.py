"""The files under a dataset's root, and which image a label file means."""

import os
import re
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from frcnn.data.dataset import Sample
from frcnn.data.files import folded, splits_named_in, unescaped, walk, written_path
from frcnn.data.images import is_image
from frcnn.utils.iteration import grouped
from frcnn.utils.outputs import is_ours

T = TypeVar("T")
Place = tuple[str, ...]
"""Where a folder lies, such that `images/train` and `labels/train` lie in the same place."""

# Folders that say what kind of file they hold, not which part of the dataset. KITTI's add a camera's number.
_KIND_FOLDER = re.compile(
    r"(jpeg|png)?images?|imgs?|labels?|labeltxt|annotations?|ann|xmls?|(image|label)_2", re.IGNORECASE
)
_FEW_NAMESAKES = 8
_SPACE = re.compile(r"\s")


class Folder:
    """The files under a dataset's root, listed once. With `files`, it holds only those."""

    def __init__(self, root: Path, files: Iterable[Path] | None = None) -> None:
        self.root = root
        self.warnings: list[str] = []
        self.files = list(walk(root, self.warnings.append) if files is None else files)
        self.images = [path for path in self.files if is_image(path)]
        self._by_suffix = grouped((path.suffix.lower(), path) for path in self.files)
        self._by_stem = grouped((folded(image.stem), image) for image in self.images)
        self._by_place = grouped(((*self.place(i.parent), folded(i.stem)), i) for i in self.images)
        self._sniffed: dict[tuple[object, Path], Any] = {}
        self._chosen: dict[object, Path | None] = {}

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [path for suffix in suffixes for path in self._by_suffix.get(suffix, ())]

    def sniff(self, look: Callable[[Path], T], path: Path) -> T:
        """What a look at a file shows. Many formats ask the same, and the file is opened only once."""
        if (look, path) not in self._sniffed:
            self._sniffed[look, path] = look(path)
        return self._sniffed[look, path]

    def folders_above(self, path: Path) -> tuple[str, ...]:
        """The names of the folders between the root and a file."""
        return self._below(path)[:-1]

    def splits_of(self, path: Path) -> frozenset[str]:
        """The split that the innermost telling folder above a file names."""
        return _innermost_splits(self.folders_above(path))

    def splits_of_file(self, path: Path) -> frozenset[str]:
        """The split of a file that labels many images, which its own name may give."""
        return splits_named_in(path.stem) or self.splits_of(path)

    def images_under(self, folder: Path) -> list[Path]:
        return self._by_ancestor.get(folder.parts, [])

    def rooted(self, path: Path) -> Path:
        """A path under the root, spelt as the folder's own are."""
        return self.root / os.path.relpath(path, self.root)

    def has_image_called(self, name: str) -> bool:
        return _stem(written_path(name)) in self._by_stem

    def find_image(self, name: str, near: Path, splits: frozenset[str] = frozenset()) -> Path | None:
        """The image that a file in the folder `near` calls `name`, wherever the export put it.

        Of several with that stem, the one whose folders agree best wins; a tie finds none. An image in
        another split's folder is never taken, since splits often number their files alike.
        """
        if not self.images:
            return None
        written = written_path(name)
        stem = _stem(written)
        # Its spaces are kept, since they may be all that tells two files apart.
        exact = unescaped(name).replace("\\", "/").rpartition("/")[2]
        place = (*self.place(near), *self.place(written.parent))
        if in_place := self._by_place.get((*place, stem)):
            return self._best(in_place, exact, near, place, splits)
        namesakes = self._by_stem.get(stem, [])
        if len(namesakes) <= _FEW_NAMESAKES:
            return self._best(self._within(namesakes, splits), exact, near, place, splits)
        # The frames of many videos share their names. Comparing them all for each would take quadratic time,
        # so only those under the folder that is rarest among them are compared.
        known = tuple(part for part in place if (part, stem) in self._by_folder_name)
        question = known, stem, exact, splits
        if question not in self._chosen:
            pools = [*sorted((self._by_folder_name[part, stem] for part in known), key=len), namesakes]
            candidates = next(filter(None, (self._within(pool, splits) for pool in pools)), [])
            self._chosen[question] = self._best(candidates, exact, None, known, splits)
        return self._chosen[question]

    def image_of(self, labels: Path) -> Path | None:
        """The image of a label file: `a.xml` and `a.jpg.xml` both belong to `a.jpg`."""
        return self.sniff(self._image_of, labels)

    def lies_with(self, labels: Path, image: Path) -> bool:
        """Whether a label file has an image's name, and lies beside it or in the matching folder."""
        same_name = folded(labels.stem) in (folded(image.stem), folded(image.name))
        return same_name and self.place(labels.parent) == self.place(image.parent)

    def with_same_stem(self, image: Path) -> list[Path]:
        """The images in an image's folder that have its stem, itself among them."""
        in_place = self._by_place.get((*self.place(image.parent), folded(image.stem)), [])
        spaces = _SPACE.findall(image.stem)
        return [
            twin
            for twin in in_place
            if twin is image or (twin.parent == image.parent and _SPACE.findall(twin.stem) == spaces)
        ]

    def backgrounds(self, described: Iterable[Path]) -> list[Sample]:
        """The images that lie beside labelled ones, but that no label file describes and we did not draw."""
        taken = set(described)
        folders = {path.parent for path in taken}
        return [
            Sample(image.stem, image, image, splits=self.splits_of(image), labelled=False)
            for image in self.images
            if image not in taken and image.parent in folders and not is_ours(image)
        ]

    def _image_of(self, labels: Path) -> Path | None:
        near = labels.parent
        splits = self.splits_of(labels)
        by_stem = self.find_image(f"{labels.stem}.jpg", near, splits)
        return by_stem or self.find_image(labels.stem, near, splits)

    def _within(self, images: list[Path], splits: frozenset[str]) -> list[Path]:
        """Those that do not lie in another split's folder."""
        if not splits:
            return images

        def fits(image: Path) -> bool:
            named = self.splits_of(image)
            return not named or bool(named & splits) or "trainval" in named | splits

        return list(filter(fits, images))

    def _best(
        self, images: list[Path], name: str, near: Path | None, place: Place, splits: frozenset[str]
    ) -> Path | None:
        if len(images) < 2:
            return images[0] if images else None

        def agreement(image: Path) -> tuple[int, bool, bool, bool]:
            shared = len(set(place) & set(self.place(image.parent))) + len(splits & self.splits_of(image))
            return shared, image.name == name, image.stem == name.rpartition(".")[0], image.parent == near

        runner_up, best = sorted(images, key=agreement)[-2:]
        # Two kinds of file in one folder are no tie between folders. `with_same_stem` lists them.
        return best if agreement(best) > agreement(runner_up) or best.parent == runner_up.parent else None

    @cached_property
    def _by_folder_name(self) -> dict[tuple[str, str], list[Path]]:
        return grouped(
            ((part, stem), image)
            for stem, images in self._by_stem.items()
            for image in images
            for part in set(self.place(image.parent))
        )

    @cached_property
    def _by_ancestor(self) -> dict[tuple[str, ...], list[Path]]:
        return grouped(
            (image.parts[:depth], image) for image in self.images for depth in range(len(image.parts))
        )

    def place(self, folder: Path | PurePosixPath) -> Place:
        return _place_of(self._below(folder) if isinstance(folder, Path) else folder.parts)

    def _below(self, path: Path) -> tuple[str, ...]:
        """The parts of a path under the root, and none if it lies elsewhere."""
        parts = path.parts
        root = self.root.parts
        return parts[len(root) :] if parts[: len(root)] == root else ()


@lru_cache
def _innermost_splits(folders: tuple[str, ...]) -> frozenset[str]:
    return next(filter(None, map(splits_named_in, reversed(folders))), frozenset())


@lru_cache
def _place_of(parts: tuple[str, ...]) -> Place:
    return tuple(folded(part) for part in parts if not _KIND_FOLDER.fullmatch(part))


def _stem(name: PurePosixPath) -> str:
    return folded(name.stem if is_image(name) else name.name)
