"""The objects and the false positives on which two detectors disagree, each at its own threshold."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from frcnn.data.dataset import make_objects
from frcnn.evaluation.analysis.attribution import ErrorAttribution, attribute_errors
from frcnn.evaluation.analysis.examples import Example, highest_scoring, largest
from frcnn.evaluation.inputs import EvaluationInput
from frcnn.evaluation.masks import detected_areas, has_masks, with_masks
from frcnn.evaluation.matching import NO_MATCH, Overlap, overlapping_pairs
from frcnn.evaluation.outcomes import match_detections
from frcnn.evaluation.rules import Protocol
from frcnn.evaluation.scores import Scores
from frcnn.structures.boxes import Flags

_SAME_PLACE_IOU = 0.5


class Exclusive(NamedTuple):
    """What one of two detectors does and the other does not."""

    finds: int
    found_examples: tuple[Example, ...]
    false_positives: int
    false_examples: tuple[Example, ...]


class _Side(NamedTuple):
    attribution: ErrorAttribution
    threshold: float


def disagreements(
    inputs_by_name: Mapping[str, EvaluationInput], scores: Mapping[str, Scores], protocol: Protocol
) -> dict[str, tuple[Exclusive, Exclusive]]:
    """For each detector after the first, what it alone does and what the first alone does."""
    headline = [protocol.metrics[protocol.headline]]
    sides = (
        _Side(
            attribute_errors(match_detections(inputs, protocol, headline), protocol), _threshold(scores[name])
        )
        for name, inputs in inputs_by_name.items()
    )
    baseline = next(sides)
    return {
        name: (_exclusive(side, baseline, protocol.overlap), _exclusive(baseline, side, protocol.overlap))
        for name, side in zip(list(inputs_by_name)[1:], sides, strict=True)
    }


def _threshold(scores: Scores) -> float:
    assert scores.diagnosis is not None
    return scores.diagnosis.overall.threshold


def _exclusive(one: _Side, other: _Side, overlap: Overlap) -> Exclusive:
    finds = other.attribution.unfound(other.threshold) & ~one.attribution.unfound(one.threshold)
    false_positives = _unshared_false_positives(one, other, overlap)
    return Exclusive(
        int(finds.sum()),
        largest(one.attribution, finds),
        int(false_positives.sum()),
        highest_scoring(one.attribution, false_positives),
    )


def _unshared_false_positives(one: _Side, other: _Side, overlap: Overlap) -> Flags:
    """Those of `one` where `other` has no false positive of the same class."""
    is_ours, is_theirs = (
        side.attribution.kept(side.threshold) & (side.attribution.kinds != NO_MATCH) for side in (one, other)
    )
    ours = one.attribution.outcomes.found[is_ours]
    theirs = other.attribution.outcomes.found[is_theirs]
    images = len(one.attribution.outcomes.dataset)
    as_objects = make_objects(theirs["box"], theirs["label"])
    if has_masks(theirs):
        as_objects = with_masks(as_objects, theirs["mask"].tolist())
    pairs = overlapping_pairs(
        ours,
        ours["label"] * images + ours["image"],
        as_objects,
        theirs["label"] * images + theirs["image"],
        np.full(len(theirs), _SAME_PLACE_IOU),
        overlap,
    )
    is_ours[np.flatnonzero(is_ours)[pairs.detection]] = False
    # An empty box or mask overlaps nothing, not even its own copy, and so would always seem to be unshared.
    found = one.attribution.outcomes.found
    return is_ours & (found["sides"].min(axis=1) > 0) & (detected_areas(found) > 0)
