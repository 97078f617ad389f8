"""How detectors differ on the same images, whether chance could explain it, and on which objects."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from frcnn.data.objects import make_objects
from frcnn.evaluation.analysis.attribution import ErrorAttribution, attribute_errors
from frcnn.evaluation.analysis.examples import Example, highest_scoring, largest
from frcnn.evaluation.analysis.intervals import ROUNDING, Estimate, difference_interval, estimate
from frcnn.evaluation.inputs import EvaluationInput
from frcnn.evaluation.masks import detected_areas, has_field, has_masks, with_masks
from frcnn.evaluation.matching import Overlap, box_iou, overlapping_pairs
from frcnn.evaluation.metric_values import RESAMPLES
from frcnn.evaluation.outcomes import match_detections, match_for_metrics
from frcnn.evaluation.protocols import Metric, Protocol
from frcnn.evaluation.rotated import with_corners
from frcnn.evaluation.scores import Scores
from frcnn.structures.boxes import Flags
from frcnn.utils.console import track

MIN_IMAGES = 5
"""Resampling fewer images than this shows too little of their spread for a verdict."""

Verdict = Literal["better", "worse", "unclear", "same", "few images", "incomplete"]
_SAME_PLACE_IOU = 0.5


class Difference(NamedTuple):
    """A figure minus the baseline's, with its 95% interval."""

    value: float
    low: float
    high: float
    verdict: Verdict


@dataclass(frozen=True)
class Comparison:
    """Detectors' scores by name, and how each differs from the first, which is the baseline.

    A figure or a class that has no objects has no difference.
    """

    scores: Mapping[str, Scores]
    differences: Mapping[str, Mapping[str, Difference]]
    """For each detector but the baseline, by figure, such as `AP50`."""
    per_class: Mapping[str, Mapping[str, Difference]]
    """The same by class, for the headline."""

    @property
    def baseline(self) -> str:
        return next(iter(self.scores))

    @property
    def letters(self) -> dict[str, str]:
        """What the tables call each detector, since its name may be a long path."""
        return {
            name: ascii_uppercase[place] if place < len(ascii_uppercase) else f"No{place + 1}"
            for place, name in enumerate(self.scores)
        }

    def classes_by_verdict(self, name: str) -> dict[Verdict, list[str]]:
        """For one detector but the baseline, the classes of each verdict, with the largest change first."""
        differences = self.per_class[name]
        ranked = sorted(differences, key=lambda class_name: -abs(differences[class_name].value))
        return {
            verdict: [class_name for class_name in ranked if differences[class_name].verdict == verdict]
            for verdict in get_args(Verdict)
        }

    def to_dict(self) -> dict[str, Any]:
        """What `frcnn evaluate --json` prints for several detectors."""

        def records(differences: Mapping[str, Difference]) -> dict[str, Any]:
            return {name: difference._asdict() for name, difference in differences.items()}

        return {
            "baseline": self.baseline,
            "resamples": RESAMPLES,
            "scores": {name: scores.to_dict() for name, scores in self.scores.items()},
            "differences": {
                name: {"summary": records(differences), "per_class": records(self.per_class[name])}
                for name, differences in self.differences.items()
            },
        }


def signed(difference: float) -> str:
    """A difference keeps its sign however small it is, so that an interval shows whether it holds 0."""
    return f"{difference:+.3f}" if abs(difference) > ROUNDING else "0.000"


def compare_detectors(
    inputs_by_name: Mapping[str, EvaluationInput],
    scores: Mapping[str, Scores],
    protocol: Protocol,
    incomplete: Collection[str],
) -> Comparison:
    """The inputs share their images and their truth. Those that are named as `incomplete` get no verdict."""
    (baseline, first), *others = inputs_by_name.items()
    before = _estimates(first, protocol)
    differences = {}
    per_class = {}
    for name, inputs in others:
        after = _estimates(inputs, protocol)
        is_fair = baseline not in incomplete and name not in incomplete
        by_figure = {
            figure: compare_estimates(before[figure], after[figure], metric, is_fair=is_fair)
            for figure, metric in protocol.metrics.items()
        }
        differences[name] = {figure: mean for figure, (mean, *_) in by_figure.items() if mean}
        by_class = zip(inputs.dataset.classes, by_figure[protocol.headline][1:], strict=True)
        per_class[name] = {class_name: difference for class_name, difference in by_class if difference}
    return Comparison(scores, differences, per_class)


