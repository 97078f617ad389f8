"""Choosing the few errors that are worth a look."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from frcnn.data.objects import box_areas
from frcnn.evaluation.analysis.attribution import FALSE_KINDS, ErrorAttribution, Kind
from frcnn.evaluation.masks import has_field, has_masks
from frcnn.evaluation.matching import NO_MATCH, Overlap
from frcnn.evaluation.outcomes import Outcomes
from frcnn.structures.boxes import Flags, Floats, Ints
from frcnn.structures.shapes import Bitmap, Polygons, Shape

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
    """Where masks or rotated boxes are scored, the one that goes with `box`."""
    true_mask: Shape | None = None
    is_difficult: bool = False
    """Whether the true object is one that the protocol does not count."""
    keypoints: tuple[tuple[float, ...], ...] = ()
    """Where keypoints are scored, those that go with `box`."""
    true_keypoints: tuple[tuple[float, ...], ...] = ()


def highest_scoring(attribution: ErrorAttribution, false_positives: Flags) -> tuple[Example, ...]:
    """Those of these false positives that score highest."""
    outcomes = attribution.outcomes
    candidates = np.flatnonzero(false_positives)
    chosen = candidates[_worst(outcomes.found["score"][candidates], outcomes.found["image"][candidates])]
    errors = zip(chosen, attribution.kinds[chosen], attribution.targets[chosen], strict=True)
    return tuple(_detection(outcomes, index, FALSE_KINDS[kind], target) for index, kind, target in errors)


def loosest(attribution: ErrorAttribution, overlap: Overlap) -> tuple[Example, ...]:
    """The imprecise true positives that overlap their objects least."""
    outcomes = attribution.outcomes
    candidates = np.flatnonzero(attribution.imprecise)
    overlaps = overlap(outcomes.found, outcomes.truth)(candidates, outcomes.matches[candidates])
    chosen = candidates[_worst(-overlaps, outcomes.found["image"][candidates])]
    return tuple(_detection(outcomes, index, "loose box", outcomes.matches[index]) for index in chosen)


def largest(outcomes: Outcomes, objects: Flags) -> tuple[Example, ...]:
    """Those of these objects that are hardest to overlook."""
    truth = outcomes.truth[objects]
    chosen = truth[_worst(box_areas(truth), truth["image"])]
    return tuple(_example(outcomes, "missed", record) for record in chosen)


def _detection(outcomes: Outcomes, index: int, kind: Kind, target: int) -> Example:
    record = outcomes.found[index]
    example = _example(outcomes, kind, record)._replace(score=float(record["score"]))
    if target == NO_MATCH:
        return example
    true = _example(outcomes, kind, outcomes.truth[target])
    is_difficult = not outcomes.counted[0, target]
    return example._replace(
        true_name=true.name,
        true_box=true.box,
        true_mask=true.mask,
        is_difficult=is_difficult,
        true_keypoints=true.keypoints,
    )


def _example(outcomes: Outcomes, kind: Kind, record: np.void) -> Example:
    name = outcomes.dataset.classes[record["label"]]
    mask: Shape | None = Bitmap.of_image(record["mask"]) if has_masks(record) else None
    if has_field(outcomes.found, "corners"):
        mask = Polygons.of(record["corners"])
    points = tuple(map(tuple, record["points"].tolist())) if has_field(record, "points") else ()
    return Example(kind, name, int(record["image"]), tuple(record["box"]), mask=mask, keypoints=points)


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
