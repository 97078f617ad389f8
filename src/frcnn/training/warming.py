"""Filling the feature cache before training, as far as its room and the run's time allow."""

import time
from collections.abc import Sequence

from frcnn.core.console import log, note, progress_bar
from frcnn.core.recipe import Caching
from frcnn.data.dataset import Dataset
from frcnn.training.batches import CachedBatches, ViewKey
from frcnn.training.schedule import LEAST_IMAGES, Budget

VALIDATION_SHARE = 0.14
"""The most of the caching time that goes to validation images."""
_LEAST_EPOCHS_PER_VIEW = 2
_OVERRUN = 1.25


def warm_cache(
    batches: CachedBatches, train: Dataset, val: Dataset, rule: Caching, budget: Budget, seed: int
) -> tuple[Dataset, Dataset]:
    """Cache views, and return the training and validation images that there is time to use."""
    seconds, started = rule.time_share * budget.seconds_left(), time.monotonic()
    val_keys = [ViewKey(sample) for sample in val.samples]
    done, late = _prepare(batches, val_keys, started + VALIDATION_SHARE * seconds, "Validation features")
    if late:
        val = val.holding(val.samples[:done])

    views = min(rule.views, max(budget.epochs // _LEAST_EPOCHS_PER_VIEW, 1)) if budget.epochs else rule.views
    shuffled = train.shuffled(seed).samples
    keys = [ViewKey(sample, number) for number in range(views) for sample in shuffled]
    # Whatever the estimate was, a little extra time is better spent than an image left out.
    first, late = _prepare(batches, keys[: len(train)], started + _OVERRUN * seconds, "Features")
    if late:
        log.warning(
            "there is time for only %d of the %d training images; give more minutes to use all",
            first,
            len(train),
        )
        return train.holding(shuffled[:first]), val
    more = 0
    if first == len(train) and time.monotonic() < started + seconds:
        more, _ = _prepare(batches, keys[first:], started + seconds, "Features of augmented views")
    rest = "; the rest do not fit the cache and will be computed as needed" if first < len(train) else ""
    note(f"Cached {first + more} views of {first} training images{rest}.")
    return train, val


def _prepare(batches: CachedBatches, keys: Sequence[ViewKey], deadline: float, what: str) -> tuple[int, bool]:
    """Cache views until the room or the time runs out. Returns how many, and whether it was the time."""
    started = time.monotonic()
    with progress_bar() as bar:
        task = bar.add_task(what, total=1)
        for done, key in enumerate(keys):
            now = time.monotonic()
            if now > deadline and done >= LEAST_IMAGES:
                return done, True
            if not batches.prepare(key):
                return done, False
            bar.update(task, completed=max(done / len(keys), (now - started) / max(deadline - started, 1)))
    return len(keys), False
