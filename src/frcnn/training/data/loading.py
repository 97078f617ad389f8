"""From the keys of views to batches on the device, through PyTorch's `DataLoader`."""

import multiprocessing
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from frcnn.config.recipe import Recipe
from frcnn.model.batch import Batch
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.training.data.cached_views import CachedViews
from frcnn.training.data.collation import collate
from frcnn.training.data.views import View, ViewKey, Views
from frcnn.utils.console import log
from frcnn.utils.iteration import read_ahead

Plan = Sequence[Sequence[ViewKey]]
"""The keys of each batch, in order."""

_MAX_WORKERS = 16
_CORES_PER_CPU_WORKER = 4
_PREFETCHED_BATCHES = 2


def workers_for(recipe: Recipe, runtime: Runtime) -> int:
    """By default a GPU gets all the cores but one to feed it. A CPU needs most of them for the network."""
    if recipe.workers is not None:
        return recipe.workers
    # Elsewhere a worker starts by running the user's script again, which breaks one without a main guard.
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 0
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(cores // _CORES_PER_CPU_WORKER if runtime.on_cpu else max(cores - 1, 0), _MAX_WORKERS)


class _CurrentPlan:
    """A batch sampler whose plan can be swapped, so that the same workers serve every epoch."""

    batches: Plan = ()

    def __iter__(self) -> Iterator[list[Any]]:
        return map(list, self.batches)


class Loader:
    """Loads one plan at a time. Its workers start with the first, and stay until it is closed."""

    def __init__(
        self, views: Views | CachedViews, network: Network, runtime: Runtime, workers: int = 0
    ) -> None:
        self.views = views.views if isinstance(views, CachedViews) else views
        self.cached = views if isinstance(views, CachedViews) else None
        self.key = views.key
        self.unreadable: set[int] = set()
        """The images that could not be read when they were last needed."""
        self.network = network
        self.runtime = runtime
        self._plan = _CurrentPlan()
        self._loader = DataLoader(
            views,
            batch_sampler=self._plan,
            num_workers=workers,
            collate_fn=list,
            worker_init_fn=_start_worker,
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            generator=torch.Generator(),  # or it would draw a seed from the caller's
            prefetch_factor=_PREFETCHED_BATCHES if workers else None,
            persistent_workers=workers > 0,
        )

    def close(self) -> None:
        del self._loader  # which stops the workers

    def load(self, plan: Plan) -> Iterator[list[View]]:
        """Each batch's views, which have features if the backbone is frozen and pixels otherwise."""
        for views in self._decoded(plan):
            for view in views:
                self._note_readability(view)
            yield self._with_features(views, self.cached) if self.cached else views

    def batches(self, plan: Plan) -> Iterator[Batch]:
        return (collate(views, self.runtime.device) for views in self.load(plan))

    def plan_by_size(self, keys: Iterable[ViewKey]) -> Plan:
        """Batches for inference. Only views of one size share one, so that no padding changes a result."""
        plan: list[list[ViewKey]] = []
        open_batches: dict[object, list[ViewKey]] = defaultdict(list)
        for key in keys:
            batch = open_batches[size := self.views.rendering(key).transform.size]
            if not batch:
                plan.append(batch)
            batch.append(key)
            if len(batch) == self.runtime.inference_batch_size:
                del open_batches[size]
        return plan

    def computed(self, views: Sequence[View]) -> list[View]:
        """Views of one size, with the backbone's features, and without their pixels if nothing reads them."""
        with torch.no_grad(), self.runtime.autocast():
            maps = self.network.features(collate(views, self.runtime.device))
        levels = [level.permute(0, 2, 3, 1).half().contiguous().cpu().numpy() for level in maps]
        keeps_pixels = self.network.head.reads_pixels
        return [
            replace(
                view, pixels=view.pixels if keeps_pixels else None, features=[level[n] for level in levels]
            )
            for n, view in enumerate(views)
        ]

    def _decoded(self, plan: Plan) -> Iterator[list[View]]:
        self._plan.batches = plan
        if self._loader.num_workers or self.runtime.on_cpu:
            return iter(self._loader)
        return read_ahead(iter(self._loader), _PREFETCHED_BATCHES)

    def _with_features(self, views: list[View], cached: CachedViews) -> list[View]:
        """Compute the features that the cache did not have, and put back those that it had lost."""
        missing = {view.key: view for view in views if view.features is None}
        for keys in self.plan_by_size(missing):
            for view in self.computed([missing[key] for key in keys]):
                missing[view.key] = view
                if cached.is_kept(view.key) and not view.error and cached.name(view.key) not in cached.cache:
                    cached.put(view)
        return [cached.as_asked(missing.get(view.key, view)) for view in views]

    def _note_readability(self, view: View) -> None:
        if not view.error:
            self.unreadable.discard(view.key.image)
        elif view.key.image not in self.unreadable:
            self.unreadable.add(view.key.image)
            log.warning("%s; it is skipped", view.error)


def _start_worker(_: int) -> None:
    # Ctrl-C goes to every process of the terminal, but the workers must last until the loop has saved.
    if sys.platform != "win32":
        os.setsid()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A killed run's worker would wait for ever to hand over its batch, and could keep the folder's lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
