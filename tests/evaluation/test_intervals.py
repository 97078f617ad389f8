"""The 95% intervals. `benchmarks/intervals.py` is the long form of the simulation here."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from scipy import stats

import frcnn
from frcnn.evaluation.metric_values import MetricReader
from intervals import TUNED_ON, Regime, Simulated, measure

RARE_CLASSES = replace(TUNED_ON["80 classes, many strays"], protocol="voc2010")


def as_arrays(records, images):
    fields = {"boxes": "box", "labels": "label", "scores": "score"}
    return [
        {key: records[field][records["image"] == image] for key, field in fields.items()} for image in images
    ]


@pytest.mark.slow
@mock.patch("frcnn.evaluation.metric_values.RESAMPLES", 30)
def test_with_rare_classes_the_intervals_hold_the_truth_and_favour_neither_kind_of_error():
    _, *coverages, better, worse = measure(RARE_CLASSES, trials=200)
    # Of 200 trials, chance alone moves a coverage by 0.015 and a verdict's share by 0.011.
    assert coverages == pytest.approx([0.95] * 3, abs=0.035)
    assert (better, worse) == pytest.approx((0.025, 0.025), abs=0.024)


def test_the_interval_lies_around_the_figure_when_classes_are_rare():
    outcomes, _ = RARE_CLASSES.trial(np.random.default_rng(0), 0)
    arrays = (as_arrays(records, range(158)) for records in (outcomes.truth, outcomes.found))
    scores = frcnn.evaluate_arrays(*arrays, protocol="voc2010", diagnose=True)
    low, high = scores.diagnosis.interval
    assert low + 0.4 * (high - low) < scores.summary["mAP"] < low + 0.6 * (high - low)


@pytest.mark.parametrize(("found", "tolerance"), [(36, 0.02), (40, 0.05)])
def test_a_high_recall_gets_about_wilsons_interval(found, tolerance):
    cat = {"boxes": [[0, 0, 9, 9]], "labels": [0]}
    detections = [cat | {"scores": [0.9]}] * found + [{"boxes": [], "labels": [], "scores": []}] * (
        40 - found
    )
    scores = frcnn.evaluate_arrays([cat] * 40, detections, protocol="voc2010", diagnose=True)
    wilson = stats.binomtest(found, 40).proportion_ci(method="wilson")
    assert scores.diagnosis.interval == pytest.approx(wilson, abs=tolerance)


@pytest.mark.parametrize("protocol", ["coco", "voc2007", "visdrone", "citypersons"])
def test_a_half_scores_as_its_images_do_alone(protocol):
    regime = Regime(Simulated(3), 12, 1, protocol)
    outcomes, _ = regime.trial(np.random.default_rng(0), 0)
    is_chosen = np.arange(12) % 2 == 0
    arrays = (as_arrays(records, np.flatnonzero(is_chosen)) for records in (outcomes.truth, outcomes.found))
    alone = frcnn.evaluate_arrays(*arrays, protocol=protocol).summary[regime.rules.headline]
    assert MetricReader(outcomes, regime.metric, regime.rules).read(is_chosen).mean == pytest.approx(alone)
