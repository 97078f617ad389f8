"""From every image's labels and detections to one list of suspects."""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy.special import expit

from frcnn.data.dataset import Dataset, Sample
from frcnn.labelling import odds
from frcnn.labelling.evidence import Records, examine
from frcnn.labelling.suspects import Kind, Suspect
from frcnn.structures.boxes import Flags
from frcnn.structures.instances import ArrayInstances, Instances

MIN_SCORE = 0.2
"""Nothing that is less likely to be a fault is listed."""

_COMPARISONS = {Kind.WRONG_CLASS: odds.wrong_class, Kind.LOOSE: odds.loose, Kind.SPURIOUS: odds.spurious}
_NOTHING: ArrayInstances = Instances(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))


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
    kinds = [Kind.DUPLICATE, *_COMPARISONS]
    is_compared = labels["is_compared"]
    scores = np.zeros((len(labels), len(kinds)))
    scores[:, 0] = expit(odds.duplicate(labels))
    if is_compared.any():
        compared = labels[is_compared]
        scores[is_compared, 1:] = expit(np.column_stack([of(compared) for of in _COMPARISONS.values()]))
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
    scores = expit(odds.missing(candidates)) if len(candidates) else np.zeros(0)
    for row in np.flatnonzero(scores >= MIN_SCORE):
        candidate = candidates[row]
        path = dataset.samples[candidate["image"]].path
        name = dataset.classes[candidate["label"]]
        yield Suspect(path, Kind.MISSING, float(scores[row]), name, tuple(candidate["box"].tolist()))
