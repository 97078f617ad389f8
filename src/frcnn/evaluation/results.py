"""A whole dataset's detections as one array, and the naming of their images and classes."""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from frcnn.core.boxes import Ints
from frcnn.core.console import log
from frcnn.core.detections import Detections
from frcnn.core.errors import DatasetError
from frcnn.core.files import PathLike
from frcnn.data.dataset import BOX_FIELDS, FRACTIONS, Dataset, box_records
from frcnn.data.files import read_yaml, written_path
from frcnn.data.formats.coco import Id, looked_up
from frcnn.data.tables import read_pairs

RESULT = np.dtype([*BOX_FIELDS, ("score", np.float64)])
Results = NDArray[np.void]
"""An array of `RESULT` records."""
pack_result = struct.Struct("6d2qd").pack
"""One such record's bytes, from its fields in order."""

UNKNOWN = -1
"""The label or the image of a detection that the dataset has no place for."""
_MOST_NAMES_SHOWN = 10


def make_results(
    images: ArrayLike, labels: ArrayLike, scores: ArrayLike, boxes: ArrayLike, *, xywh: bool = False
) -> Results:
    results = box_records(RESULT, boxes, xywh=xywh)
    results["image"], results["label"], results["score"] = images, labels, scores
    return results


def joined(parts: Sequence[Results]) -> Results:
    # NumPy's own concatenation compares the fields of every piece, which takes far longer.
    return (
        parts[0] if len(parts) == 1 else np.frombuffer(bytearray().join(part.data for part in parts), RESULT)
    )


class Naming:
    """Finds the dataset's classes and images by what a detector or a results file calls them."""

    def __init__(
        self,
        dataset: Dataset,
        class_map: Mapping[str, str] | None = None,
        *,
        drops_unknown_images: bool = False,
    ) -> None:
        self.dataset, self.class_map = dataset, class_map or {}
        self._folded_map = {old.casefold(): new for old, new in self.class_map.items()}
        self._drops_unknown_images = drops_unknown_images
        exact = {name: label for label, name in enumerate(dataset.classes)}
        self._label_of = {
            **{name.casefold(): label for name, label in exact.items()},
            **{code: exact[name] for name, code in dataset.codes.items()},
            **exact,
        }
        self._unknown_classes: dict[str, None] = {}

    def label(self, name: Id) -> int:
        renamed = self.class_map.get(str(name), self._folded_map.get(str(name).casefold(), str(name)))
        label = self._label_of.get(renamed, self._label_of.get(renamed.casefold(), UNKNOWN))
        if label == UNKNOWN and renamed:  # a class that is mapped to nothing is left out on purpose
            self._unknown_classes[renamed] = None
        return label

    def labels(self, names: Iterable[Id]) -> Ints:
        return looked_up(self.label, names)

    def images(self, ids: Sequence[Id] | NDArray[np.str_], where: Callable[[int], str]) -> Ints:
        """The images with these ids. `where` describes the n-th entry, should it name none."""
        images = looked_up(
            lambda key: _only(self._with_id.get(str(key)) or self._with_number.get(str(key))), ids
        )
        for index in np.flatnonzero(images == UNKNOWN)[:1]:
            self._refuse(str(ids[index]), where(int(index)), several=str(ids[index]) in self._with_id)
        return images

    def image_at(self, path: str, where: str) -> int:
        """The image whose path shares the longest ending with this one, which may be another machine's."""
        matches = next(filter(None, map(self._with_ending.get, _endings(path))), None)
        matches = matches or self._with_id.get(written_path(path).stem)
        if (image := _only(matches)) == UNKNOWN:
            self._refuse(path, where, several=bool(matches))
        return image

    def finish(self, parts: Iterable[Results], source: str) -> Results:
        """Join the parts. Detections of unknown classes stay, since they can use up a protocol's places."""
        results = joined(list(parts))
        if unknown := list(self._unknown_classes):
            shown = ", ".join(unknown[:_MOST_NAMES_SHOWN]) + ", ..." * (len(unknown) > _MOST_NAMES_SHOWN)
            log.warning("%s has classes that the dataset lacks; they were not scored: %s", source, shown)
        if self._drops_unknown_images and (unknown_images := results["image"] == UNKNOWN).any():
            log.warning("%s has %d detections in images that the dataset lacks", source, unknown_images.sum())
            return results[~unknown_images]
        return results

    def _refuse(self, name: str, where: str, *, several: bool) -> None:
        if several or not self._drops_unknown_images:
            fault = "fits several of the images" if several else "is not among the images"
            raise DatasetError(f"{where}: the image {name!r} {fault} being scored; check the split")

    @cached_property
    def _with_id(self) -> dict[str, list[int]]:
        return _indices([str(sample.id)] for sample in self.dataset.samples)

    @cached_property
    def _with_number(self) -> dict[str, list[int]]:
        """Scripts and spreadsheets turn the id 000042 into 42."""
        return _indices([str(sample.id).lstrip("0") or "0"] for sample in self.dataset.samples)

    @cached_property
    def _with_ending(self) -> dict[str, list[int]]:
        return _indices(_endings(sample.path.absolute().as_posix()) for sample in self.dataset.samples)


