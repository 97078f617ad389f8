"""A whole dataset's detections as one array, and the naming of their images and classes."""

import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from frcnn.data.class_names import common_spelling
from frcnn.data.dataset import FRACTIONS, Dataset
from frcnn.data.detections import Detections
from frcnn.data.files import folded, read_lines, unescaped
from frcnn.data.formats.coco import Id, look_up_indices
from frcnn.data.images import inspect_image
from frcnn.data.objects import BOX_FIELDS, box_records
from frcnn.evaluation.image_index import ImageIndex
from frcnn.evaluation.keypoints import with_keypoints
from frcnn.evaluation.masks import has_field, has_masks, with_masks
from frcnn.evaluation.rotated import with_corners
from frcnn.structures.boxes import Floats, Ints, Size
from frcnn.structures.instances import Instances, without_duplicates
from frcnn.structures.keypoints import Skeleton
from frcnn.utils.console import log
from frcnn.utils.errors import DatasetError

RESULT = np.dtype([*BOX_FIELDS, ("score", np.float64)])
Results = NDArray[np.void]
"""An array of `RESULT` records."""
pack_result = struct.Struct("6d2qd").pack
"""One such record's bytes, from its fields in order."""

UNKNOWN = -1
"""The label or the image of a detection that the dataset has no place for."""
_MAX_NAMES_SHOWN = 10


def make_results(
    images: ArrayLike, labels: ArrayLike, scores: ArrayLike, boxes: ArrayLike, *, xywh: bool = False
) -> Results:
    results = box_records(RESULT, boxes, xywh=xywh)
    results["image"] = images
    results["label"] = labels
    results["score"] = scores
    return results


def scores_or_one(scores: Floats, source: Path, remedy: str = "") -> Floats:
    """NaN stands for a detection that came without a score."""
    if count := np.isnan(scores).sum():
        log.warning(
            "%d of the %d detections in %s have no scores, so each got 1 and AP means little%s",
            count,
            len(scores),
            source,
            remedy and f"; {remedy}",
        )
    return np.nan_to_num(scores, nan=1)


def warn_of_skipped(first: str, count: int, kept: int) -> None:
    """A row without a whole box costs only itself, unless no row has one."""
    if not kept:
        raise DatasetError(f"{first} has no class and box of four numbers, and nor has any other row")
    log.warning("%s lacks a class or a whole box; %d such row(s) were left out", first, count)


def joined(parts: Sequence[Results]) -> Results:
    if len(parts) == 1:
        return parts[0]
    if parts and parts[0].dtype != RESULT:
        return np.concatenate(parts, dtype=parts[0].dtype)
    # NumPy's own concatenation compares the fields of every piece, which takes far longer.
    return np.frombuffer(bytearray().join(part.data for part in parts), RESULT)


def image_scales(dataset: Dataset) -> Floats:
    """The [N, 4] factors that turn corners, as fractions of each image, into the truth's units."""
    sizes = [s.size if s.size and min(s.size) > 0 else inspect_image(s.path).size for s in dataset.samples]
    return np.tile(np.array(sizes, float).reshape(-1, 2), 2)


