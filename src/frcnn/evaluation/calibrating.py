"""Fitting a calibration to detections whose truth is known."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from frcnn.evaluation.inputs import EvaluationInput
from frcnn.evaluation.outcomes import Outcomes, match_detections
from frcnn.evaluation.protocols import COCO
from frcnn.structures.boxes import Flags, Floats
from frcnn.structures.calibration import Calibration

THRESHOLDS = np.arange(0.02, 0.99, 0.01)
"""The raw scores at which the count error is measured."""
_MIN_FITTED_SCORE = 0.05  # the many boxes below it are never reported, and would rule the fit
_MIN_RIGHT = 5
_STAND_INS_OPTIMISM = 0.5  # in log odds, as measured on models that had learned from ten photos
_STAND_INS_MIN_THRESHOLD = 0.25  # they have too few false boxes to show what a lower one lets in
_MIN_F1_FRACTION = 0.75  # of the best F1, which a threshold must keep
_MAX_THRESHOLD = 0.99
_SMOOTHING = 0.05  # of the raw score; on a few photos, the lowest point itself is mostly chance


def match_at_iou50(inputs: EvaluationInput) -> Outcomes:
    """A box is right if it has an object's class and an IoU of 0.5 with it, and no better box has."""
    protocol = COCO.with_limit(len(inputs.found) + 1)
    return match_detections(inputs, protocol, [protocol.metrics["AP50"]])


def scores_and_hits(outcomes: Outcomes) -> tuple[Floats, Flags]:
    """The scores of the detections that count, and whether each is right."""
    return outcomes.found["score"][outcomes.judged], outcomes.hits[outcomes.judged]


def fitted_calibration(inputs: EvaluationInput, *, on_stand_ins: bool = False) -> Calibration:
    """Stand-ins are training images that take the place of unseen ones, and are easier than those.

    A model that has found next to nothing gives no evidence, and keeps its raw scores.
    """
    outcomes = match_at_iou50(inputs.with_detections(inputs.found["score"] >= THRESHOLDS[0]))
    scores, is_right = scores_and_hits(outcomes)
    is_fitted = scores >= _MIN_FITTED_SCORE
    if is_right[is_fitted].sum() < _MIN_RIGHT:
        return Calibration()
    slope, bias = _platt_scaling(scores[is_fitted], is_right[is_fitted])
    weights = np.exp(-0.5 * ((THRESHOLDS[:, None] - THRESHOLDS) / _SMOOTHING) ** 2)
    smoothed = weights @ count_errors(outcomes, THRESHOLDS) / weights.sum(axis=1)
    # A model that mixes up its classes counts best by reporting nothing, which is of use to nobody.
    are_kept = scores[:, None] >= THRESHOLDS
    f1 = 2 * are_kept[is_right].sum(axis=0) / (are_kept.sum(axis=0) + outcomes.counted[0].sum())
    raw_threshold = THRESHOLDS[np.where(f1 >= _MIN_F1_FRACTION * f1.max(), smoothed, np.inf).argmin()]
    if on_stand_ins:
        bias -= _STAND_INS_OPTIMISM
        # Nearly all their objects are found, so the score that gives the right total is a second estimate.
        surplus = are_kept.sum(axis=0) - outcomes.counted[0].sum()
        raw_threshold = (raw_threshold + THRESHOLDS[abs(surplus) == abs(surplus).min()].mean()) / 2
    scaling = Calibration(round(slope, 3), round(bias, 3))
    threshold = round(float(scaling(np.array(raw_threshold))), 2)
    floor = _STAND_INS_MIN_THRESHOLD if on_stand_ins else 0
    return Calibration(scaling.slope, scaling.bias, min(max(threshold, floor), _MAX_THRESHOLD))


def count_errors(outcomes: Outcomes, thresholds: Floats) -> Floats:
    """At each threshold, the sum over images and classes of |found - true|, over all true objects."""
    found = outcomes.found[outcomes.judged]
    truth = outcomes.truth[outcomes.counted[0]]
    class_count = len(outcomes.dataset.classes)
    pairs = np.concatenate([boxes["image"] * class_count + boxes["label"] for boxes in (found, truth)])
    distinct, groups = np.unique(pairs, return_inverse=True)
    of_found, of_truth = np.split(groups, [len(found)])
    true_counts = np.bincount(of_truth, minlength=len(distinct))
    errors = [
        abs(np.bincount(of_found[found["score"] >= threshold], minlength=len(distinct)) - true_counts).sum()
        for threshold in thresholds
    ]
    return np.array(errors) / max(len(truth), 1)


def _platt_scaling(scores: Floats, is_right: Flags) -> tuple[float, float]:
    """Logistic regression on the log odds, with Platt's soft targets, by which no box is ever certain."""
    log_odds = logit(scores.clip(max=1 - 1e-6))
    targets = np.where(is_right, 1 - 1 / (is_right.sum() + 2), 1 / ((~is_right).sum() + 2))

    def loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        logits = parameters[0] * log_odds + parameters[1]
        errors = expit(logits) - targets
        loss = (np.logaddexp(0, logits) - targets * logits).mean()
        return loss, np.array([(errors * log_odds).mean(), errors.mean()])

    # The slope is bounded so that scores stay apart in float32, and keep their order.
    slope, bias = minimize(loss_and_gradient, [1, 0], jac=True, bounds=[(0.25, 4), (-5, 5)]).x
    return float(slope), float(bias)
