"""Measure how often the 95% intervals hold the truth, and how often equal detectors get a verdict.

python benchmarks/intervals.py [--trials 2000] [--only NAME]
python benchmarks/intervals.py --data VOC2007 --split test --detections test.jsonl --images 100

Each trial draws a fresh test set, from a simulated world or with replacement from real images. Detector A
also has confident stray boxes. Detector B drops detections at random, as many as give it A's mean score.
The truth is a figure's mean over all the trials.
"""

import argparse
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from scipy.special import expit

import frcnn
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.objects import by_image, make_objects
from frcnn.evaluation.analysis.comparison import MIN_IMAGES, compare_estimates
from frcnn.evaluation.analysis.intervals import estimate, interval
from frcnn.evaluation.inputs import EvaluationInput, evaluation_input
from frcnn.evaluation.metric_values import read_metric
from frcnn.evaluation.outcomes import match_detections
from frcnn.evaluation.protocols import PROTOCOLS
from frcnn.evaluation.results import NameResolver, joined, make_results
from frcnn.evaluation.submissions import read_results

SIDES = np.array([40, 100, 40, 100])
NOWHERE = [-500, 0, -460, 100]
LARGE_SET = 20_000


@cache
def blank_images(count, classes):
    samples = tuple(Sample(number, Path(), Path()) for number in range(count))
    return Dataset(Path(), tuple(map(str, range(classes))), samples)


def on_nothing(images, labels, scores):
    return make_results(images, labels, scores, np.tile(NOWHERE, (len(images), 1)))


def scattered(counts):
    """The image of each box, given how many each image has."""
    return np.repeat(np.arange(len(counts)), counts)


@dataclass(frozen=True)
class Simulated:
    """Objects come in groups of one class. Classes, images and objects each differ in how hard they are."""

    classes: int
    groups: float = 2.5
    """In an image, on average."""
    group_size: float = 2.5
    tail: float = 1
    """The n-th commonest class is n ** tail times as rare as the first."""
    skill: float = 0.5

    def draw(self, images, rng):
        """Two inputs with the same truth, and the detections of two detectors of the same skill."""
        shares = 1 / np.arange(1, self.classes + 1) ** self.tail
        shares /= shares.sum()
        group_images = scattered(rng.poisson(self.groups, images))
        sizes = rng.geometric(1 / self.group_size, len(group_images))
        image = np.repeat(group_images, sizes)
        label = np.repeat(rng.choice(self.classes, len(sizes), p=shares), sizes)
        boxes = np.arange(len(image))[:, None] * [200, 0, 200, 0] + [10, 10, 50, 110]
        truth = make_objects(boxes, label, image=image)
        ease = self.skill + np.random.default_rng(0).normal(0, 0.7, self.classes)[label]
        ease += rng.normal(0, 0.7, images)[image] + rng.normal(0, 1, len(image))

        def detect():
            quality = ease + rng.normal(0, 0.7, len(ease))
            jitter = rng.normal(0, 1, boxes.shape) * SIDES * (0.02 + 0.1 * expit(-quality))[:, None]
            hits = make_results(image, label, expit(quality), boxes + jitter)[quality > -1.5]
            clutter = scattered(rng.poisson(self.groups * self.group_size * rng.gamma(2, 0.5, images)))
            faint = expit(rng.normal(-2, 1.2, len(clutter)))
            false = on_nothing(clutter, rng.choice(self.classes, len(clutter), p=shares), faint)
            return EvaluationInput(blank_images(images, self.classes), truth, joined([hits, false]))

        return detect(), detect()


