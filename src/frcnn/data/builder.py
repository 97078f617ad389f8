"""What the readers share: named boxes become an image's labels, and those a dataset."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import numpy as np

from frcnn.data.attributes import NO_ATTRIBUTES, Attributes, Value, attributes_of, is_true
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.deferred import DeferredShapes, LazyShape
from frcnn.data.files import as_seen, folded, written_path
from frcnn.data.folder import Folder
from frcnn.data.geometry import NoAreaError, Point, envelope, quadrilateral
from frcnn.data.images import is_image
from frcnn.data.objects import NO_OBJECTS, NO_SHAPE, Objects, make_objects
from frcnn.data.problems import first_of_many
from frcnn.structures.boxes import Floats, Size
from frcnn.structures.keypoints import Skeleton
from frcnn.structures.shapes import Shape
from frcnn.utils.errors import DatasetError, ImageError
from frcnn.utils.iteration import grouped

T = TypeVar("T")

UNNAMED = "object"
"""The class of boxes that are given none."""
_CROWD = ("crowd", "iscrowd", "is_crowd")


class NamedPoints(NamedTuple):
    """One object's keypoints."""

    names: tuple[str, ...]
    points: Floats  # [K, 3]

    @classmethod
    def of(cls, by_name: Mapping[str, Sequence[float]]) -> "NamedPoints":
        return cls(tuple(by_name), np.array(list(by_name.values()), float).reshape(-1, 3))


class NamedBox(NamedTuple):
    name: str
    box: Sequence[float]
    crowd: bool = False
    difficult: bool = False
    score: float | None = None
    outline: LazyShape = None
    attributes: Attributes = ()
    corners: Sequence[Point] | None = None
    keypoints: NamedPoints | None = None

    def with_corners(self, points: Sequence[Point] | None) -> "NamedBox":
        """As a rotated box, if there are points. A `ValueError` says why they make none."""
        return self if points is None else self._replace(box=envelope(points), corners=quadrilateral(points))

    def with_marks(self, marks: Mapping[str, object]) -> "NamedBox":
        """For a format that has no other place than its attributes for crowds and difficult objects."""
        flags = {name.lower() for name, value in marks.items() if is_true(value)}
        return self._replace(
            crowd=not flags.isdisjoint(_CROWD),
            difficult="difficult" in flags,
            attributes=attributes_of(marks, without=(*_CROWD, "difficult")),
        )

    def marks(self) -> dict[str, Value]:
        flags = {"crowd": self.crowd, "difficult": self.difficult}
        return dict(self.attributes) | {name: True for name, is_set in flags.items() if is_set}


def class_name(label: object) -> str:
    """A label as a class's name. A `ValueError` says that there is none."""
    if label is None or not (name := str(label).strip()):
        raise ValueError("it has no label")
    return name


def as_objects(objects: Sequence[NamedBox], label_of: Mapping[str, int]) -> Objects:
    if not objects:
        return make_objects()
    names, boxes, crowd, difficult, scores, outlines, attributes, corners, _ = zip(*objects, strict=True)
    labels = [label_of[name] for name in names]
    known_scores = [math.nan if score is None else score for score in scores]
    shapes = [NO_SHAPE if outline is None else index for index, outline in enumerate(outlines)]
    places = [index if pairs else NO_ATTRIBUTES for index, pairs in enumerate(attributes)]
    records = make_objects(
        boxes, labels, crowd=crowd, difficult=difficult, score=known_scores, shape=shapes, attributes=places
    )
    if any(corners):
        records["corners"][list(map(bool, corners))] = list(filter(None, corners))
    return records


def _unordered(objects: Sequence[NamedBox]) -> Counter[object]:
    return Counter((named.name, *named.box, named.crowd, named.difficult, named.score) for named in objects)


