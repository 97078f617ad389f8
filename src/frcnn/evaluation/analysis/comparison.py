"""How detectors differ on the same images, and whether chance could explain it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple

from frcnn.evaluation.analysis.intervals import ROUNDING, Estimate, difference_interval, estimate
from frcnn.evaluation.inputs import EvaluationInput
from frcnn.evaluation.metric_values import RESAMPLES
from frcnn.evaluation.outcomes import match_for_metrics
from frcnn.evaluation.rules import Metric, Protocol
from frcnn.evaluation.scores import Scores
from frcnn.utils.console import track

MIN_IMAGES = 5
"""Resampling fewer images than this shows too little of their spread for a verdict."""

Verdict = Literal["better", "worse", "unclear", "same", "few images", "incomplete"]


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
