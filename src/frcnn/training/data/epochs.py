"""Which images an epoch holds, and which of them share a batch."""

from collections.abc import Mapping, Sequence

import numpy as np

from frcnn.data.dataset import Sample
from frcnn.structures.boxes import Floats

_BATCHES_SORTED_TOGETHER = 16


def repeat_factors(samples: Sequence[Sample], threshold: float) -> Floats:
    """How often each image comes up in an epoch, by LVIS's repeat-factor sampling of its rarest class."""
    present = [np.unique(sample.objects["label"]) for sample in samples]
    frequencies = np.bincount(np.concatenate(present)) / len(samples)
    return np.array([np.sqrt(threshold / frequencies[labels]).max(initial=1) for labels in present])


def epoch_order(
    samples: Mapping[int, Sample],
    repeats: Floats,
    batch_size: int,
    rng: np.random.Generator,
    scales: Mapping[int, float] | None = None,
) -> list[list[int]]:
    """The image numbers of one epoch's batches. Like scales and shapes go together, to save on padding."""
    scale_of = scales or dict.fromkeys(samples, 1)

    def scale_and_aspect_ratio(image: int) -> tuple[float, float]:
        size = samples[image].size
        assert size is not None
        return scale_of[image], size.width / size.height

    counts = (repeats + rng.random(len(samples))).astype(int)
    drawn = rng.permutation(np.repeat(list(samples), counts)).tolist()
    batches = []
    for run in _pieces(drawn, batch_size * _BATCHES_SORTED_TOGETHER * len(set(scale_of.values()))):
        batches += _pieces(sorted(run, key=scale_and_aspect_ratio), batch_size)
    return [batches[index] for index in rng.permutation(len(batches))]


def _pieces(images: list[int], size: int) -> list[list[int]]:
    return [images[start : start + size] for start in range(0, len(images), size)]