class NameResolver:
    """Finds the dataset's classes and images by what a detector or a results file calls them."""

    def __init__(
        self,
        dataset: Dataset,
        class_map: Mapping[str, str] | None = None,
        *,
        drops_unknown_images: bool = False,
        scored: Collection[int] | None = None,
        extras: Collection[str] = (),
    ) -> None:
        """`scored` gives the places of the images that will be scored, if not all will.

        `extras` names the fields that the results must have beside their boxes, such as `mask`.
        """
        self.extras = extras
        self.wants_masks = "mask" in extras
        self.scored = range(len(dataset)) if scored is None else scored
        self.dataset = dataset
        self.class_map = class_map or {}
        self._key_of = {old.casefold(): old for old in self.class_map}
        self._source_classes: set[str] = set()
        self.index = ImageIndex(dataset.samples)
        self._drops_unknown_images = drops_unknown_images
        exact = dataset.label_of
        self._label_of = {
            **{common_spelling(folded(name)): label for name, label in exact.items()},
            **{folded(name): label for name, label in exact.items()},
            **{code: exact[name] for name, code in dataset.codes.items()},
            **exact,
        }
        self._unknown_classes: dict[str, None] = {}
        self._names_by_label: dict[int, set[str]] = defaultdict(set)
        self._warnings: dict[str, str] = {}

    @property
    def unknown_classes(self) -> tuple[str, ...]:
        """The source's classes that the dataset lacks, of those that were asked for so far."""
        return tuple(self._unknown_classes)

    @cached_property
    def skeleton(self) -> Skeleton:
        """That of a dataset whose keypoints are wanted."""
        assert self.dataset.skeleton is not None
        return self.dataset.skeleton

    def expect(self, names: Iterable[Id]) -> None:
        """Learn which classes the source has, so that the class map can tell its `Cat` from its `cat`."""
        if self.class_map:
            self._source_classes.update(map(str, names))

    def label(self, name: Id) -> int:
        renamed = self._renamed(str(name))
        spellings = (renamed, folded(renamed), common_spelling(folded(renamed)))
        label = next((self._label_of[one] for one in spellings if one in self._label_of), UNKNOWN)
        if label == UNKNOWN and renamed:  # a class that is mapped to nothing is left out on purpose
            self._unknown_classes[renamed] = None
        if self.class_map and label != UNKNOWN:
            self._names_by_label[label].add(str(name))
        return label

    def labels(self, names: Collection[Id]) -> Ints:
        self.expect(names)
        return look_up_indices(self.label, names)

    def images(self, keys: Collection[Id], where: Callable[[int], str]) -> Ints:
        """The images with these ids, or else with these stems. `where` describes the n-th entry."""
        distinct = {key: unescaped(str(key)) for key in dict.fromkeys(keys)}
        by_id = {key: _only(self.index.with_id(text)) for key, text in distinct.items()}
        by_stem = {key: _only(self.index.with_stem(text)) for key, text in distinct.items()}
        unknown_ids, unknown_stems = (list(found.values()).count(UNKNOWN) for found in (by_id, by_stem))
        # One interpretation must serve for all: a number may be one image's id and another's stem.
        chosen = by_stem if unknown_stems < unknown_ids else by_id
        disputed = [key for key in distinct if UNKNOWN != by_id[key] != by_stem[key] != UNKNOWN]
        if disputed and unknown_stems <= unknown_ids:
            key = disputed[0]
            taken = "ids" if chosen is by_id else "stems"
            with_id, with_stem = (self.dataset.samples[found[key]].path.name for found in (by_id, by_stem))
            self._warnings["stems"] = (
                f"calls an image {key}, which is the id of {with_id} and the stem of {with_stem}; such names "
                f"were taken for {taken}. Ultralytics writes stems, so give each of its results a file_name, "
                "or score them against the YOLO dataset"
            )
        images = look_up_indices(chosen.__getitem__, keys)
        if (images == UNKNOWN).any():
            key = next(key for key in distinct if chosen[key] == UNKNOWN)
            matches = self.index.with_id(distinct[key]) or self.index.with_stem(distinct[key])
            self._refuse(str(key), where(int(images.argmin())), several=len(matches) > 1)
        return images

    def image_at(self, path: str, where: str) -> int:
        """The image whose path shares the longest ending with this one, which may be another machine's."""
        return self._one_of(self.index.at(path), path, where)

    def image_of_file(self, path: Path) -> int:
        """The image after which a file of detections is named. An empty file needs none."""
        matches = self.index.named_like(path)
        return self._one_of(matches, path.stem, str(path)) if matches or read_lines(path) else UNKNOWN

    def finish(self, parts: Iterable[Results], source: str) -> Results:
        """Join the parts. Detections of unknown classes stay, since they can use up a protocol's places."""
        results = joined([part for part in parts if len(part)])  # an empty one may lack the others' fields
        if self.wants_masks and not has_masks(results):
            if len(results):
                raise DatasetError(
                    f"{source} holds no masks; give COCO's JSON results or polygons, or score the boxes"
                )
            results = with_masks(results, [])
        if "corners" in self.extras and not has_field(results, "corners"):
            if len(results):
                raise DatasetError(f"{source} holds no rotated boxes; score its boxes with --iou-type bbox")
            results = with_corners(results, np.zeros(0))
        if "points" in self.extras and not has_field(results, "points"):
            if len(results):
                raise DatasetError(f"{source} holds no keypoints; score its boxes with --iou-type bbox")
            results = with_keypoints(results, np.zeros((0, len(self.skeleton.names), 3)))
        if merged := [label for label, names in self._names_by_label.items() if len(names) > 1]:
            results = _without_duplicates(results, merged)
        for warning in self._warnings.values():
            log.warning("%s %s", source, warning)
        if unknown := self.unknown_classes:
            shown = ", ".join(unknown[:_MAX_NAMES_SHOWN]) + ", ..." * (len(unknown) > _MAX_NAMES_SHOWN)
            log.warning(
                "%s has classes that the dataset lacks; they were not scored: %s. "
                "If the dataset calls them otherwise, rename them with --class-map",
                source,
                shown,
            )
        if self._drops_unknown_images and (unknown_images := results["image"] == UNKNOWN).any():
            log.warning("%s has %d detections in images that the dataset lacks", source, unknown_images.sum())
            return results[~unknown_images]
        return results

    def _renamed(self, name: str) -> str:
        """Letter case does not matter to the class map, unless it tells two classes apart."""
        key = name if name in self.class_map else self._key_of.get(name.casefold())
        if key is None or (key != name and key in self._source_classes):
            return name
        if key != name and name in self.dataset.classes:
            self._warnings[name] = (
                f"has the class {name!r}, as the dataset does; the map's {key!r} was not applied to it"
            )
            return name
        return self.class_map[key]

    def _one_of(self, matches: list[int], name: str, where: str) -> int:
        if len(matches) != 1:
            self._refuse(name, where, several=bool(matches))
        return _only(matches)

    def _refuse(self, name: str, where: str, *, several: bool) -> None:
        if several or not self._drops_unknown_images:
            fault = "fits several of the images" if several else "is not among the images"
            raise DatasetError(f"{where}: the image {name!r} {fault} being scored; check the split")


