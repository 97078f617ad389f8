"""A run's images on their way to the trainer: tiled, numbered, dealt out to the processes, and cached."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from frcnn.data.dataset import Sample
from frcnn.model.network import Network
from frcnn.training.budget import CLOSING_SECONDS, FOR_CUTTING, Budget
from frcnn.training.checkpoint import Checkpoint
from frcnn.training.data.cache import FeatureCache
from frcnn.training.data.cached_views import CachedViews
from frcnn.training.data.loading import Loader, workers_for
from frcnn.training.data.tiling import Tiler
from frcnn.training.data.transformed_views import TransformedViews
from frcnn.training.data.views import Views
from frcnn.training.data.warming import warming
from frcnn.training.plan.train_plan import TrainPlan
from frcnn.training.run_folder import RunFolder, image_name, root_of
from frcnn.training.trainer import State
from frcnn.training.validation import affordable_validation
from frcnn.utils.console import log, note
from frcnn.utils.errors import DatasetError


class TrainingData:
    """Either `start` or `resume` opens its `loader`."""

    loader: Loader

    def __init__(self, plan: TrainPlan, network: Network, folder: RunFolder) -> None:
        self._plan = plan
        self._network = network
        self._folder = folder
        self._group = plan.runtime.group
        self._exits = ExitStack()
        self._tiler = Tiler(plan.model.input, folder.scratch / "tiles") if plan.model.input.tile else None
        train = self._tiler.tiled(plan.train) if self._tiler else plan.train
        val = self._tiler.tiled(plan.val) if self._tiler else plan.val
        if len(train) < self._group.size:
            raise DatasetError(f"there are fewer training images than the {self._group.size} processes")
        self._samples = dict(enumerate(train.samples + val.samples))
        self._train_count = len(train)
        recipe = plan.recipe
        transform = plan.options.transform
        self._views = (partial(TransformedViews, transform=transform) if transform else Views)(
            self._samples, train.classes, plan.model.input, recipe.augmentation, plan.options.seed
        )
        self._cached: CachedViews | None = None
        if not (recipe.trained_stages or transform):
            cache = FeatureCache(recipe.cache, Path(recipe.cache.folder or folder.scratch / "features"))
            self._cached = CachedViews(self._views, cache, network, plan.runtime)

    def start(self) -> tuple[State, Budget]:
        """Take this process's part of the images, and prepare as many of them as there is time for."""
        budget = self._plan.budget
        group = self._group
        images = list(self._samples)
        self._folder.write_numbering(self._names(self._samples.values()))
        train = self._cut(images[: self._train_count][group.rank :: group.size], budget.share(FOR_CUTTING))
        val = self._cut(images[self._train_count :][group.rank :: group.size], budget.share(FOR_CUTTING))
        if self._cached:
            with warming(self._cached, self._network, self._plan.runtime, self._plan.recipe) as warmer:
                train, val = warmer.warm(
                    train, val, self._plan.recipe.cache, budget, self._plan.seconds_before_a_stop
                )
        self._open_loader(train)
        val, seconds = affordable_validation(self.loader, val, budget)

        validated = [str(self._samples[image].path) for part in group.all_gather(val) for image in part]
        if len(validated) < (available := len(images) - self._train_count):
            note(f"To save time, validation uses {len(validated)} of its {available} images.")
        self._folder.update_settings(
            training_images=sum(group.all_gather(len(train))), validation_images=validated
        )
        view_counts = self._cached.counts if self._cached else {}
        return State(train, val, view_counts, reserve=seconds + CLOSING_SECONDS), budget

    def resume(self, checkpoint: Checkpoint) -> tuple[State, Budget]:
        """Give the images the numbers that they had, and leave out of the state those that have been lost."""
        state = checkpoint.states[self._group.rank]
        # Taken now, since whatever must be cached again was paid for once already.
        elapsed = state.seconds + self._plan.budget.elapsed()
        names = self._folder.numbering(default=self._names(self._samples.values()))
        present = self._tiler.all_tiles if self._tiler else list(self._samples.values())
        by_name = dict(zip(self._names(present), present, strict=True))
        self._samples.clear()
        self._samples.update({number: by_name[name] for number, name in enumerate(names) if name in by_name})
        wanted = len(state.train) + len(state.val)
        state.train = self._cut([image for image in state.train if image in self._samples], Budget())
        state.val = self._cut([image for image in state.val if image in self._samples], Budget())
        if 2 * (len(state.train) + len(state.val)) < wanted or not state.train:
            raise DatasetError("most of the run's images can no longer be read; restore them, and try again")
        if self._cached:
            with warming(self._cached, self._network, self._plan.runtime, self._plan.recipe) as warmer:
                warmer.refill({image: state.view_counts.get(image, 0) for image in state.train + state.val})
        self._open_loader(state.train)
        note(
            f"Going on from step {state.steps} of epoch {state.epochs + 1}, "
            f"at {state.progress:.0%} of the learning rate's schedule."
        )
        return state, self._plan.budget.with_elapsed(elapsed)

    def files_used(self, state: State) -> tuple[list[Path], list[Path]]:
        """The files of the images that any process learns from, and of those that are held out."""
        held_out = {*self._files_of(state.val), *(sample.path for sample in self._plan.val.samples)}
        return self._files_of(state.train), list(held_out)

    def close(self) -> None:
        self._exits.close()

    def _files_of(self, images: list[int]) -> list[Path]:
        samples = [self._samples[image] for image in images]
        paths = [self._tiler.source_of(sample) if self._tiler else sample.path for sample in samples]
        return list({path for part in self._group.all_gather(paths) for path in part})

    def _open_loader(self, train: list[int]) -> None:
        plan = self._plan
        # Cached features are quicker to read than to pass between processes.
        needs_none = plan.recipe.workers is None and self._cached and all(map(self._cached.counts.get, train))
        workers = 0 if needs_none else workers_for(plan.recipe, plan.runtime)
        loader = Loader(self._cached or self._views, self._network, plan.runtime, workers)
        self.loader = self._exits.enter_context(closing(loader))

    def _cut(self, images: list[int], budget: Budget) -> list[int]:
        """The images whose files are there, which for tiles means those that there is time to cut."""
        if not self._tiler:
            return images
        cut = self._tiler.cut([self._samples[image] for image in images], budget)
        if len(cut) < len(images):
            log.warning(
                "only %d of %d tiles were cut; with more minutes, more would be used", len(cut), len(images)
            )
        return [image for image in images if self._samples[image] in cut]

    def _names(self, samples: Iterable[Sample]) -> list[str]:
        root = root_of(self._plan.train)
        return [sample.path.name if self._tiler else image_name(sample, root) for sample in samples]
