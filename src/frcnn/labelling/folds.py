"""How many heads are cross-validated, and which images each of them must not see."""

from collections.abc import Sequence

import numpy as np

from frcnn.data.dataset import Sample

MIN_FOLDS, MAX_FOLDS = 2, 5
EPOCHS_PER_HEAD = 8
"""Until each head gets so many, longer training gains more than a further fold would."""


def fold_count(passes: float, images: int) -> int:
    """The folds to use if there is time for so many passes over all the images.

    With K folds, every image is learned by K - 1 heads, so each head gets `passes / (K - 1)` epochs.
    """
    return min(int(np.clip(1 + passes / EPOCHS_PER_HEAD, MIN_FOLDS, MAX_FOLDS)), images)


def deal(samples: Sequence[Sample], count: int) -> list[list[Sample]]:
    """Divide images into folds, in turn and by their rarest class, so that every head meets every class."""
    present = {sample: np.unique(sample.objects["label"]) for sample in samples}
    frequencies = np.bincount(np.concatenate(list(present.values())))

    def rarest_class(sample: Sample) -> tuple[int, int]:
        return min(((int(frequencies[label]), int(label)) for label in present[sample]), default=(0, 0))

    ordered = sorted(samples, key=rarest_class)
    return [ordered[fold::count] for fold in range(count)]
