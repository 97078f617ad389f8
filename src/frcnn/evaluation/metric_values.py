"""Reading a metric from the outcomes: on all the images for its figure, and on halves for its interval."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from frcnn.evaluation.outcomes import FALSE_POSITIVE, TRUE_POSITIVE, Outcomes
from frcnn.evaluation.protocols import Metric, Protocol
from frcnn.structures.boxes import Flags, Floats, Ints, ratio

RESAMPLES = 200
"""How many halves are read."""


class MetricValues(NamedTuple):
    """One metric's figures. They are NaN where there are no objects."""

    mean: float
    per_class: Floats
    weights: Floats
    """Each class's say in the mean."""
    objects: Floats
    images: Floats
    """How many images hold an object of each class."""
    miss_rates: Floats
    """[classes, points], for a miss rate."""


def read_metric(outcomes: Outcomes, metric: Metric, protocol: Protocol) -> MetricValues:
    return MetricReader(outcomes, metric, protocol).read()


class MetricReader:
    """Does once all that does not depend on which images count.

    The curves of T thresholds and C classes lie end to end, and are read as if they were T * C classes.
    """

    def __init__(self, outcomes: Outcomes, metric: Metric, protocol: Protocol) -> None:
        self._kind = metric.kind
        self._protocol = protocol
        size = outcomes.ranges.index(metric.areas)
        steps = [outcomes.thresholds.index(threshold) for threshold in protocol.thresholds_of(metric)]
        self._steps = len(steps)
        self._classes = len(outcomes.dataset.classes)
        self._labels = outcomes.truth["label"][outcomes.counted[size]]
        self._holders = outcomes.truth["image"][outcomes.counted[size]]
        self._image_count = len(outcomes.dataset)
        # Each class's images, once each.
        pairs = np.unique(self._labels * self._image_count + self._holders)
        self._pair_labels, self._pair_images = np.divmod(pairs, self._image_count)

        states = outcomes.states[size, steps]  # [T, D]
        within_limit = outcomes.places < metric.limit
        is_hit = (states == TRUE_POSITIVE) & within_limit
        images = outcomes.found["image"]
        hits = np.flatnonzero(is_hit)
        step, detection = np.divmod(hits, len(images))
        label = outcomes.found["label"][detection]
        self._curves = step * self._classes + label
        self._hit_images = images[detection]
        if metric.kind == "recall":
            return
        first = outcomes.class_starts[label]
        curve_starts = step * len(images) + first
        is_false = (states == FALSE_POSITIVE) & within_limit
        # Most detections are false at every threshold, and those are summed only once.
        always_false = is_false.all(axis=0)
        self._right = _RangeSums(is_hit, images, curve_starts, hits + 1)
        self._always_wrong = _RangeSums(always_false, images, first, detection)
        self._sometimes_wrong = _RangeSums(is_false & ~always_false, images, curve_starts, hits)

    def read_halves(self) -> Iterator[tuple[MetricValues, MetricValues]]:
        """The figures of both halves of random splits, which depend only on the number of images."""
        rng = np.random.default_rng(0)
        for _ in range(RESAMPLES // 2):
            is_first = rng.permutation(self._image_count) % 2 == 0
            yield self.read(is_first), self.read(~is_first)

    def read(self, chosen: Flags | None = None) -> MetricValues:
        """The figures of the chosen images, or of all."""
        counts = np.ones(self._image_count) if chosen is None else chosen.astype(float)
        objects = np.bincount(self._labels, counts[self._holders], self._classes).astype(float)
        to_find = np.tile(objects, self._steps)
        gains = counts[self._hit_images]
        points = self._protocol.points
        rates: Floats = np.zeros((self._classes, 0))
        if self._kind == "recall":
            values = ratio(np.bincount(self._curves, gains, len(to_find)).astype(float), to_find)
        else:
            wrong = self._always_wrong(counts) + self._sometimes_wrong(counts)
            tally = CumulativeCounts(self._curves, gains, self._right(counts), wrong)
            if self._kind == "precision":
                values = average_precision(tally, to_find, points)
            else:
                assert points is not None
                rates = miss_rates(tally, to_find, max(counts.sum(), 1), points)
                with np.errstate(divide="ignore"):
                    values = np.exp(np.log(rates).mean(axis=1))
        per_class = values.reshape(self._steps, self._classes).mean(axis=0)
        images = np.bincount(self._pair_labels, counts[self._pair_images], self._classes).astype(float)
        weights = images if self._protocol.weighs_by_images else (objects > 0).astype(float)
        mean = float(np.average(per_class, weights=weights)) if weights.any() else np.nan
        per_class = np.where(objects > 0, per_class, np.nan)
        return MetricValues(mean, per_class, weights, objects, images, rates[: self._classes])


class _RangeSums:
    """How many of the marked detections lie in each range, when each counts as often as its image."""

    def __init__(self, marked: Flags, images: Ints, starts: Ints, stops: Ints) -> None:
        places = np.flatnonzero(marked)
        self._images = images[places % len(images)]
        self._starts = np.searchsorted(places, starts)
        self._stops = np.searchsorted(places, stops)

    def __call__(self, counts: Floats) -> Floats:
        totals = np.zeros(len(self._images) + 1)
        np.cumsum(counts.take(self._images), out=totals[1:])
        return totals.take(self._stops) - totals.take(self._starts)


class CumulativeCounts(NamedTuple):
    """Every class's curve at its hits. Precision peaks and the miss rate falls only there."""

    labels: Ints
    gains: Floats
    right: Floats
    wrong: Floats


def average_precision(counts: CumulativeCounts, objects: Floats, points: tuple[float, ...] | None) -> Floats:
    """Each class's AP, read at these recalls or else as the whole area under the curve."""
    precision = ratio(counts.right, counts.right + counts.wrong)
    if points is not None:
        reached = np.searchsorted(points, ratio(counts.right, objects[counts.labels]), "right") - 1
        peaks = np.zeros(len(objects) * len(points))
        np.maximum.at(peaks, counts.labels * len(points) + reached, precision)
        return np.maximum.accumulate(peaks.reshape(-1, len(points))[:, ::-1], axis=1).mean(axis=1)
    # Ranks stand in for precisions, so that an offset for each class restarts the running maximum exactly.
    values, ranks = np.unique(precision, return_inverse=True)
    offsets = counts.labels * len(values)
    envelope = values[np.maximum.accumulate((ranks - offsets)[::-1])[::-1] + offsets]
    return ratio(np.bincount(counts.labels, counts.gains * envelope, len(objects)).astype(float), objects)


def miss_rates(counts: CumulativeCounts, objects: Floats, images: float, points: tuple[float, ...]) -> Floats:
    """The [classes, points] miss rates at these numbers of false positives per image."""
    found = np.zeros((len(objects), len(points) + 1))
    np.add.at(found, (counts.labels, np.searchsorted(points, counts.wrong / images)), counts.gains)
    return 1 - ratio(found.cumsum(axis=1)[:, :-1], objects[:, None])