@dataclass(slots=True)
class ImageLabels:
    """What a file says of one image."""

    source: Path
    image_name: str = ""
    size: Size | None = None
    objects: list[NamedBox] = field(default_factory=list)
    regions: list[Sequence[float]] = field(default_factory=list)
    """Boxes of no class, which are to be ignored."""
    warnings: list[str] = field(default_factory=list)
    without_area: list[tuple[str, str]] = field(default_factory=list)
    """The cause and the warning for each line or point."""
    is_damaged: bool = False
    """Whether an object could not be read."""
    labelled: bool = True
    verified: frozenset[str] | None = None
    """The only classes that were looked for, if not all were."""
    read_outlines: Callable[[], Sequence[LazyShape]] | None = None
    """Gives each object's outline, in a format whose objects only mark that they have one."""

    def shapes(self) -> Sequence[Shape | None]:
        outlines = [named.outline for named in self.objects]
        if not any(outlines):
            return ()
        return DeferredShapes(self.source, len(outlines), self.read_outlines or partial(list, outlines))

    def read(
        self, unit: str, entries: Iterable[tuple[int, T]], parse: Callable[[T], NamedBox | None]
    ) -> Self:
        """Add an object for each numbered entry. A `ValueError` from `parse` costs only its entry."""
        for number, entry in entries:
            try:
                if named := parse(entry):
                    self.objects.append(named)
            except ValueError as error:
                warning = f"{self.source}, {unit} {number}: {error}; it was left out"
                if isinstance(error, NoAreaError):
                    self.without_area.append((str(error), warning))
                else:
                    self.warnings.append(warning)
                    self.is_damaged = True
        return self

    def ignore_class(self, name: str) -> Self:
        """Turn the objects of a tool's class for "do not look here" into ignored regions."""
        ignored = name.casefold()
        self.regions += [named.box for named in self.objects if named.name.casefold() == ignored]
        self.objects = [named for named in self.objects if named.name.casefold() != ignored]
        return self