class Real:
    """A dataset's images, with one detector's results."""

    def __init__(self, dataset, detections):
        inputs = evaluation_input(dataset, read_results(detections, NameResolver(dataset)))
        self.classes = len(dataset.classes)
        self._truth = by_image(inputs.truth, inputs.truth["image"], len(dataset))
        self._found = by_image(inputs.found, inputs.found["image"], len(dataset))

    def draw(self, images, rng):
        chosen = rng.integers(len(self._truth), size=images)

        def gathered(records):
            parts = [records[image] for image in chosen]
            whole = np.frombuffer(bytearray().join(part.tobytes() for part in parts), parts[0].dtype)
            whole["image"] = scattered([len(part) for part in parts])
            return whole

        inputs = EvaluationInput(
            blank_images(images, self.classes), gathered(self._truth), gathered(self._found)
        )
        return inputs, inputs


@dataclass(frozen=True)
class Regime:
    world: Simulated | Real
    images: int
    strays: float
    """A's confident boxes on nothing, in an image. With none, A and B are one detector with slight noise."""
    protocol: str = "coco"

    def trial(self, rng, dropped):
        """The outcomes of A and of B, which drops this fraction of its detections."""
        first, second = self.world.draw(self.images, rng)
        if self.strays:
            images = scattered(rng.poisson(self.strays, self.images))
            labels = rng.integers(self.world.classes, size=len(images))
            strays = on_nothing(images, labels, rng.uniform(0.5, 1, len(images)))
            inputs_by_name = (
                replace(first, found=joined([first.found, strays])),
                second.with_detections(rng.random(len(second.found)) >= dropped),
            )
        else:
            inputs_by_name = with_noise(first, rng), with_noise(first, rng)
        return [match_detections(inputs, self.rules, [self.metric]) for inputs in inputs_by_name]

    @property
    def rules(self):
        return PROTOCOLS[self.protocol]

    @property
    def metric(self):
        return self.rules.metrics[self.rules.headline]

    def mean_scores(self, trials, dropped):
        rngs = (np.random.default_rng([1, trial]) for trial in range(trials))
        outcomes = (self.trial(rng, dropped) for rng in rngs)
        scores = [[read_metric(one, self.metric, self.rules).mean for one in pair] for pair in outcomes]
        return np.nanmean(scores, axis=0)

    def equalising_fraction(self, trials):
        """B's score is nearly linear in what it drops, so a few secant steps find where it meets A's."""
        if not self.strays:
            return 0
        target, untouched = self.mean_scores(trials, 0)
        dropped = 0.2
        for _ in range(3):
            dropped *= (target - untouched) / (self.mean_scores(trials, dropped)[1] - untouched)
        return dropped


def with_noise(inputs, rng):
    """As from the same weights in another number format."""
    found = inputs.found.copy()
    found["score"] += rng.normal(0, 0.02, len(found))
    found["box"] += np.tile(rng.normal(0, 0.4, (len(found), 2)), 2)
    return replace(inputs, found=found)


# The method was chosen on these, though mostly by the voc2010 protocol.
TUNED_ON = {
    "80 classes, many strays": Regime(Simulated(80), 158, 8),
    "Most classes in one image": Regime(Simulated(80, 1.5, 1.2, tail=0.3), 40, 1, "voc2010"),
    "Crowded cells": Regime(Simulated(3, 4, 3, tail=2, skill=2), 72, 0.5, "voc2010"),
    "One rare class of three": Regime(Simulated(3, 1.5, 1.5, tail=3), 100, 0.2, "voc2010"),
    "Few images": Regime(Simulated(5), 20, 1, "voc2010"),
    "Eleven recall points": Regime(Simulated(3), 200, 1, "voc2007"),
    "Weak detectors": Regime(Simulated(8, skill=-2.5), 50, 2, "voc2010"),
    "Nearly perfect": Regime(Simulated(4, 1.2, 1.2, skill=3.5), 50, 0.05, "voc2010"),
    "Near twins": Regime(Simulated(5), 80, 0),
}
UNTOUCHED = {
    "80 equally rare classes": Regime(Simulated(80, 3, 1, tail=0, skill=1.5), 158, 8, "voc2010"),
    "300 classes, a long tail": Regime(Simulated(300, 2, 1.5, tail=1.3), 500, 2, "voc2010"),
    "One class": Regime(Simulated(1, 1, 4, skill=1), 30, 0.5),
    "A thousand images": Regime(Simulated(10, 1.5, 2), 1000, 1, "voc2010"),
    "Mostly empty images": Regime(Simulated(2, 0.2, 2, skill=1), 200, 0.1),
    "Twelve images": Regime(Simulated(2, 2, 3, skill=1), 12, 1),
    "Classes weighted by images": Regime(Simulated(10, 3, 3), 60, 2, "visdrone"),
    "Miss rate": Regime(Simulated(1, 1, 2), 300, 0.1, "citypersons"),
}
COLUMNS = (
    "Regime",
    "Protocol",
    "Images",
    "Classes",
    "A's mean",
    f"A on {LARGE_SET:,}",
    "Holds A",
    "Holds B",
    "Holds a class's B - A",
    "Better",
    "Worse",
)