def collect(
    naming: Naming, detections: Iterable[Detections], source: str = "the detector", *, whole: bool = True
) -> Results:
    """Gather each image's `Detections`. Those that name no file must come in the dataset's order.

    With `whole`, it is worth a warning if an image has none.
    """
    samples, parts, seen = naming.dataset.samples, [], set()
    for number, found in enumerate(detections):
        where, image = f"{source}, image {number + 1}", number
        if found.image is None and number >= len(samples):
            raise DatasetError(
                f"{source} gives detections for more than the {len(samples)} images being scored"
            )
        if found.image is not None and (number >= len(samples) or found.image != samples[number].path):
            image = naming.image_at(str(found.image), where)
        if image in seen:
            raise DatasetError(f"{where}: {found.image} has had its detections already; give them only once")
        seen |= {image} - {UNKNOWN}
        boxes = np.asarray(found.boxes, np.float64).reshape(-1, 4)
        if not (np.isfinite(boxes).all() and np.isfinite(found.scores).all()):
            raise DatasetError(f"{where} has a number that is not finite")
        if samples and samples[image].size == FRACTIONS:
            boxes = boxes / [found.width, found.height, found.width, found.height]
        parts.append(make_results(image, naming.labels(found.names), found.scores, boxes))
    if whole and (missing := len(samples) - len(seen)):
        log.warning(
            "%s leaves out %d of the %d images; their objects count as missed", source, missing, len(samples)
        )
    return naming.finish(parts, source)


def _indices(keys_of_each: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    indices = defaultdict(list)
    for index, keys in enumerate(keys_of_each):
        for key in keys:
            indices[key].append(index)
    return dict(indices)


def _only(matches: list[int] | None) -> int:
    return matches[0] if matches and len(matches) == 1 else UNKNOWN


def _endings(path: str) -> list[str]:
    parts = written_path(path).parts
    return ["/".join(parts[start:]) for start in range(len(parts))]


def read_class_map(source: Mapping[str, str] | PathLike | None) -> Mapping[str, str]:
    """New names by old, as given, or from a JSON or YAML mapping or a table of two columns."""
    if source is None or isinstance(source, Mapping):
        return source or {}
    path = Path(source)
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        loaded = read_yaml(path)
        if not isinstance(loaded, dict) or not all(isinstance(name, str) for name in loaded.values()):
            raise DatasetError(f'{path} must map each class to a new name, as in {{"airplane": "aeroplane"}}')
        return {old: "" if new in ("null", "~") else new for old, new in loaded.items()}
    if not (pairs := read_pairs(path)):
        raise DatasetError(
            f"{path} must have a class and its new name on each line, as in airplane,aeroplane"
        )
    return dict(pairs)
