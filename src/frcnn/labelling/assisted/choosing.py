"""Which photos are most worth labelling.

A few labels teach most if they are typical, and an unusual photo teaches little of the others. So a photo is
worth more the more photos it resembles better than any earlier one does. That also finds the classes that the
model does not know yet. It is weighed by the objects that the photo would add, of which those of a rare class
and those that the model is unsure of count most.
"""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from frcnn.data.groups import Pairs, ThumbnailDetails, with_first_of_kind
from frcnn.data.images import thumbnail
from frcnn.labelling.assisted.labels import Label
from frcnn.labelling.assisted.photos import small_picture
from frcnn.structures.boxes import Floats

if TYPE_CHECKING:
    from frcnn.model.backbones.base import Backbone

MIN_SCORE = 0.1
"""A detection that scores less counts for nothing here."""
_SIDE = 126
_MAX_REFERENCES = 256  # the photos that stand for all
_MIN_COVERAGE = 1e-3  # so that the objects decide once every photo resembles an earlier one
_EMPTY_GAIN = 0.05  # a photo without detections may still hold what the model misses


class Look(NamedTuple):
    """What a photo looks like, whatever the model."""

    thumbnail: bytes
    features: Floats

    @classmethod
    def of(cls, path: Path) -> Self:
        import torch

        pixels = np.array(small_picture(path, 2 * _SIDE).resize((_SIDE, _SIDE)))
        with torch.inference_mode():
            (features,) = _built_in_backbone()(torch.from_numpy(pixels)[None])
        return cls(thumbnail(path), features.mean(dim=(0, 2, 3)).numpy())


@cache
def _built_in_backbone() -> "Backbone":
    from frcnn.weights.model_file import load_model
    from frcnn.weights.sources import BUILT_IN_PATH

    return load_model(BUILT_IN_PATH).backbone


def ranked(
    looks: Sequence[Look],
    detections: Sequence[Sequence[Label]],
    labelled: Sequence[Look] = (),
    known: Sequence[Sequence[str]] = (),
    limit: int | None = None,
) -> list[tuple[int, float]]:
    """The indices of the best photos and their worth, given the `labelled` ones.

    Each is the best to follow those before it. Near duplicates of an earlier one come last, and are worth 0.
    `known` has the classes of each labelled photo's objects.
    """
    if not looks:
        return []
    count = len(looks)
    names = sorted({label.name for found in detections for label in found})
    # One photo's objects are much alike, so only the square root of their number counts.
    added = np.sqrt([_weighted_counts(found, names) for found in detections])  # [N, K]
    have = 1.0 + np.array([sum(math.sqrt(photo.count(name)) for photo in known) for name in names])
    likeness = _likeness([*looks, *labelled], count)
    covered = likeness[count:].max(axis=0, initial=0)
    twins = _twins([*looks, *labelled])
    is_repeat = np.zeros(len(likeness), bool)
    is_repeat[twins[twins[:, 0] >= count, 1]] = True
    is_taken = np.zeros(count, bool)
    order = []
    for _ in range(min(limit or count, count)):
        # A class's objects are worth less and less, as their number's square root grows.
        gains = (np.sqrt(have + added) - np.sqrt(have)).sum(axis=1) + _EMPTY_GAIN
        coverage = (likeness[:count] - covered).clip(min=0).mean(axis=1) + _MIN_COVERAGE
        worth = np.sqrt(gains) * coverage
        priority = np.where(is_repeat[:count], -1 / (1 + worth), worth)
        best = int(np.where(is_taken, -np.inf, priority).argmax())
        order.append((best, max(float(priority[best]), 0)))
        is_taken[best] = True
        have += added[best]
        covered = np.maximum(covered, likeness[best])
        is_repeat[twins[twins[:, 0] == best, 1]] = True
    return order


def _likeness(looks: Sequence[Look], count: int) -> Floats:
    """[N, R] cosines with a sample of the first `count`, apart from what all the photos have in common."""
    features = np.array([look.features for look in looks])
    centred = features - features.mean(axis=0)
    directions = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-6)
    return directions @ directions[: count : math.ceil(count / _MAX_REFERENCES)].T


def _weighted_counts(found: Sequence[Label], names: Sequence[str]) -> list[float]:
    """A score is the chance of an object, which teaches twice as much if it is a surprise as if it is not."""
    weights = dict.fromkeys(names, 0.0)
    for label in found:
        if label.score and label.score >= MIN_SCORE:
            weights[label.name] += label.score * (2 - label.score)
    return list(weights.values())


def _twins(looks: Sequence[Look]) -> Pairs:
    """The [P, 2] pairs of near duplicates, each in both orders."""
    thumbnails = [look.thumbnail for look in looks]
    duplicates, _ = ThumbnailDetails(thumbnails).alike()
    pairs = np.concatenate([duplicates, with_first_of_kind(np.array(thumbnails))])
    return np.concatenate([pairs, pairs[:, ::-1]])