def measure(regime, trials):
    """A's mean score, and the fractions of the trials that the table's last five columns give."""
    dropped = regime.equalising_fraction(trials)
    figures, class_differences, scores_and_hits = [], [], []
    for trial in range(trials):
        outcomes = regime.trial(np.random.default_rng([2, trial]), dropped)
        estimates = [estimate(one, regime.metric, regime.rules) for one in outcomes]
        mean, *by_class = compare_estimates(*estimates, regime.metric)
        figures.append([[column[0] for column in (one.values, *interval(one))] for one in estimates])
        scores_and_hits.append(mean.verdict)
        rows = zip(by_class, estimates[0].images[1:], strict=True)
        class_differences.append(
            [(*(found[:3] if found else [np.nan] * 3), images) for found, images in rows]
        )

    def holds(values, lows, highs):
        truth = np.nanmean(values, axis=0)
        return (lows <= truth) & (truth <= highs)

    values, lows, highs = np.moveaxis(figures, -1, 0)  # each [trials, 2]
    assert ((lows <= values) & (values <= highs)).all()
    *of_classes, images = np.moveaxis(class_differences, -1, 0)  # each [trials, classes]
    has_verdict = images >= MIN_IMAGES
    seen = has_verdict.any(axis=0)
    by_class = holds(*(column[:, seen] for column in of_classes))[has_verdict[:, seen]]
    return (
        values[:, 0].mean(),
        *holds(values, lows, highs).mean(axis=0),
        by_class.mean() if len(by_class) else np.nan,
        scores_and_hits.count("better") / trials,
        scores_and_hits.count("worse") / trials,
    )


def print_table(regimes, trials):
    print("|", " | ".join(COLUMNS), "|\n|" + " --- |" * len(COLUMNS))
    for name, regime in regimes.items():
        mean, *fractions = measure(regime, trials)
        large = replace(regime, images=LARGE_SET).mean_scores(1, 0)[0]
        cells = [name, regime.protocol, regime.images, regime.world.classes, f"{mean:.3f}", f"{large:.3f}"]
        cells += [f"{fraction:.1%}" for fraction in fractions]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--only", nargs="+", choices=TUNED_ON | UNTOUCHED, metavar="NAME")
    parser.add_argument("--data", type=Path, help="draw real images from this dataset")
    parser.add_argument("--split")
    parser.add_argument("--detections", type=Path, help="a detector's results for all of its images")
    parser.add_argument("--images", type=int, default=100, help="in each draw of real images")
    parser.add_argument("--strays", type=float, default=1, help="in each real image")
    options = parser.parse_args()
    regimes = TUNED_ON | UNTOUCHED
    if options.data:
        dataset = frcnn.read_dataset(options.data)
        world = Real(dataset.split(options.split) if options.split else dataset, options.detections)
        regimes = {options.data.name: Regime(world, options.images, options.strays)}
    print_table({name: regimes[name] for name in options.only or regimes}, options.trials)


if __name__ == "__main__":
    main()
