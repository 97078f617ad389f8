"""What the readers of annotation tools' files share: shapes become boxes, and named boxes a dataset."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from frcnn.core.boxes import Size
from frcnn.data.dataset import Dataset, Objects, Sample, make_objects
from frcnn.data.files import Folder, written_path

Point = Sequence[float]
Box = tuple[float, float, float, float]

UNNAMED = "object"
"""The class of boxes that are given none."""


class Named(NamedTuple):
    name: str
    box: Sequence[float]
    crowd: bool = False
    difficult: bool = False


def labelled(objects: Sequence[Named], label_of: dict[str, int]) -> Objects:
    names, boxes, crowd, difficult = zip(*objects, strict=True) if objects else ((),) * 4
    return make_objects(boxes, [label_of[name] for name in names], crowd=crowd, difficult=difficult)


@dataclass
class Gathering:
    """A dataset while it is being read."""

    folder: Folder
    classes: list[str] = field(default_factory=list)
    """Those that the files declare. Others follow in alphabetical order."""
    warnings: list[str] = field(default_factory=list)
    _images: dict[Path, tuple[Sample, list[Named]]] = field(default_factory=dict)

    def locate(self, name: str, source: Path, splits: frozenset[str] = frozenset()) -> Path:
        """The image that `source` calls `name`, or where it would be."""
        return self.folder.find_image(name, source.parent, splits) or source.parent / written_path(name)

    def add(
        self, image: Path, source: Path, objects: Iterable[Named], size: Size | None, splits: frozenset[str]
    ) -> None:
        """Add an image. One that comes again keeps its first labels, and gains the splits."""
        own, splits = list(objects), splits or self.folder.splits_of(image)
        if image not in self._images:
            self._images[image] = Sample(image.stem, image, source, size=size, splits=splits), own
            return
        first, first_objects = self._images[image]
        self._images[image] = replace(first, splits=first.splits | splits), first_objects
        if own != first_objects:
            self.warnings.append(
                f"{source} labels {image.name} differently from {first.source}; the latter was kept"
            )

    def dataset(self, backgrounds_besides: Iterable[Path] | None = None) -> Dataset:
        """With `backgrounds_besides`, so are the images beside the labelled ones that it does not list."""
        used = sorted({own.name for _, objects in self._images.values() for own in objects}, key=_natural)
        label_of = {name: label for label, name in enumerate(dict.fromkeys([*self.classes, *used]))}
        samples = [replace(sample, objects=labelled(own, label_of)) for sample, own in self._images.values()]
        if backgrounds_besides is not None:
            samples += self.folder.backgrounds([*self._images, *backgrounds_besides])
        return Dataset(self.folder.root, tuple(label_of), tuple(samples), tuple(self.warnings))


def _natural(name: str) -> tuple[int, str]:
    """Puts 2 before 10."""
    return len(name) if name.isdecimal() else 0, name


def envelope(points: Sequence[Point], degrees: float = 0, about: Point = (0, 0)) -> Box:
    """The upright box around points that are turned clockwise. A `ValueError` says why there is none."""
    if not points or not all(len(point) == 2 for point in points):
        raise ValueError("its points are not pairs of numbers")
    if not math.isfinite(degrees + sum(map(sum, points))):
        raise ValueError("it holds a number that is not finite")
    if degrees:
        pivot, turn = complex(*about), 1j ** (degrees / 90)
        points = [(z.real, z.imag) for z in (pivot + (complex(*point) - pivot) * turn for point in points)]
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def corners(x1: float, y1: float, x2: float, y2: float) -> list[Point]:
    return [(x1, y1), (x2, y1), (x2, y2), (x1, y2)]


def ellipse_envelope(x: float, y: float, rx: float, ry: float, degrees: float = 0) -> Box:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    width, height = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
    return envelope([(x - width, y - height), (x + width, y + height)])


def recorded_size(width: float | None, height: float | None) -> Size | None:
    """The size that a label file gives its image, if it gives one."""
    return (
        Size(int(width), int(height))
        if width and height and 0 < min(width, height) <= width + height < 1e9
        else None
    )
