"""Which photos are most worth labelling.

A photo is worth as much as the objects that it would add, and an object is worth more if its class has few
labels, or if the model is unsure of it. One photo's objects are much alike, so only the square root of their
number counts. That is weighed by how unlike the photo looks to all that come before it, which also finds the
classes that the model does not know yet.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from frcnn.data.groups import Pairs, ThumbnailDetails, with_first_of_kind
from frcnn.data.images import thumbnail
from frcnn.labelling.assisted.labels import Label
from frcnn.labelling.assisted.photos import small_picture
from frcnn.structures.boxes import Floats, Ints

MIN_SCORE = 0.1
"""A detection that scores less counts for nothing here."""
_SIDE = 128
_CONTRASTS = 2.0 ** np.arange(6)  # grey levels a pixel, between which gradients are counted
_DIRECTIONS = 4
_LEVELS = 6  # of each colour channel
_EMPTY_GAIN = 0.05  # a photo without detections may still hold what the model misses


class Look(NamedTuple):
    """What a photo looks like, whatever the model."""

    thumbnail: bytes
    histograms: Floats
    """Of colours and of gradients. They are square roots, so that the distance between two is Hellinger's."""

    @classmethod
    def of(cls, path: Path) -> Self:
        picture = small_picture(path, _SIDE)
        counts = np.concatenate([_colour_counts(picture), _gradient_counts(picture)])
        return cls(thumbnail(path), np.sqrt(counts / counts.sum(), dtype=np.float32))


def _colour_counts(picture: Image.Image) -> Ints:
    levels = np.asarray(picture, int).reshape(-1, 3) * _LEVELS // 256
    return np.bincount(levels @ (1, _LEVELS, _LEVELS**2), minlength=_LEVELS**3)


def _gradient_counts(picture: Image.Image) -> Ints:
    """By contrast and direction. They tell grey photos apart."""
    grey = np.pad(np.asarray(picture.convert("L"), float), 1, "edge")
    down, across = (part[1:-1, 1:-1].ravel() for part in np.gradient(grey))
    contrasts = np.digitize(np.hypot(across, down), _CONTRASTS)
    directions = (np.arctan2(down, across) / np.pi * _DIRECTIONS).round().astype(int) % _DIRECTIONS
    return np.bincount(contrasts * _DIRECTIONS + directions, minlength=(len(_CONTRASTS) + 1) * _DIRECTIONS)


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
    names = sorted({label.name for found in detections for label in found})
    added = np.sqrt([_weighted_counts(found, names) for found in detections])  # [N, K]
    have = 1.0 + np.array([sum(math.sqrt(photo.count(name)) for photo in known) for name in names])
    histograms = np.array([look.histograms for look in [*looks, *labelled]])
    likeness = (histograms[: len(looks)] @ histograms[len(looks) :].T).max(axis=1, initial=0)
    twins = _twins([*looks, *labelled])
    is_repeat = np.zeros(len(histograms), bool)
    is_repeat[twins[twins[:, 0] >= len(looks), 1]] = True
    is_taken = np.zeros(len(looks), bool)
    order = []
    for _ in range(min(limit or len(looks), len(looks))):
        # A class's objects are worth less and less, as their number's square root grows.
        gains = (np.sqrt(have + added) - np.sqrt(have)).sum(axis=1) + _EMPTY_GAIN
        worth = gains * np.sqrt((1 - likeness).clip(min=0))
        priority = np.where(is_repeat[: len(looks)], -1 / (1 + worth), worth)
        best = int(np.where(is_taken, -np.inf, priority).argmax())
        order.append((best, max(float(priority[best]), 0)))
        is_taken[best] = True
        have += added[best]
        likeness = np.maximum(likeness, histograms[: len(looks)] @ histograms[best])
        is_repeat[twins[twins[:, 0] == best, 1]] = True
    return order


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
