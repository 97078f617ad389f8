"""Filling the feature cache before training, as far as its room and the run's time allow."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np

from frcnn.config.recipe import Caching, Recipe
from frcnn.data.dataset import Sample
from frcnn.data.objects import is_ordinary
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.training.budget import MIN_IMAGES, Budget, Clock
from frcnn.training.data.cached_views import CachedViews
from frcnn.training.data.loading import Loader, workers_for
from frcnn.training.data.views import ViewKey
from frcnn.utils.console import log, note, progress_bar

VALIDATION_FRACTION = 0.14
"""The most of the caching time that goes to validation images."""
_MIN_EPOCHS_PER_VIEW = 2
_OVERRUN = 1.25
_KEYS_AT_ONCE = 512
_BACKGROUND_WEIGHT = 0.1  # of the mean, so that some images without objects are drawn too

Outcome = Literal["done", "out of time", "out of room"]


@dataclass(frozen=True)
class CacheWarmer:
    cached: CachedViews
    loader: Loader
    """Gives the pixels of the views that `cached` wraps."""

    def warm(
        self, train: list[int], val: list[int], rule: Caching, budget: Budget, spent: float = 0
    ) -> tuple[list[int], list[int]]:
        """Cache views, and return the training and validation images that there is time to use.

        `spent` is the seconds that went into this before the run was stopped.
        """
        note(f"Computing the backbone's features for {len(train) + len(val)} images.")
        caching = budget.share(rule.time_fraction, spent)
        # Whatever the estimate was, a little extra time is better spent than an image left out.
        overrun = budget.share(_OVERRUN * rule.time_fraction, spent)
        if self.cache(val, 0, caching.share(VALIDATION_FRACTION), "Validation features") == "out of time":
            val = self._kept(val)

        samples = [self.cached.views.samples[image] for image in train]
        rng = np.random.default_rng(self.cached.views.seed)
        shuffled = [train[index] for index in most_instructive_first(samples, rng)]
        outcome = self.cache(shuffled, 0, overrun, "Features")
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
            if outcome == "done" and not caching.is_spent:
                outcome = self.cache(kept, number, caching, "Features of augmented views")
        total = sum(self.cached.counts[image] for image in kept)
        note(f"Cached {total} views of {len(kept)} training images{rest}.")
        return train, val

    def refill(self, counts: Mapping[int, int]) -> None:
        """Have as many views of each image as a stopped run had, computing those that the cache has lost."""
        for number in range(max(counts.values(), default=0)):
            self.cache([image for image in counts if counts[image] > number], number, Budget(), "Features")
        self.cached.counts = dict(counts)  # also where there is no room now, since they decide the views

    def cache(self, images: Sequence[int], number: int, budget: Budget, description: str) -> Outcome:
        """Cache one more view of each image, until the room or the time runs out."""
        cached = self.cached
        clock = Clock(budget)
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
                    if budget.is_spent and done >= MIN_IMAGES:
                        return "out of time"
                    for view in self.loader.computed(views):
                        if view.error:
                            continue
                        if not cached.put(view):
                            return "out of room"
                        cached.counts[view.key.image] = number + 1
                    done += len(views)
                    bar.update(task, completed=max(done / len(keys), clock.progress(0)))
        return "done"

    def _kept(self, images: Sequence[int]) -> list[int]:
        return [image for image in images if self.cached.counts.get(image)]


@contextmanager
def warming(cached: CachedViews, network: Network, runtime: Runtime, recipe: Recipe) -> Iterator[CacheWarmer]:
    with closing(Loader(cached.views, network, runtime, workers_for(recipe, runtime))) as loader:
        yield CacheWarmer(cached, loader)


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
