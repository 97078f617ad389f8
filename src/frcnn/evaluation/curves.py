"""From ranked outcomes to each class's curve, and to the thresholds that are read from it."""

from dataclasses import dataclass
from decimal import ROUND_FLOOR, Context
from typing import NamedTuple

import numpy as np

from frcnn.evaluation.outcomes import Outcomes
from frcnn.structures.boxes import Floats, Ints

_SIGNIFICANT_DIGITS = range(3, 18)


class OperatingPoint(NamedTuple):
    """What comes of keeping the detections that score `threshold` or more."""

    threshold: float
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True, eq=False)
class Curve:
    """One class's detections, best first, with how many are right down to each."""

    scores: Floats
    right: Ints
    objects: int
    images: int

    @property
    def precision(self) -> Floats:
        return self.right / np.arange(1, len(self.right) + 1)

    @property
    def recall(self) -> Floats:
        return self.right / max(self.objects, 1)

    @property
    def miss_rate(self) -> Floats:
        return 1 - self.recall

    @property
    def false_positives_per_image(self) -> Floats:
        return (np.arange(1, len(self.right) + 1) - self.right) / self.images

    def at(self, threshold: float) -> OperatingPoint:
        kept = int((self.scores >= threshold).sum())
        right = int(self.right[kept - 1]) if kept else 0
        f1 = 2 * right / max(kept + self.objects, 1)
        return OperatingPoint(threshold, right / max(kept, 1), right / max(self.objects, 1), f1)

    def best(self) -> OperatingPoint:
        """The point of highest F1."""
        ends = np.flatnonzero(np.diff(self.scores, append=-np.inf))  # no threshold parts equal scores
        f1 = self.right[ends] / (ends + 1 + self.objects)
        return self.at(float(self.scores[ends[f1.argmax()]]) if len(ends) else 1)


def class_curves(outcomes: Outcomes) -> dict[str, Curve]:
    """The curves of the first area range at the first threshold."""
    classes = outcomes.dataset.classes
    kept = outcomes.judged
    scores = outcomes.found["score"][kept]
    hits = outcomes.hits[kept]
    starts = np.searchsorted(outcomes.found["label"][kept], np.arange(len(classes) + 1))
    objects = np.bincount(outcomes.truth["label"][outcomes.counted[0]], minlength=len(classes)).tolist()
    return {
        name: Curve(scores[start:end], hits[start:end].cumsum(), count, len(outcomes.dataset))
        for name, start, end, count in zip(classes, starts, starts[1:], objects, strict=False)
    }


def best_threshold(curve: Curve) -> float | None:
    """The threshold of highest F1, rounded down, but never as far as the next detection's score.

    Print it whole, with `str`. It keeps the same detections whether it is compared in float64 or in float32.
    """
    best = curve.best()
    if not best.f1:
        return None
    highest_dropped = curve.scores[curve.scores < best.threshold].max(initial=-np.inf)
    for digits in _SIGNIFICANT_DIGITS:
        rounded = rounded_down(best.threshold, digits)
        if np.float32(rounded) > np.float32(highest_dropped):
            return rounded
    return best.threshold  # the two scores are one in float32


def rounded_down(score: float, digits: int = _SIGNIFICANT_DIGITS[0]) -> float:
    """A short form of a score that, used as a threshold, still keeps its detection."""
    return float(Context(digits, ROUND_FLOOR).create_decimal(str(score)))
