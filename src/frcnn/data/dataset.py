"""The one type that every annotation format is read into."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from frcnn.data.attributes import NO_ATTRIBUTES, Attributes
from frcnn.data.deferred import DeferredShapes, PickedShapes
from frcnn.data.detections import Detections
from frcnn.data.images import ImageHeader, inspect_image, size_if_readable
from frcnn.data.objects import (
    NO_KEYPOINTS,
    NO_OBJECTS,
    NO_SHAPE,
    OBJECT,
    Objects,
    corners_of,
    corners_text,
    has_corners,
    is_ordinary,
)
from frcnn.data.problems import Fault, Problem
from frcnn.data.resizing import Resize, with_wrong_sizes
from frcnn.structures.boxes import Flags, Floats, Size
from frcnn.structures.instances import ArrayInstances, Instances, per_instance
from frcnn.structures.keypoints import Skeleton, moved_keypoints
from frcnn.structures.shapes import Shape
from frcnn.structures.transform import Transform
from frcnn.utils.arguments import explains_arguments
from frcnn.utils.errors import DatasetError, ImageError

FRACTIONS = Size(1, 1)
"""The size given to a missing image whose boxes are written as fractions of it."""

MAX_FRACTION = 1.5  # a box may overhang its image

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
_SPLIT_SYNONYMS = {
    name + ending: split for split, names in _SPLIT_NAMES.items() for name in names for ending in ("", "set")
}


def canonical_split(name: str) -> str:
    return _SPLIT_SYNONYMS.get(name.lower(), name.lower())


@dataclass(frozen=True, eq=False, slots=True)
class Sample:
    """One image and its objects."""

    id: int | str
    """What the benchmark's result files call the image."""
    path: Path
    """The image file, which need not exist."""
    source: Path
    """The file that describes it."""
    objects: Objects = field(default_factory=lambda: NO_OBJECTS)
    size: Size | None = None
    splits: frozenset[str] = frozenset()
    regions: Objects = field(default_factory=lambda: NO_OBJECTS)
    """Boxes of no class, which are not background. Scoring skips what lies in those marked as crowds."""
    verified: frozenset[str] | None = None
    """The only classes that were looked for in this image, if not all were."""
    proposals: Floats | None = None
    """[R, 4] boxes for a head to learn from, where they do not come from its own network."""
    shapes: Sequence[Shape | None] = ()
    """The ragged store that the objects' `shape` indices point into. It may read its file on first use."""
    attributes: Sequence[Attributes] = ()
    """The store that the objects' `attributes` indices point into."""
    labelled: bool = True
    """False for an image that nobody has labelled yet. It is no background: it may hold anything."""
    model_labelled: bool = False
    """True if its labels are a teacher's, which validate only where there are no others."""
    origin: Path | None = None
    """The dataset that it came from, where several were joined."""
    thumbnail: bytes = b""
    """A tiny copy of the image, once that has been checked."""
    skeleton: Skeleton | None = None
    """What the keypoints are, if the labels have any. A dataset's samples have no two that differ."""
    keypoints: Floats | None = None
    """The [M, K, 3] store that the objects' `keypoints` indices point into."""

    @property
    def has_label_file(self) -> bool:
        """False for an image that only lies beside labelled ones."""
        return self.source != self.path

    def outlines(self) -> Sequence[Shape | None]:
        """Each object's outline, which is read when it is asked for."""
        return PickedShapes(self.shapes, self.objects["shape"])

    def object_attributes(self) -> list[Attributes]:
        indices = self.objects["attributes"].tolist()
        return [() if index == NO_ATTRIBUTES else self.attributes[index] for index in indices]

    def object_keypoints(self, skeleton: Skeleton) -> Floats:
        """[N, K, 3], in the order of a skeleton that has all of the sample's points."""
        points = np.zeros((len(self.objects), len(skeleton.names), 3))
        if self.skeleton and self.keypoints is not None:
            rows = self.objects["keypoints"] != NO_KEYPOINTS
            points[rows] = skeleton.arranged(
                self.keypoints[self.objects["keypoints"][rows]], self.skeleton.names
            )
        return points

    def with_keypoints(self, keypoints: Floats, skeleton: Skeleton) -> Self:
        """The sample with [N, K, 3] keypoints, for all its objects."""
        objects = self.objects.copy()
        objects["keypoints"] = np.where(keypoints[..., 2].any(axis=1), np.arange(len(objects)), NO_KEYPOINTS)
        return replace(self, objects=objects, keypoints=keypoints, skeleton=skeleton)

    def moved_keypoints(self, transform: Transform) -> Self:
        if not self.skeleton:
            return self
        return self.with_keypoints(
            moved_keypoints(transform, self.object_keypoints(self.skeleton)), self.skeleton
        )

    def instances(self) -> ArrayInstances:
        """All the objects, in the container that training and drawing take."""
        boxes, labels = (np.ascontiguousarray(self.objects[name]) for name in ("box", "label"))
        shapes = self.outlines() if (self.objects["shape"] != NO_SHAPE).any() else None
        corners = corners_of(self.objects) if has_corners(self.objects).any() else None
        points = self.object_keypoints(self.skeleton) if self.skeleton else None
        return Instances(
            boxes,
            np.ones(len(boxes)),
            labels,
            shapes=shapes,
            corners=corners,
            keypoints=points,
            skeleton=self.skeleton,
        )

    def resized(self, resize: Resize) -> Self:
        objects = resize.moved_objects(self.objects)
        shapes = self.instances().shapes or ()
        if shapes:
            objects["shape"] = np.where(objects["shape"] != NO_SHAPE, np.arange(len(objects)), NO_SHAPE)
            notices = self.shapes.notices if isinstance(self.shapes, DeferredShapes) else ()
            moved = [partial(resize.moved_shape, shapes, index) for index in range(len(shapes))]
            shapes = DeferredShapes(self.source, len(shapes), moved.copy, notices)
        regions = resize.moved_objects(self.regions)
        resized = replace(self, size=resize.size, objects=objects, regions=regions, shapes=shapes)
        return resized.moved_keypoints(resize.transform)


