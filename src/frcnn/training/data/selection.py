"""Which images to learn from first, when there may not be time for all."""

from collections.abc import Sequence

import numpy as np

from frcnn.data.dataset import Sample, is_ordinary

_BACKGROUND_WEIGHT = 0.1  # of the mean, so that some images without objects are drawn too


def most_instructive_first(samples: Sequence[Sample], rng: np.random.Generator) -> list[int]:
    """The samples' indices in a random order that favours rare classes and many objects.

    Every class counts the same in AP, so each has the same weight to share out among its images. It is
    shared by the square root of their objects, since one image's objects are much alike.
    """
    present = [np.unique(s.objects["label"][is_ordinary(s.objects)], return_counts=True) for s in samples]
    images = np.repeat(np.arange(len(samples)), [len(labels) for labels, _ in present])
    if not len(images):
        return rng.permutation(len(samples)).tolist()
    labels, counts = map(np.concatenate, zip(*present, strict=True))
    shares = np.sqrt(counts) / np.bincount(labels, np.sqrt(counts))[labels]
    weights = np.bincount(images, shares, len(samples))
    weights += _BACKGROUND_WEIGHT * weights.mean()
    # Sorting these waiting times draws by weight without replacement.
    return np.argsort(rng.exponential(1 / weights)).tolist()
