"""Why a score is what it is: the errors by kind and size, what each kind costs, and how sure the score is."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from frcnn.data.dataset import FRACTIONS
from frcnn.evaluation.analysis.attribution import (
    FALSE_KINDS,
    KINDS,
    ErrorAttribution,
    Kind,
    attribute_errors,
    error_costs,
)
from frcnn.evaluation.analysis.examples import Example, highest_scoring, largest, loosest
from frcnn.evaluation.analysis.intervals import estimate, interval
from frcnn.evaluation.curves import Curve, OperatingPoint, best_threshold
from frcnn.evaluation.inputs import EvaluationInput
from frcnn.evaluation.metric_values import read_metric
from frcnn.evaluation.outcomes import Outcomes, match_detections
from frcnn.evaluation.protocols import Protocol
from frcnn.structures.boxes import SIZES


class Errors(NamedTuple):
    number: int
    """How many there are at the diagnosis's score threshold."""
    cost: float
    """Their share of the gap between the headline and a perfect one. Detections of every score count."""


class SizeScore(NamedTuple):
    objects: int
    score: float


@dataclass(frozen=True)
class Diagnosis:
    iou: float
    """The overlap that makes a detection right here: the lowest that the headline uses."""
    score: float
    """The headline at that overlap."""
    detections: int
    """How many detections the protocol counts, of any score."""
    overall: OperatingPoint
    """All classes together, at the chosen score threshold or else the one with the best F1."""
    interval: tuple[float, float]
    """The 95% interval for the headline's mean over sets of this many images."""
    errors: Mapping[Kind, Errors]
    """The costliest first. The costs add up to the whole gap."""
    imprecise: Errors
    """True positives that fail a stricter IoU of the headline. They count in the cost of loose boxes."""
    at_any_score: Mapping[Kind, int]
    """How many errors there are when every detection is kept."""
    found_below: int
    """How many of the objects that are missed at the threshold have a right detection under it."""
    by_class: Mapping[Kind, Mapping[str, int]]
    """The errors at the threshold, by the detection's class or else the missed object's."""
    confusion: Mapping[tuple[str | None, str | None], int]
    """Counts by true and by detected class at the threshold.

    Two different names are a wrong class, and no detected class is a miss. Every other false positive has no
    true class, and `by_class` tells those apart.
    """
    by_size: Mapping[str, SizeScore]
    """The headline for each of COCO's sizes that has objects."""
    examples: Mapping[Kind, tuple[Example, ...]]
    """The worst of each kind at the threshold, or under it if no false positive of the kind reaches it."""
    imprecise_examples: tuple[Example, ...]
    """The loosest true positives, chosen likewise."""
    false_positives: tuple[Example, ...]
    """Those with the highest scores, of any kind."""

    @property
    def misses(self) -> tuple[Example, ...]:
        """The largest objects that are missed at the threshold."""
        return self.examples["missed"]


def diagnose(inputs: EvaluationInput, protocol: Protocol, threshold: float | None = None) -> Diagnosis:
    headline = protocol.headline_metric
    in_pixels = all(sample.size != FRACTIONS for sample in inputs.dataset.samples)
    sized = {size: replace(headline, areas=areas) for size, areas in SIZES.items() if in_pixels}
    outcomes = match_detections(inputs, protocol, [headline, *sized.values()])
    by_size = {size: read_metric(outcomes, metric, protocol) for size, metric in sized.items()}
    attribution = attribute_errors(outcomes, protocol)
    overall = _overall(outcomes, threshold)
    kept = attribution.at(overall.threshold)
    by_class = _by_class(kept)

    lenient = replace(headline, iou=outcomes.thresholds[0])
    score = read_metric(outcomes, lenient, protocol).mean
    costs = error_costs(attribution, lenient, protocol)
    strictness = float(np.nan_to_num(score - read_metric(outcomes, headline, protocol).mean))
    costs["loose box"] += strictness
    costliest_first = sorted(KINDS, key=lambda kind: -costs[kind])
    low, high = interval(estimate(outcomes, headline, protocol))
    examples = {
        kind: highest_scoring(kept, kept.false_positives(kind))
        or highest_scoring(attribution, attribution.false_positives(kind))
        for kind in FALSE_KINDS
    }
    examples["missed"] = largest(outcomes, kept.missed)
    return Diagnosis(
        iou=outcomes.thresholds[0],
        score=score,
        detections=int(outcomes.judged.sum()),
        overall=overall,
        interval=(float(low[0]), float(high[0])),
        errors={kind: Errors(by_class[kind].total(), costs[kind]) for kind in costliest_first},
        imprecise=Errors(int(kept.imprecise.sum()), strictness),
        at_any_score={kind: counts.total() for kind, counts in _by_class(attribution).items()},
        found_below=int((kept.missed & ~attribution.unfound).sum()),
        by_class=by_class,
        confusion=_confusion(kept),
        by_size={
            size: SizeScore(int(values.objects.sum()), values.mean)
            for size, values in by_size.items()
            if values.objects.any()
        },
        examples=examples,
        imprecise_examples=loosest(kept, protocol.overlap) or loosest(attribution, protocol.overlap),
        false_positives=highest_scoring(attribution, attribution.false_positives()),
    )


def _overall(outcomes: Outcomes, threshold: float | None) -> OperatingPoint:
    order = np.flatnonzero(outcomes.judged)
    order = order[np.argsort(-outcomes.found["score"][order], kind="stable")]
    right = outcomes.hits[order].cumsum()
    objects = int(outcomes.counted[0].sum())
    pooled = Curve(outcomes.found["score"][order], right, objects, len(outcomes.dataset))
    if threshold is None:
        threshold = best_threshold(pooled)
    # Where nothing is right, no threshold is better than another, and all is kept.
    return pooled.at(float(pooled.scores.min(initial=0)) if threshold is None else threshold)


def _by_class(attribution: ErrorAttribution) -> dict[Kind, Counter[str]]:
    outcomes = attribution.outcomes
    labels = {kind: outcomes.found["label"][attribution.false_positives(kind)] for kind in FALSE_KINDS}
    labels["missed"] = outcomes.truth["label"][attribution.missed]
    return {kind: Counter(map(outcomes.dataset.classes.__getitem__, labels[kind].tolist())) for kind in KINDS}


def _confusion(attribution: ErrorAttribution) -> dict[tuple[str | None, str | None], int]:
    outcomes = attribution.outcomes
    mistaken = attribution.false_positives("wrong class")
    true = np.where(outcomes.hits, outcomes.found["label"], -1)
    true[mistaken] = outcomes.truth["label"][attribution.targets[mistaken]]
    shown = attribution.kept & outcomes.judged
    cells = Counter(zip(true[shown].tolist(), outcomes.found["label"][shown].tolist(), strict=True))
    cells.update((label, -1) for label in outcomes.truth["label"][attribution.missed].tolist())
    names = (*outcomes.dataset.classes, None)
    return {(names[row], names[column]): count for (row, column), count in cells.items()}