@dataclass(frozen=True, eq=False, repr=False)
class LabelledImage(Detections):
    """An image's labels, in its upright pixels. They can do all that detections can, and each scores 1."""

    splits: tuple[str, ...] = field(kw_only=True)
    ignored: Flags = field(kw_only=True, metadata=per_instance())
    """[N], true for crowds and difficult objects, which are neither learned from nor counted."""

    @property
    def path(self) -> Path:
        assert self.image is not None
        return self.image


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Labelled images. `frcnn.read_dataset` makes one.

    A number picks one `LabelledImage`, and iteration gives each. A slice, a mask or indices give a `Dataset`.
    `+` joins two by their classes' names.
    """

    path: Path
    classes: tuple[str, ...]
    samples: tuple[Sample, ...]
    warnings: tuple[str, ...] = ()
    format: str = ""
    category_ids: Mapping[Path, Mapping[int | str, str]] = field(default_factory=dict)
    """For each annotation file that numbers its classes, their names by number."""
    codes: Mapping[str, str] = field(default_factory=dict)
    """What the benchmark calls each class, such as a WordNet id."""
    superclasses: Mapping[str, str] = field(default_factory=dict)
    """The group under which each class is reported."""
    ancestors: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The broader classes of which each class's objects are objects too."""
    class_indices: Mapping[int, str] = field(default_factory=dict)
    """The names by YOLO's index, where one list names the classes of all label files."""
    folder: Path | None = None
    """Where the files were sought. For an archive, this is where it was unpacked."""
    named: tuple[Path, ...] = ()
    """The folders and files that it was read from, as the user named them."""

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[LabelledImage]:
        return map(self._labelled_image, self.samples)

    @overload
    def __getitem__(self, which: int | np.integer[Any]) -> LabelledImage: ...
    @overload
    def __getitem__(self, which: slice | Sequence[int] | NDArray[Any]) -> Self: ...
    def __getitem__(self, which: Any) -> Self | LabelledImage:
        if isinstance(which, str | bool | np.bool_):
            raise DatasetError(
                f"a dataset takes a number, a slice or a mask as its index, not {which!r}; "
                'for a split, write data.split("train")'
            )
        if isinstance(which, int | np.integer):
            return self._labelled_image(self.samples[which])
        return self.with_samples(self.samples[index] for index in np.arange(len(self))[which])

    def __add__(self, other: "Dataset") -> "Dataset":
        from frcnn.data.joining import join_datasets  # which builds on this module

        if not isinstance(other, Dataset):
            raise DatasetError(f"only a Dataset can be joined to a Dataset, not {type(other).__name__}")
        return join_datasets([self, other])

    def __repr__(self) -> str:
        splits = f", splits {', '.join(self.splits)}" if self.splits else ""
        return f"<Dataset {self.path}: {len(self)} images, {len(self.classes)} classes{splits}>"

    def _labelled_image(self, sample: Sample) -> LabelledImage:
        # Label files may state no size or a wrong one, and they can be read without their images.
        size = size_if_readable(sample.path) or sample.size or Size(0, 0)
        if sample.size not in (None, size):
            sample = self._fitted[sample]
        labels = sample.instances()
        return LabelledImage(
            labels.boxes.copy(),
            labels.scores,
            labels.labels.copy(),
            self.classes,
            *size,
            sample.path,
            shapes=labels.shapes,
            corners=labels.corners,
            keypoints=labels.keypoints,
            skeleton=labels.skeleton,
            splits=tuple(sorted(sample.splits)),
            ignored=~is_ordinary(sample.objects),
        )

    @cached_property
    def _fitted(self) -> dict[Sample, Sample]:
        return dict(zip(self.samples, self.in_image_pixels()[0].samples, strict=True))

    def in_image_pixels(self) -> tuple[Self, list[Problem]]:
        """Fit the labels to those images that are at hand and have a recorded size. No pixels are decoded."""
        headers = {}
        for sample in self.samples:
            if sample.size and os.path.isfile(sample.path):  # noqa: PTH113, since `Path.is_file` can raise
                with suppress(ImageError):
                    headers[sample] = inspect_image(sample.path)
        return self.fitted_to_images(headers)

    def fitted_to_images(self, headers: Mapping[Sample, ImageHeader]) -> tuple[Self, list[Problem]]:
        """Give each sample that has a header the size of its upright image, and labels in those pixels."""
        resizes = {
            sample: Resize(sample.size, header, sample.objects["box"])
            for sample, header in headers.items()
            if sample.size and sample.size != header.size
        }
        wrong = with_wrong_sizes(resizes.values())
        fitted = {s: replace(s, size=header.size) for s, header in headers.items() if s.size is None}
        problems = []
        for sample, resize in resizes.items():
            fitted[sample] = replace(sample, size=resize.size) if resize in wrong else sample.resized(resize)
            message = resize.message(sample.path.name, resize in wrong)
            problems.append(Problem(Fault.SIZE, f"{sample.source}{message}"))
        return self.with_samples(fitted.get(sample, sample) for sample in self.samples), problems

    @cached_property
    def label_of(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes)}

    @property
    def splits(self) -> tuple[str, ...]:
        """The names of the splits that the layout defines."""
        return tuple(sorted({name for sample in self.samples for name in sample.splits}))

    @property
    def skeleton(self) -> Skeleton | None:
        """The names of the keypoints and the links between them, if the labels have keypoints."""
        return next((sample.skeleton for sample in self.samples if sample.skeleton), None)

    def all_keypoints(self) -> Floats:
        """The [N, K, 3] keypoints of `all_objects`."""
        skeleton = self.skeleton
        if skeleton is None:
            return np.zeros((sum(len(sample.objects) for sample in self.samples), 0, 3))
        return np.concatenate([sample.object_keypoints(skeleton) for sample in self.samples])

    def awaiting_labels(self) -> list[Sample]:
        """The images that nobody has labelled yet."""
        return [sample for sample in self.samples if not sample.labelled]

    def only_labelled(self) -> Self:
        return self.with_samples(sample for sample in self.samples if sample.labelled)

    def files(self) -> Iterator[Path]:
        """The images, and the files that describe them."""
        yield from self.named
        yield from dict.fromkeys(path for sample in self.samples for path in (sample.path, sample.source))

    def named_folder_around(self, path: Path) -> Path | None:
        """The folder of the dataset that a path lies in, at any depth, if there is one."""
        real = Path(os.path.realpath(path))
        folders = filter(Path.is_dir, self.named)
        return next((folder for folder in folders if real.is_relative_to(folder.resolve())), None)

    @explains_arguments
    def split(self, name: str) -> Self:
        """The images of one split. `val`, `valid` and `validation` are the same."""
        wanted = canonical_split(name)
        if wanted not in self.splits:
            known = f"its splits are {', '.join(self.splits)}" if self.splits else "it has no splits"
            raise DatasetError(f"{self.path} has no split called {name!r}; {known}")
        return self.with_samples(sample for sample in self.samples if wanted in sample.splits)

    def with_samples(self, samples: Iterable[Sample]) -> Self:
        return replace(self, samples=tuple(samples))

    def with_classes(self, classes: tuple[str, ...]) -> Self:
        """The same objects, numbered by another list. It must have every class that has objects."""
        index_of = {name: index for index, name in enumerate(classes)}
        new_label = np.array([index_of.get(name, -1) for name in self.classes], np.int64)

        def renumbered(sample: Sample) -> Sample:
            objects = sample.objects.copy()
            objects["label"] = new_label[objects["label"]]
            return replace(sample, objects=objects)

        is_extended = classes[: len(self.classes)] == self.classes
        samples = self.samples if is_extended else tuple(map(renumbered, self.samples))
        return replace(self, samples=samples, classes=classes)

    def shuffled(self, seed: int) -> Self:
        return self.with_samples(self.samples[i] for i in np.random.default_rng(seed).permutation(len(self)))

    def sizes(self) -> Floats:
        """The images' [N, 2] widths and heights, NaN where they are unknown."""
        sizes = [s.size if s.size and min(s.size) > 0 else (np.nan, np.nan) for s in self.samples]
        return np.array(sizes, float).reshape(-1, 2)

    def all_objects(self) -> Objects:
        """A copy of every image's objects, with their `image` set."""
        # NumPy's own concatenation compares the fields of every piece, which takes far longer.
        objects = np.frombuffer(bytearray().join(sample.objects.tobytes() for sample in self.samples), OBJECT)
        objects["image"] = np.repeat(np.arange(len(self)), [len(sample.objects) for sample in self.samples])
        return objects

    def ordinary_objects(self) -> Objects:
        """Those of `all_objects` that are learned from and counted."""
        objects = self.all_objects()
        return objects[is_ordinary(objects)]

    def object_text(self, sample: Sample, record: np.void) -> str:
        """What a message calls an object."""
        return f"the {self.classes[record['label']]} at {corners_text(record['box'])} in {sample.path.name}"
