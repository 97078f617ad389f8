"""Which images an epoch holds, and which of them share a batch."""

from collections.abc import Sequence

import numpy as np

from frcnn.core.boxes import Floats
from frcnn.data.dataset import Sample

_BATCHES_SORTED_TOGETHER = 16


def repeat_factors(samples: Sequence[Sample], rare_share: float) -> Floats:
    """How often each image comes up in an epoch: the rule of LVIS, by its rarest class."""
    present = [np.unique(sample.objects["label"]) for sample in samples]
    shares = np.bincount(np.concatenate(present)) / len(samples)
    return np.array([np.sqrt(rare_share / shares[labels]).max(initial=1) for labels in present])


def epoch_order(
    samples: Sequence[Sample], repeats: Floats, batch_size: int, rng: np.random.Generator
) -> list[list[Sample]]:
    """One epoch's batches. Images of like shape go together, so that little is spent on padding."""
    counts = (repeats + rng.random(len(samples))).astype(int)
    drawn = [samples[index] for index in rng.permutation(np.repeat(np.arange(len(samples)), counts))]
    batches = []
    for run in _pieces(drawn, batch_size * _BATCHES_SORTED_TOGETHER):
        batches += _pieces(sorted(run, key=_aspect), batch_size)
    return [batches[index] for index in rng.permutation(len(batches))]


def _pieces(samples: list[Sample], size: int) -> list[list[Sample]]:
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def _aspect(sample: Sample) -> float:
    assert sample.size is not None
    return sample.size.width / sample.size.height
