"""From every image's labels and detections to one list of suspects, by the log odds of each kind of fault.

Most labels are right, so the dataset itself shows what is usual for each class: how sure the detector is, and
how closely it agrees. A class that it has hardly learned thus gives few suspects. The weights were tuned on
planted faults with `benchmarks/label_faults.py`, so the odds rank well but are not calibrated.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from frcnn.data.dataset import Dataset, Sample
from frcnn.labelling.evidence import Records, examine
from frcnn.labelling.suspects import Kind, Suspect
from frcnn.structures.boxes import Flags, Floats, Ints, ratio, sides
from frcnn.structures.instances import ArrayInstances, Instances

MIN_SCORE = 0.2
"""Nothing that is less likely to be a fault is listed."""

_NOTHING: ArrayInstances = Instances(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
_PRIOR_LABELS = 10  # a class with fewer is judged more by the whole dataset than by itself
_FAINT = 0.005  # a score that counts as none
_SURE = 0.95  # no higher score counts for more
_CLEARLY_FOUND = 0.2
_TIGHT_IOU = 0.75
_MIN_DEVIATION = 0.2
_MAD_TO_DEVIATION = 1.48


def rank_suspects(
    dataset: Dataset, found: Mapping[Sample, ArrayInstances], is_known: Flags | None = None
) -> list[Suspect]:
    """The suspects of a cleaned dataset, likeliest first, with at most one for each label.

    An image that is not in `found` is checked only for duplicates, and so is a class that is not known.
    """
    is_known = np.ones(len(dataset.classes), bool) if is_known is None else is_known
    by_image = []
    for image, sample in enumerate(dataset.samples):
        looked_for = is_known & (sample in found)
        labels, candidates = examine(sample, found.get(sample, _NOTHING), dataset.classes, looked_for)
        labels["image"] = candidates["image"] = image
        by_image.append((labels, candidates))
    labels, candidates = map(np.concatenate, zip(*by_image, strict=True))
    suspects = [*_faulty(labels, dataset), *_missing(candidates, dataset)]
    return sorted(suspects, key=lambda suspect: -suspect.score)


def _faulty(labels: Records, dataset: Dataset) -> Iterator[Suspect]:
    kinds = [Kind.DUPLICATE, Kind.WRONG_CLASS, Kind.LOOSE, Kind.SPURIOUS]
    is_compared = labels["is_compared"]
    scores = np.zeros((len(labels), len(kinds)))
    scores[:, 0] = expit(_duplicate_odds(labels))
    if is_compared.any():
        compared = labels[is_compared]
        log_odds = _wrong_class_odds(compared), _loose_odds(compared), _spurious_odds(compared)
        scores[is_compared, 1:] = expit(np.column_stack(log_odds))
    for row in np.flatnonzero(scores.max(axis=1) >= MIN_SCORE):
        label = labels[row]
        kind = kinds[scores[row].argmax()]
        yield Suspect(
            dataset.samples[label["image"]].path,
            kind,
            float(scores[row].max()),
            dataset.classes[label["label"]],
            tuple(label["box"].tolist()),
            new_name=dataset.classes[label["other_label"]] if kind is Kind.WRONG_CLASS else None,
            new_box=tuple(label["found_box"].tolist()) if kind is Kind.LOOSE else None,
        )


def _missing(candidates: Records, dataset: Dataset) -> Iterator[Suspect]:
    scores = expit(_missing_odds(candidates)) if len(candidates) else np.zeros(0)
    for row in np.flatnonzero(scores >= MIN_SCORE):
        candidate = candidates[row]
        path = dataset.samples[candidate["image"]].path
        name = dataset.classes[candidate["label"]]
        yield Suspect(path, Kind.MISSING, float(scores[row]), name, tuple(candidate["box"].tolist()))


def _missing_odds(candidates: Records) -> Floats:
    """A candidate without a label is suspect as far as others of its class and score do have one."""
    odds = _odds_of_a_label(candidates) + 1.5 * np.log(1.05 - candidates["nesting"]) - 2
    return np.where(candidates["is_labelled"], -np.inf, odds)


def _wrong_class_odds(labels: Records) -> Floats:
    """Another class has a high score in the label's place, and its own class a low one."""
    own = labels["own_score"]
    other = labels["other_score"]
    odds = 2 * np.log(other * labels["iou"] + _FAINT) - np.log(own + 0.02) + 1
    # Where most of a class is taken for another, the detector has not learned it.
    classes = labels["label"]
    confused = np.bincount(classes, other > own) / (np.bincount(classes) + _PRIOR_LABELS)
    return np.where(other > own, odds + 4 * np.log1p(-confused[classes]), -np.inf)