def _without_duplicates(results: Results, labels: Sequence[int]) -> Results:
    """NMS in classes that a map has merged, since a detector may give one object under each of them."""
    rows = np.flatnonzero(np.isin(results["label"], labels))
    merged = results[rows]
    groups = merged["image"] * (max(labels) + 1) + merged["label"]
    corners = merged["corners"] if has_field(merged, "corners") else None
    found = Instances(merged["box"], merged["score"], groups, corners=corners)
    survivors = rows[without_duplicates(found, by_class=True)]
    return np.delete(results, np.setdiff1d(rows, survivors))


def collect(
    resolver: NameResolver,
    detections: Iterable[Detections],
    source: str = "the detector",
    *,
    whole: bool = True,
) -> Results:
    """Gather each image's `Detections`. Those that name no file must come in the dataset's order.

    With `whole`, it is worth a warning if an image has none.
    """
    samples = resolver.dataset.samples
    parts = []
    seen = set()
    for number, found in enumerate(detections):
        where = f"{source}, image {number + 1}"
        image = number
        if not isinstance(found, Detections):
            raise DatasetError(
                f"{where} is a {type(found).__name__}, not Detections; for several detectors use "
                "frcnn.compare, and for arrays frcnn.evaluate_arrays"
            )
        if found.image is None and number >= len(samples):
            raise DatasetError(
                f"{source} gives detections for more than the {len(samples)} images being scored"
            )
        if found.image is not None and (number >= len(samples) or found.image != samples[number].path):
            if not (len(found) or resolver.index.at(str(found.image))):
                continue  # nothing was found in an image that is not scored
            image = resolver.image_at(str(found.image), where)
        if image in seen:
            raise DatasetError(f"{where}: {found.image} has had its detections already; give them only once")
        seen |= {image} - {UNKNOWN}
        boxes = np.asarray(found.boxes, np.float64).reshape(-1, 4)
        if not (np.isfinite(boxes).all() and np.isfinite(found.scores).all()):
            raise DatasetError(f"{where} has a number that is not finite")
        if samples and samples[image].size == FRACTIONS:
            boxes = boxes / [found.width, found.height, found.width, found.height]
        resolver.expect(found.classes)
        part = make_results(image, resolver.labels(found.names), found.scores, boxes)
        if "corners" in resolver.extras:
            part = with_corners(part, _checked(found, found.corners, "rotated boxes", where))
        if "points" in resolver.extras:
            part = with_keypoints(part, _keypoints_of(found, resolver.skeleton, where))
        if resolver.wants_masks:
            part = _with_masks_of(found, part, samples[image].size, where)
        parts.append(part)
    if whole and (missing := len(set(resolver.scored) - seen)):
        count = len(resolver.scored)
        log.warning(
            "%s leaves out %d of the %d images; their objects count as missed", source, missing, count
        )
    return resolver.finish(parts, source)