@dataclass
class DatasetBuilder:
    """A dataset while it is being read."""

    folder: Folder
    classes: list[str] = field(default_factory=list)
    """Those that the files declare. Others follow in alphabetical order."""
    warnings: list[str] = field(default_factory=list)
    left_out: list[Path] = field(default_factory=list)
    """Images whose labels could not be read, which must not pass for background."""
    skeletons: list[Skeleton] = field(default_factory=list)
    """Those that the files declare."""
    _images: dict[Path, tuple[ImageLabels, frozenset[str]]] = field(default_factory=dict)
    _without_area: list[tuple[str, str]] = field(default_factory=list)
    _absent: dict[tuple[str, ...], Path] = field(default_factory=dict)

    def locate(self, name: str, source: Path, splits: frozenset[str] = frozenset()) -> Path:
        """The image that `source` calls `name`, or where it would be."""
        if found := self.folder.find_image(name, source.parent, splits):
            return found
        path = source.parent / written_path(name)
        # Names that look the same are one image's, which keeps the first spelling.
        return self._absent.setdefault(tuple(map(as_seen, path.parts)), path)

    def add(self, labels: ImageLabels, splits: frozenset[str], image: Path | None = None) -> None:
        """Add an image. One that comes again keeps its first labels, and gains the splits."""
        image = image or self.locate(labels.image_name, labels.source, splits)
        splits = splits or self.folder.splits_of(image)
        self.warnings += labels.warnings
        self._without_area += labels.without_area
        if labels.is_damaged and not labels.objects:
            self.leave_out(image, f"{labels.source} has no object of {image.name} that can be read")
        elif labels.without_area and not labels.objects:
            warning = f"{labels.source} has no shape of {image.name} with an area; its image was left out"
            self._without_area.append(("", warning))
            self.left_out.append(image)
        elif image not in self._images:
            self._images[image] = labels, splits
        else:
            first, first_splits = self._images[image]
            self._images[image] = first if first.labelled else labels, first_splits | splits
            if first.labelled and labels.labelled and _unordered(labels.objects) != _unordered(first.objects):
                self.warnings.append(
                    f"{labels.source} labels {image.name} differently from {first.source}; "
                    "the latter was kept"
                )

    def leave_out(self, image: Path | None, cause: object) -> None:
        what = "it" if isinstance(cause, ImageError) else "its image"
        self.warnings.append(f"{cause}; {what} was left out")
        if image is not None:
            self.left_out.append(image)

    def add_files(self, files: Iterable[Path], parse: Callable[[Path], ImageLabels]) -> None:
        """Add the images of label files that describe one each."""
        parsed = {}
        for path in files:
            try:
                parsed[path] = parse(path)
            except DatasetError as error:
                self.leave_out(self.folder.image_of(path), error)
        for path, image in self.pair({path: labels.image_name for path, labels in parsed.items()}):
            labels = parsed[path]
            self.add(labels, self.folder.splits_of(path), image)
            if self.folder.image_of(path) and not _agrees(path, labels.image_name):
                declared = written_path(labels.image_name).name
                self.warnings.append(
                    f"{path} says that it describes {declared}; it was paired with {image.name}"
                )

    def pair(self, declared: Mapping[Path, str]) -> list[tuple[Path, Path]]:
        """Each label file with its image, given the names that the files declare.

        Where several files fit one image, the one that lies with it comes first.
        """
        images = {path: image for path, name in declared.items() if (image := self._image_of(path, name))}
        at_home = {path for path, image in images.items() if self.folder.lies_with(path, image)}
        taken = {images[path] for path in at_home}
        displaced = {path for path, image in images.items() if image in taken} - at_home
        return sorted(images.items(), key=lambda pair: pair[0] in displaced)

    def _image_of(self, path: Path, declared: str) -> Path | None:
        """The shared stem decides, since renaming a pair of files leaves the declared name stale."""
        written = written_path(declared or path.stem)
        image = self.folder.image_of(path)
        if image is None:
            found = self.folder.find_image(str(written), path.parent, self.folder.splits_of(path))
            missing = written.name if _agrees(path, declared) and is_image(written) else f"{path.stem}.jpg"
            return found or path.with_name(missing)
        twins = self.folder.with_same_stem(image)
        if len(twins) < 2:
            return image
        names = folded(written.name), folded(path.stem)
        if len(named := [twin for twin in twins if folded(twin.name) in names]) == 1:
            return named[0]
        self.left_out += twins
        self.warnings.append(
            f"{path} may describe {' or '.join(twin.name for twin in twins)}; they were left out, so "
            f"rename one, or call the file {twins[0].name}{path.suffix}"
        )
        return None

    def _skeleton(self) -> Skeleton | None:
        """Points that no file declares are in the order in which the most complete object has them."""
        objects = (named for labels, _ in self._images.values() for named in labels.objects)
        if not (orders := dict.fromkeys(named.keypoints.names for named in objects if named.keypoints)):
            return None
        declared = {name for skeleton in self.skeletons for name in skeleton.names}
        fullest_first = (name for names in sorted(orders, key=len, reverse=True) for name in names)
        others = [name for name in dict.fromkeys(fullest_first) if name not in declared]
        if all(map(str.isdecimal, others)):
            others.sort(key=natural_order)
        return Skeleton.union([*self.skeletons, Skeleton.of(others)] if others else self.skeletons)

    def dataset(self, *, with_backgrounds: bool = False) -> Dataset:
        """`with_backgrounds` adds the images that lie beside the labelled ones."""
        used = {named.name for labels, _ in self._images.values() for named in labels.objects}
        # Names that look the same are one class, which keeps its first spelling.
        names = [*self.classes, *sorted(used, key=natural_order)]
        spellings = grouped((as_seen(name), name) for name in names).values()
        classes = [same[0] for same in spellings]
        label_of = {name: label for label, same in enumerate(spellings) for name in same}
        skeleton = self._skeleton()
        samples = []
        for image, (labels, splits) in self._images.items():
            sample = Sample(
                image.stem,
                image,
                labels.source,
                as_objects(labels.objects, label_of),
                labels.size,
                splits,
                make_objects(labels.regions, 0, crowd=True) if labels.regions else NO_OBJECTS,
                verified=labels.verified,
                shapes=labels.shapes(),
                attributes=[named.attributes for named in labels.objects],
                labelled=labels.labelled or bool(labels.objects),
            )
            samples.append(
                sample.with_keypoints(_keypoints(labels.objects, skeleton), skeleton) if skeleton else sample
            )
        if with_backgrounds:
            samples += self.folder.backgrounds([*self._images, *self.left_out])
        # A track of points has one in every frame, and none of them is to be mended.
        repeated = map(first_of_many, grouped(self._without_area).values())
        return Dataset(self.folder.root, tuple(classes), tuple(samples), (*repeated, *self.warnings))


def _keypoints(objects: Sequence[NamedBox], skeleton: Skeleton) -> Floats:
    keypoints = np.zeros((len(objects), len(skeleton.names), 3))
    for row, named in enumerate(objects):
        if named.keypoints:
            keypoints[row] = skeleton.arranged(named.keypoints.points, named.keypoints.names)
    return keypoints


def _agrees(labels: Path, declared: str) -> bool:
    """Whether a label file is named after the image that it declares."""
    written = written_path(declared or labels.stem)
    return folded(labels.stem) in (folded(written.stem), folded(written.name))


def read_each(folder: Folder, files: Iterable[Path], parse: Callable[[Path], ImageLabels]) -> Dataset:
    """The dataset of a format that has a label file for each image."""
    builder = DatasetBuilder(folder)
    builder.add_files(files, parse)
    return builder.dataset(with_backgrounds=True)


def natural_order(name: str) -> tuple[int, str]:
    """Puts 2 before 10."""
    return len(name) if name.isdecimal() else 0, name


def recorded_size(width: float | None, height: float | None) -> Size | None:
    """The size that a label file gives its image, if it gives one."""
    if width and height and width > 0 and height > 0 and width + height < 1e9:
        return Size(int(width), int(height))
    return None