def _loose_odds(labels: Records) -> Floats:
    """The label has the wrong size or the wrong place."""
    odds = np.maximum(_misfitting(labels), _shifted(labels))
    return np.where((labels["own_score"] > 0) & (labels["iou"] < _TIGHT_IOU), odds, -np.inf)


def _spurious_odds(labels: Records) -> Floats:
    """The label has far less support than is usual in its class, and few of that class have as little."""
    classes = labels["label"]
    support = np.maximum(labels["support"], labels["other_score"] * labels["iou"] ** 2) + _FAINT
    shortfall = np.log(_class_medians(support, classes, classes) / support)
    return (shortfall - np.log(_class_quantiles(support, classes))) / 2 - 3


def _duplicate_odds(labels: Records) -> Floats:
    """Two objects of one class seldom overlap this much."""
    return np.where(labels["twin_iou"] > 0, 20 * (labels["twin_iou"] - 0.75), -np.inf)


def _misfitting(labels: Records) -> Floats:
    """The label and its candidate overlap less than they usually do in that class."""
    misfits = np.log(1.02 - labels["iou"])
    is_clear = labels["own_score"] >= _CLEARLY_FOUND
    if not is_clear.any():
        return np.full(len(labels), -np.inf)
    excess = misfits - _class_medians(misfits[is_clear], labels["label"][is_clear], labels["label"])
    deviation = max(_MAD_TO_DEVIATION * float(np.median(abs(excess[is_clear]))), _MIN_DEVIATION)
    return 2 * excess.clip(max=5 * deviation) / deviation + 0.5 * _log_odds(labels["own_score"]) - 5.5


def _shifted(labels: Records) -> Floats:
    """Opposite edges are off in the same direction. A detector's own errors mostly move one edge alone."""
    near, far = np.hsplit(labels["box"] - labels["found_box"], 2)
    shifts = np.where(near * far > 0, np.minimum(abs(near), abs(far)), 0)
    distances = np.linalg.norm(
        ratio(shifts, np.maximum(sides(labels["box"]), sides(labels["found_box"]))), axis=1
    )
    return np.asarray(3.5 * np.log(distances + 0.03) + 0.4 * _log_odds(labels["own_score"]) + 4.5)


def _log_odds(scores: Floats) -> Floats:
    return logit(scores.clip(_FAINT, _SURE))


def _odds_of_a_label(candidates: Records) -> Floats:
    """Platt scaling with an offset for each class. Where there are few candidates, it keeps the scores."""
    x = _log_odds(candidates["score"])
    is_fitted = candidates["score"] >= _CLEARLY_FOUND / 2
    classes = candidates["label"]

    def corrected(weights: Floats) -> Floats:
        return (1 + weights[0]) * x + weights[1] + weights[2:][classes]

    def loss_and_gradient(weights: Floats) -> tuple[float, Floats]:
        odds = corrected(weights)
        loss = (np.logaddexp(0, odds) - candidates["is_labelled"] * odds) @ is_fitted
        errors = (expit(odds) - candidates["is_labelled"]) * is_fitted
        gradient = np.concatenate([[errors @ x, errors.sum()], np.bincount(classes, errors)])
        return loss + weights @ weights / 2, gradient + weights

    start = np.zeros(3 + classes.max(initial=-1))
    return corrected(minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B").x)


def _class_medians(values: Floats, classes: Ints, wanted: Ints) -> Floats:
    """The median of the values of each wanted class, drawn towards that of all."""
    overall = np.median(values)
    medians = np.full(wanted.max() + 1, overall)
    for label in np.unique(classes):
        own = values[classes == label]
        medians[label] = np.average([np.median(own), overall], weights=[len(own), _PRIOR_LABELS])
    return medians[wanted]


def _class_quantiles(values: Floats, classes: Ints) -> Floats:
    """For each value, the fraction of its class that is no higher, drawn towards the fraction of all."""
    quantiles = np.searchsorted(np.sort(values), values, "right") / len(values)
    for label in np.unique(classes):
        own = values[is_own := classes == label]
        no_higher = np.searchsorted(np.sort(own), own, "right")
        quantiles[is_own] = (no_higher + _PRIOR_LABELS * quantiles[is_own]) / (len(own) + _PRIOR_LABELS)
    return quantiles
