"""95% intervals for a figure, and for the difference between two detectors' figures.

An interval is meant to hold the figure's mean over all the sets of this many images that could have been
drawn. Its width comes from splitting the images at random and seeing how far the two halves disagree.
A bootstrap's percentiles will not do: a draw holds only two thirds of the images, and AP rises as objects get
fewer, so they lie above the figure itself. `benchmarks/intervals.py` measures how often the intervals hold.

Every array here has a last axis of 1 + classes: the mean over the classes, and then each class.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # whose parts load on first use

from frcnn.evaluation.metric_values import MetricReader, MetricValues
from frcnn.evaluation.outcomes import Outcomes
from frcnn.evaluation.protocols import Metric, Protocol
from frcnn.structures.boxes import Floats, Ints, ratio

ROUNDING = 1e-12
"""Two equal figures that were summed in different ways differ by less."""


@dataclass(frozen=True)
class Estimate:
    """A metric's figures, and what is known of their sampling error."""

    values: Floats
    deviations: Floats
    """For each split of the images, a draw of the error. Two detectors' draws are paired row by row."""
    images: Ints
    """How many images hold a counted object."""
    degrees_of_freedom: Floats
    error_cost: Floats
    """What one more error would typically cost, which is half of what losing one object does."""

    @property
    def variances(self) -> Floats:
        return np.square(self.deviations).mean(axis=0)


def estimate(outcomes: Outcomes, metric: Metric, protocol: Protocol) -> Estimate:
    reader = MetricReader(outcomes, metric, protocol)
    whole = reader.read()
    deviations = np.array([_deviations(whole, *halves, protocol) for halves in reader.read_halves()])
    images = len(np.unique(outcomes.truth["image"][outcomes.counted[outcomes.ranges.index(metric.areas)]]))

    # A few rare classes can make most of the mean's variance, which is then as unsure as theirs (Welch).
    per_object = ratio(np.sign(whole.objects), whole.objects)
    parts = _shares(whole) ** 2 * per_object
    by_class = np.maximum(whole.images - 1, 1)
    overall = parts.sum() ** 2 / (parts**2 / by_class).sum() if images else 1
    from_images = np.append(min(overall, max(images - 1, 1)), by_class)
    return Estimate(
        np.append(whole.mean, whole.per_class),
        deviations,
        np.append(images, whole.images).astype(int),
        degrees_of_freedom=1 / (1 / from_images + 1 / len(deviations)),
        error_cost=np.append(parts.sum(), per_object) / 2,
    )


def _shares(values: MetricValues) -> Floats:
    return values.weights / max(values.weights.sum(), 1)


def _deviations(whole: MetricValues, first: MetricValues, second: MetricValues, protocol: Protocol) -> Floats:
    """One draw of the error. Each class is taken alone, so that it never drops out of the mean."""
    # Halves with a and b of a class's images differ by 1/a + 1/b times the variance of one image, and the
    # whole varies by 1/(a + b) times that. The splits that leave a half empty tell nothing.
    fraction = ratio(first.images, whole.images)
    chance_of_both = 1 - 0.5 ** np.maximum(whole.images - 1, 0)
    scale = np.sqrt(ratio(fraction * (1 - fraction), chance_of_both))
    by_class = scale * np.nan_to_num(first.per_class - second.per_class)

    # A class in one image cannot be split, so its distance from the mean stands for its error. The same term
    # is the error of the weights themselves, where they count images.
    has_influence = protocol.weighs_by_images | (whole.images == 1)
    influence = has_influence * (first.images - second.images) / max(whole.weights.sum(), 1)
    of_mean = _shares(whole) @ by_class + influence @ np.nan_to_num(whole.per_class - whole.mean)
    return np.append(of_mean, by_class)


def interval(figures: Estimate) -> tuple[Floats, Floats]:
    """The low and the high ends, which are NaN where there are no objects."""
    below, above = _margins(figures)
    return figures.values - below, figures.values + above


def difference_interval(before: Estimate, after: Estimate) -> tuple[Floats, Floats]:
    """The low and the high ends for `after` minus `before`, on the same images.

    The two figures' own margins are joined as in Newcombe's interval for a difference of proportions, and
    shrunk by as much as the detectors err on the same images.
    """
    values = after.values - before.values
    paired = np.square(after.deviations - before.deviations).mean(axis=0)
    unpaired = before.variances + after.variances
    shrinkage = np.sqrt(np.where(unpaired > ROUNDING**2, ratio(paired, unpaired), abs(values) > ROUNDING))
    below_before, above_before = _margins(before)
    below_after, above_after = _margins(after)
    low = values - shrinkage * np.hypot(below_after, above_before)
    high = values + shrinkage * np.hypot(above_after, below_before)
    return np.maximum(low, -1), np.minimum(high, 1)


def _margins(figures: Estimate) -> tuple[Floats, Floats]:
    """How far Wilson's interval reaches below and above each figure.

    Like a proportion, a figure p has a variance of about step * p * (1 - p), so it is least sure on the side
    of a half. A nearly perfect detector shows too few errors to tell their step, which therefore has a floor.
    """
    values = figures.values.clip(0, 1)
    t_squared = scipy.special.stdtrit(figures.degrees_of_freedom, 0.975) ** 2
    step = np.clip(figures.variances / np.maximum(values * (1 - values), ROUNDING), figures.error_cost, 1)
    # The ends are where (end - p)^2 = t^2 * (the variance at the end), which is a quadratic in end - p.
    leading = 1 + t_squared * step
    shift = t_squared * step * (0.5 - values) / leading
    reach = np.sqrt(shift**2 + t_squared * figures.variances / leading)
    return np.clip(reach - shift, 0, values), np.clip(reach + shift, 0, 1 - values)
