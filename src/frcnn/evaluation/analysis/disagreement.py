"""The objects and the false positives on which two detectors disagree, each at its own threshold."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from frcnn.data.dataset import make_objects
from frcnn.evaluation.analysis.attribution import ErrorAttribution, assign_blame
from frcnn.evaluation.analysis.examples import Example, largest, surest
from frcnn.evaluation.inputs import EvaluationInput
from frcnn.evaluation.masks import detected_areas, has_masks, with_masks
from frcnn.evaluation.matching import NO_MATCH, overlapping_pairs
from frcnn.evaluation.outcomes import judge
from frcnn.evaluation.overlap import Overlap
from frcnn.evaluation.rules import Protocol
from frcnn.evaluation.scores import Scores
from frcnn.structures.boxes import Flags

_SAME_PLACE_IOU = 0.5


class Alone(NamedTuple):
    """What one of two detectors does and the other does not."""

    finds: int
    found_examples: tuple[Example, ...]
    false_positives: int
    false_examples: tuple[Example, ...]


class _Side(NamedTuple):
    blame: ErrorAttribution
    threshold: float


def disagreements(
    cases: Mapping[str, EvaluationInput], scores: Mapping[str, Scores], protocol: Protocol
) -> dict[str, tuple[Alone, Alone]]:
    """For each detector after the first, what it alone does and what the first alone does."""
    headline = [protocol.metrics[protocol.headline]]
    sides = (
        _Side(assign_blame(judge(case, protocol, headline), protocol), _threshold(scores[name]))
        for name, case in cases.items()
    )
    baseline = next(sides)
    return {
        name: (_alone(side, baseline, protocol.overlap), _alone(baseline, side, protocol.overlap))
        for name, side in zip(list(cases)[1:], sides, strict=True)
    }


def _threshold(scores: Scores) -> float:
    assert scores.diagnosis is not None
    return scores.diagnosis.overall.threshold


def _alone(one: _Side, other: _Side, overlap: Overlap) -> Alone:
    finds = other.blame.unfound(other.threshold) & ~one.blame.unfound(one.threshold)
    false_positives = _unshared_false_positives(one, other, overlap)
    return Alone(
        int(finds.sum()),
        largest(one.blame, finds),
        int(false_positives.sum()),
        surest(one.blame, false_positives),
    )


def _unshared_false_positives(one: _Side, other: _Side, overlap: Overlap) -> Flags:
    """Those of `one` where `other` has no false positive of the same class."""
    is_ours, is_theirs = (
        side.blame.kept(side.threshold) & (side.blame.kinds != NO_MATCH) for side in (one, other)
    )
    ours = one.blame.outcomes.found[is_ours]
    theirs = other.blame.outcomes.found[is_theirs]
    images = len(one.blame.outcomes.dataset)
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
    found = one.blame.outcomes.found
    return is_ours & (found["sides"].min(axis=1) > 0) & (detected_areas(found) > 0)