def _estimates(inputs: EvaluationInput, protocol: Protocol) -> dict[str, Estimate]:
    outcomes = match_for_metrics(inputs, protocol)
    metrics = track(protocol.metrics.items(), "Resampling")
    return {name: estimate(outcomes[name], metric, protocol) for name, metric in metrics}


def compare_estimates(
    before: Estimate, after: Estimate, metric: Metric, *, is_fair: bool = True
) -> list[Difference | None]:
    """The difference of the mean, and then of each class. There is none where there are no objects."""

    def verdict(low: float, high: float, images: int) -> Verdict:
        if low == high == 0:
            return "same"
        if not is_fair:
            return "incomplete"
        if images < MIN_IMAGES:
            return "few images"
        if low <= ROUNDING and high >= -ROUNDING:
            return "unclear"
        return "better" if (low > 0) == (metric.perfect > 0) else "worse"

    columns = (after.values - before.values, *difference_interval(before, after), before.images)
    return [
        Difference(value, low, high, verdict(low, high, images)) if images else None
        for value, low, high, images in zip(*(column.tolist() for column in columns), strict=True)
    ]


class Disagreement(NamedTuple):
    """What one of two detectors does and the other does not."""

    finds: int
    found_examples: tuple[Example, ...]
    false_positives: int
    false_examples: tuple[Example, ...]


def disagreements(
    inputs_by_name: Mapping[str, EvaluationInput], scores: Mapping[str, Scores], protocol: Protocol
) -> dict[str, tuple[Disagreement, Disagreement]]:
    """For each detector after the first, what it alone does and what the first alone does."""

    def errors_of(name: str) -> ErrorAttribution:
        diagnosis = scores[name].diagnosis
        assert diagnosis is not None
        outcomes = match_detections(inputs_by_name[name], protocol, [protocol.headline_metric])
        return attribute_errors(outcomes, protocol).at(diagnosis.overall.threshold)

    def only_in(one: ErrorAttribution, other: ErrorAttribution) -> Disagreement:
        finds = other.unfound & ~one.unfound
        false = _unshared_false_positives(one, other, protocol.overlap)
        found_examples = largest(one.outcomes, finds)
        return Disagreement(int(finds.sum()), found_examples, int(false.sum()), highest_scoring(one, false))

    first, *others = inputs_by_name
    baseline = errors_of(first)
    rivals = zip(others, map(errors_of, others), strict=True)
    return {name: (only_in(errors, baseline), only_in(baseline, errors)) for name, errors in rivals}


def _unshared_false_positives(one: ErrorAttribution, other: ErrorAttribution, overlap: Overlap) -> Flags:
    """Those of `one` where `other` has no false positive of the same class."""
    is_ours = one.false_positives()
    ours = one.outcomes.found[is_ours]
    theirs = other.outcomes.found[other.false_positives()]
    images = len(one.outcomes.dataset)
    as_objects = make_objects(theirs["box"], theirs["label"])
    if has_masks(theirs):
        as_objects = with_masks(as_objects, theirs["mask"].tolist())
    if has_field(theirs, "corners"):
        as_objects = with_corners(as_objects, theirs["corners"])
    if has_field(theirs, "points"):  # OKS holds a detection against labels, and not against another
        overlap = box_iou
    our_groups, their_groups = (found["label"] * images + found["image"] for found in (ours, theirs))
    min_overlap = np.full(len(theirs), _SAME_PLACE_IOU)
    pairs = overlapping_pairs(ours, our_groups, as_objects, their_groups, min_overlap, overlap)
    is_ours[np.flatnonzero(is_ours)[pairs.detection]] = False
    # An empty box or mask overlaps nothing, not even its own copy, and so would always seem to be unshared.
    found = one.outcomes.found
    return is_ours & (found["sides"].min(axis=1) > 0) & (detected_areas(found) > 0)