def _checked(found: Detections, points: Floats | None, what: str, where: str) -> Floats:
    if not len(found):
        return np.zeros(0)
    if points is None:
        raise DatasetError(f"{where} has detections without {what}; score its boxes with --iou-type bbox")
    if not np.isfinite(points).all():
        raise DatasetError(f"{where} has a number that is not finite")
    return points


def _keypoints_of(found: Detections, skeleton: Skeleton, where: str) -> Floats:
    """In the truth's order. Points go by their names where those agree, and otherwise by their places."""
    count = len(skeleton.names)
    points = _checked(found, found.keypoints, "keypoints", where)
    if len(found) and points.shape[1:] != (count, 3):
        raise DatasetError(
            f"{where} has {points.shape[1]} keypoints to an object, but the labels have {count}"
        )
    if len(found) and found.skeleton and set(found.skeleton.names) == set(skeleton.names):
        return skeleton.arranged(points, found.skeleton.names)
    return points.reshape(-1, count, 3)


def _with_masks_of(found: Detections, results: Results, true_size: Size | None, where: str) -> Results:
    size = Size(found.width, found.height)
    shapes = list(filter(None, found.shapes or ()))
    if len(shapes) < len(found):
        raise DatasetError(f"{where} has detections without masks; detect with --masks, or score the boxes")
    if shapes and true_size not in (None, size) and results["image"][0] != UNKNOWN:
        raise DatasetError(f"{where} has masks of {size.width}x{size.height} pixels, unlike its labels")
    return with_masks(results, [shape.encoded(size) for shape in shapes])


def _only(matches: list[int]) -> int:
    return matches[0] if len(matches) == 1 else UNKNOWN


@dataclass(frozen=True)
class DetectorResults:
    name: str
    results: Results
    unknown_classes: tuple[str, ...] = ()
    """The detector's classes that the dataset lacks."""
    model_classes: frozenset[str] | None = None
    """The dataset's classes that a model has. Stored detections do not say which their detector had."""
    options: tuple[str, ...] = ()
    """The flags that a model was loaded with."""

    @property
    def is_model(self) -> bool:
        return self.model_classes is not None

    def lacking(self, objects: Mapping[str, int]) -> list[str]:
        """The classes that it cannot find, or never names. `objects` counts all the dataset's, in order."""
        if self.model_classes is not None:
            return [name for name, count in objects.items() if count and name not in self.model_classes]
        named = set(np.unique(self.results["label"]).tolist())
        return [name for label, (name, count) in enumerate(objects.items()) if count and label not in named]

    def narrowed(self, images: Ints) -> Self:
        """With only the results for these images, which are in rising order and are numbered anew."""
        results = self.results[np.isin(self.results["image"], images)]
        results["image"] = np.searchsorted(images, results["image"])
        return replace(self, results=results)
