"""The one type that every annotation format is read into."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from frcnn.core.boxes import Size, area
from frcnn.core.errors import DatasetError

OBJECT = np.dtype(
    [
        ("box", np.float64, 4),
        ("label", np.int64),
        ("crowd", np.bool_),
        ("difficult", np.bool_),
        # Kept beside the corners because (x + w) - x is not always w, and a benchmark's score can turn on it.
        ("box_area", np.float64),
        ("area", np.float64),  # of the mask, where the format has one
    ]
)
Objects = NDArray[np.void]
"""An array of `OBJECT` records."""

_SPLIT_SYNONYMS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


def make_objects(boxes: ArrayLike = (), labels: ArrayLike = (), difficult: ArrayLike = False) -> Objects:
    corners = np.asarray(boxes, np.float64).reshape(-1, 4)
    objects = np.zeros(len(corners), OBJECT)
    objects["box"], objects["label"], objects["difficult"] = corners, labels, difficult
    objects["box_area"] = objects["area"] = area(corners)
    return objects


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
    objects: Objects = field(default_factory=make_objects)
    size: Size | None = None
    splits: frozenset[str] = frozenset()


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Labelled images. `frcnn.read_dataset` makes one."""

    path: Path
    classes: tuple[str, ...]
    samples: tuple[Sample, ...]
    warnings: tuple[str, ...] = ()
    category_ids: Mapping[Path, Mapping[int | str, str]] = field(default_factory=dict)
    """For each annotation file that numbers its classes, their names by number."""

    def __len__(self) -> int:
        return len(self.samples)

    def __repr__(self) -> str:
        return f"<Dataset {self.path}: {len(self)} images, {len(self.classes)} classes, splits {self.splits}>"

    @property
    def splits(self) -> tuple[str, ...]:
        """The names of the splits that the layout defines."""
        return tuple(sorted({name for sample in self.samples for name in sample.splits}))

    def split(self, name: str) -> Self:
        """The images of one split. `val`, `valid` and `validation` are the same."""
        wanted = canonical_split(name)
        if wanted not in self.splits:
            known = f"its splits are {', '.join(self.splits)}" if self.splits else "it has no splits"
            raise DatasetError(f"{self.path} has no split called {name!r}; {known}")
        return self.holding(sample for sample in self.samples if wanted in sample.splits)

    def holding(self, samples: Iterable[Sample]) -> Self:
        return replace(self, samples=tuple(samples))

    def shuffled(self, seed: int) -> Self:
        return self.holding(self.samples[i] for i in np.random.default_rng(seed).permutation(len(self)))

    def all_objects(self) -> Objects:
        return np.concatenate([make_objects(), *(sample.objects for sample in self.samples)], dtype=OBJECT)


def join(path: Path, parts: Sequence[Dataset]) -> Dataset:
    """Merge datasets, matching classes by name. An image that several list is kept once."""
    classes = tuple(dict.fromkeys(name for part in parts for name in part.classes))
    index_of = {name: index for index, name in enumerate(classes)}
    warnings = [warning for part in parts for warning in part.warnings]
    samples: dict[Path, Sample] = {}
    for part in parts:
        new_label = np.array([index_of[name] for name in part.classes], np.int64)
        for sample in part.samples:
            objects = sample.objects.copy()
            objects["label"] = new_label[objects["label"]]
            if first := samples.get(sample.path):
                samples[sample.path] = replace(first, splits=first.splits | sample.splits)
                if not np.array_equal(first.objects, objects):
                    warnings.append(
                        f"{sample.source} labels {sample.path.name} differently from {first.source}; "
                        "the latter was kept"
                    )
            else:
                samples[sample.path] = replace(sample, objects=objects)
    category_ids = {source: ids for part in parts for source, ids in part.category_ids.items()}
    return Dataset(path, classes, tuple(samples.values()), tuple(warnings), category_ids)
