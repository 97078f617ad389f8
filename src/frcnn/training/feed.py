"""A run's images on their way to the loop: tiled, numbered, dealt out to the processes, and cached."""

import math
import time
from contextlib import closing
from pathlib import Path

from frcnn.config.recipe import Recipe
from frcnn.data.dataset import Dataset, Sample
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.training.checkpoint import State
from frcnn.training.data.cache import FeatureCache
from frcnn.training.data.cached_views import CachedViews
from frcnn.training.data.loading import Loader, default_workers
from frcnn.training.data.tiling import Tiler
from frcnn.training.data.views import Views
from frcnn.training.data.warming import CacheWarmer
from frcnn.training.run_folder import RunFolder, image_name, root_of
from frcnn.training.schedule import Budget
from frcnn.utils.console import log, note
from frcnn.utils.errors import DatasetError

_CUTTING_FRACTION = 0.05  # of a timed run, for the tiles of each split


class Feed:
    def __init__(
        self,
        network: Network,
        runtime: Runtime,
        recipe: Recipe,
        seed: int,
        folder: RunFolder,
        train: Dataset,
        val: Dataset,
    ) -> None:
        self._network = network
        self._runtime = runtime
        self._recipe = recipe
        self._folder = folder
        self._workers = default_workers(runtime) if recipe.workers is None else recipe.workers
        self._tiler = Tiler(network.spec.input, folder.scratch / "tiles") if network.spec.input.tile else None
        self._loader: Loader | None = None
        self._root = root_of(train)
        self._held_out = [sample.path for sample in val.samples]
        if self._tiler:
            train = self._tiler.tiled(train)
            val = self._tiler.tiled(val)
        if len(train) < runtime.group.size:
            raise DatasetError(f"there are fewer training images than the {runtime.group.size} processes")
        self._samples = dict(enumerate(train.samples + val.samples))
        self._train_count = len(train)
        self._views = Views(self._samples, train.classes, network.spec.input, recipe.augmentation, seed)
        self._cached: CachedViews | None = None
        if not recipe.trained_stages:
            cache = FeatureCache(recipe.cache, Path(recipe.cache.folder or folder.scratch / "features"))
            self._cached = CachedViews(self._views, cache, network, runtime)

    def start(self, budget: Budget) -> tuple[State, Loader]:
        """Take this process's part of the images, and prepare as many of them as there is time for."""
        group = self._runtime.group
        images = list(self._samples)
        group.from_rank_zero(
            lambda: self._folder.write_numbering(list(map(self._name, self._samples.values())))
        )
        train = images[: self._train_count][group.rank :: group.size]
        val = images[self._train_count :][group.rank :: group.size]
        train, val = (self._cut(part, _CUTTING_FRACTION * budget.seconds_left()) for part in (train, val))
        if self._cached:
            with closing(Loader(self._views, self._network, self._runtime, self._workers)) as loader:
                warmer = CacheWarmer(self._cached, loader)
                train, val = warmer.warm(train, val, self._recipe.cache, budget, self._views.seed)
        state = State(train, val, self._cached.counts if self._cached else {})
        return state, self._open_loader(state)

    def resume(self, state: State) -> Loader:
        """Give the images the numbers that they had, and leave out of `state` those that have been lost."""
        group = self._runtime.group
        names = group.from_rank_zero(self._folder.read_numbering)
        if names is None:  # as in format 1, whose images still have the same order
            names = list(map(self._name, self._samples.values()))
            group.from_rank_zero(lambda: self._folder.write_numbering(names))
        present = self._tiler.all_tiles if self._tiler else self._samples.values()
        by_name = {self._name(sample): sample for sample in present}
        self._samples.clear()
        self._samples.update({number: by_name[name] for number, name in enumerate(names) if name in by_name})
        wanted = len(state.train) + len(state.val)
        state.train, state.val = (
            self._cut([image for image in part if image in self._samples], math.inf)
            for part in (state.train, state.val)
        )
        if 2 * (len(state.train) + len(state.val)) < wanted or not state.train:
            raise DatasetError("most of the run's images can no longer be read; restore them, and try again")
        if self._cached:
            with closing(Loader(self._views, self._network, self._runtime, self._workers)) as loader:
                counts = {image: state.view_counts.get(image, 0) for image in state.train + state.val}
                CacheWarmer(self._cached, loader).refill(counts)
        return self._open_loader(state)

    def images_used(self, state: State) -> dict[str, object]:
        """What the run's settings record of its images."""
        group = self._runtime.group
        available = len(self._samples) - self._train_count
        validated = [str(self._samples[image].path) for part in group.all_gather(state.val) for image in part]
        if len(validated) < available:
            note(f"To save time, validation uses {len(validated)} of its {available} images.")
        return {"training_images": sum(group.all_gather(len(state.train))), "validation_images": validated}

    def files_used(self, state: State) -> tuple[list[Path], list[Path]]:
        """The files of the images that any process learns from, and of those that are held out."""
        # If an image is lost while a run stands, others are dealt out to be held out than those of `state`.
        return self._files_of(state.train), list({*self._files_of(state.val), *self._held_out})

    def close(self) -> None:
        if self._loader:
            self._loader.close()

    def _files_of(self, images: list[int]) -> list[Path]:
        samples = [self._samples[image] for image in images]
        paths = [self._tiler.source_of(sample) if self._tiler else sample.path for sample in samples]
        return list({path for part in self._runtime.group.all_gather(paths) for path in part})

    def _open_loader(self, state: State) -> Loader:
        # Cached features are quicker to read than to pass between processes.
        all_cached = self._cached and all(self._cached.counts.get(image) for image in state.train)
        workers = 0 if all_cached and self._recipe.workers is None else self._workers
        self._loader = Loader(self._cached or self._views, self._network, self._runtime, workers)
        return self._loader

    def _cut(self, images: list[int], seconds: float) -> list[int]:
        """The images whose files are there, which for tiles means those that there is time to cut."""
        if not self._tiler:
            return images
        cut = self._tiler.cut([self._samples[image] for image in images], time.monotonic() + seconds)
        if len(cut) < len(images):
            log.warning(
                "only %d of %d tiles were cut; with more minutes, more would be used", len(cut), len(images)
            )
        return [image for image in images if self._samples[image] in cut]

    def _name(self, sample: Sample) -> str:
        return sample.path.name if self._tiler else image_name(sample, self._root)
