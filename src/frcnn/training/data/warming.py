"""Filling the feature cache before training, as far as its room and the run's time allow."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from frcnn.config.recipe import Caching
from frcnn.training.data.cached_views import CachedViews
from frcnn.training.data.loading import Loader
from frcnn.training.data.selection import most_instructive_first
from frcnn.training.data.views import ViewKey
from frcnn.training.schedule import MIN_IMAGES, Budget
from frcnn.utils.console import log, note, progress_bar

VALIDATION_FRACTION = 0.14
"""The most of the caching time that goes to validation images."""
_MIN_EPOCHS_PER_VIEW = 2
_OVERRUN = 1.25
_KEYS_AT_ONCE = 512

Outcome = Literal["done", "out of time", "out of room"]


@dataclass(frozen=True)
class CacheWarmer:
    cached: CachedViews
    loader: Loader
    """Gives the pixels of the views that `cached` wraps."""

    def warm(
        self, train: list[int], val: list[int], rule: Caching, budget: Budget, seed: int
    ) -> tuple[list[int], list[int]]:
        """Cache views, and return the training and validation images that there is time to use."""
        seconds = rule.time_fraction * budget.seconds_left()
        started = time.monotonic()
        if (
            self.cache(val, 0, started + VALIDATION_FRACTION * seconds, "Validation features")
            == "out of time"
        ):
            val = self._kept(val)

        samples = [self.cached.views.samples[image] for image in train]
        shuffled = [train[index] for index in most_instructive_first(samples, np.random.default_rng(seed))]
        # Whatever the estimate was, a little extra time is better spent than an image left out.
        outcome = self.cache(shuffled, 0, started + _OVERRUN * seconds, "Features")
        kept = self._kept(shuffled)
        if outcome == "out of time":
            log.warning(
                "there is time for only %d of the %d training images; give more minutes to use all",
                len(kept),
                len(train),
            )
            return kept, val
        rest = (
            "; the rest do not fit the cache and will be computed as needed"
            if outcome == "out of room"
            else ""
        )
        views = (
            min(rule.views, max(budget.epochs // _MIN_EPOCHS_PER_VIEW, 1)) if budget.epochs else rule.views
        )
        for number in range(1, views):
            if outcome == "done" and time.monotonic() < started + seconds:
                outcome = self.cache(kept, number, started + seconds, "Features of augmented views")
        total = sum(self.cached.counts[image] for image in kept)
        note(f"Cached {total} views of {len(kept)} training images{rest}.")
        return train, val

    def refill(self, counts: Mapping[int, int]) -> None:
        """Have as many views of each image as a stopped run had, computing those that the cache has lost."""
        for number in range(max(counts.values(), default=0)):
            self.cache([image for image in counts if counts[image] > number], number, math.inf, "Features")
        self.cached.counts = dict(counts)  # also where there is no room now, since they decide the views

    def cache(self, images: Sequence[int], number: int, deadline: float, description: str) -> Outcome:
        """Cache one more view of each image, until the room or the time runs out."""
        cached = self.cached
        started = time.monotonic()
        done = 0
        keys = [ViewKey(image, number) for image in images if cached.counts.get(image, 0) == number]
        with progress_bar() as bar:
            task = bar.add_task(description, total=1)
            # A run may find its views in a shared cache. Looking takes time too, so it goes a part at a time.
            for start in range(0, len(keys), _KEYS_AT_ONCE):
                part = keys[start : start + _KEYS_AT_ONCE]
                missing = [key for key in part if cached.name(key) not in cached.cache]
                cached.counts |= {key.image: number + 1 for key in set(part) - set(missing)}
                done += len(part) - len(missing)
                for views in self.loader.load(self.loader.plan_by_size(missing)):
                    now = time.monotonic()
                    if now > deadline and done >= MIN_IMAGES:
                        return "out of time"
                    for view in self.loader.computed(views):
                        if view.error:
                            continue
                        if not cached.put(view):
                            return "out of room"
                        cached.counts[view.key.image] = number + 1
                    done += len(views)
                    bar.update(
                        task, completed=max(done / len(keys), (now - started) / max(deadline - started, 1))
                    )
        return "done"

    def _kept(self, images: Sequence[int]) -> list[int]:
        return [image for image in images if self.cached.counts.get(image)]
