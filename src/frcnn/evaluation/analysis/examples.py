"""Choosing the few errors that are worth a look."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from frcnn.data.dataset import box_areas
from frcnn.evaluation.analysis.attribution import FALSE_KINDS, ErrorAttribution, Kind
from frcnn.evaluation.masks import has_masks
from frcnn.evaluation.matching import NO_MATCH, Overlap
from frcnn.structures.boxes import Flags, Floats, Ints
from frcnn.structures.shapes import Bitmap, Shape

_MAX_EXAMPLES = 12
_MAX_PER_IMAGE = 2


class Example(NamedTuple):
    kind: Kind
    name: str
    image: int
    """An index into the scored images."""
    box: tuple[float, ...]
    score: float | None = None
    true_name: str | None = None
    true_box: tuple[float, ...] | None = None
    mask: Shape | None = None
    """Where masks are scored, the one that goes with `box`."""
    true_mask: Shape | None = None


def highest_scoring(attribution: ErrorAttribution, false_positives: Flags) -> tuple[Example, ...]:
    """Those of these false positives that score highest."""
    found = attribution.outcomes.found
    candidates = np.flatnonzero(false_positives)
    chosen = candidates[_worst(found["score"][candidates], found["image"][candidates])]
    return tuple(
        _detection(attribution, index, FALSE_KINDS[attribution.kinds[index]], attribution.targets)
        for index in chosen
    )


def loosest(attribution: ErrorAttribution, true_positives: Flags, overlap: Overlap) -> tuple[Example, ...]:
    """Those of these true positives that overlap their objects least."""
    outcomes = attribution.outcomes
    candidates = np.flatnonzero(true_positives)
    overlaps = overlap(outcomes.found, outcomes.truth)(candidates, outcomes.matches[candidates])
    chosen = candidates[_worst(-overlaps, outcomes.found["image"][candidates])]
    return tuple(_detection(attribution, index, "loose box", outcomes.matches) for index in chosen)


def largest(attribution: ErrorAttribution, objects: Flags) -> tuple[Example, ...]:
    """Those of these objects that are hardest to overlook."""
    classes = attribution.outcomes.dataset.classes
    truth = attribution.outcomes.truth[objects]
    return tuple(
        _example("missed", classes[record["label"]], record)
        for record in truth[_worst(box_areas(truth), truth["image"])]
    )


def _detection(attribution: ErrorAttribution, index: int, kind: Kind, targets: Ints) -> Example:
    classes = attribution.outcomes.dataset.classes
    record = attribution.outcomes.found[index]
    example = _example(kind, classes[record["label"]], record)._replace(score=float(record["score"]))
    if targets[index] == NO_MATCH:
        return example
    target = attribution.outcomes.truth[targets[index]]
    return example._replace(
        true_name=classes[target["label"]], true_box=tuple(target["box"]), true_mask=_mask(target)
    )


def _example(kind: Kind, name: str, record: np.void) -> Example:
    return Example(kind, name, int(record["image"]), tuple(record["box"]), mask=_mask(record))


def _mask(record: np.void) -> Shape | None:
    return Bitmap.of_image(record["mask"]) if has_masks(record) else None


def _worst(badness: Floats, images: Ints) -> list[int]:
    """The worst few, without letting one image supply them all."""
    worst: list[int] = []
    taken: Counter[int] = Counter()
    for index in np.argsort(-badness, kind="stable"):
        taken[images[index]] += 1
        if taken[images[index]] <= _MAX_PER_IMAGE:
            worst.append(int(index))
        if len(worst) == _MAX_EXAMPLES:
            break
    return worst
