"""A model that learns from the confirmed photos in short rounds, on a frozen backbone's cached features."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from frcnn.config.changes import Changes
from frcnn.config.recipe import Recipe
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.detections import Detections
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.training.budget import Budget
from frcnn.training.data.cache import FeatureCache
from frcnn.training.data.cached_views import CachedViews
from frcnn.training.data.loading import Loader
from frcnn.training.data.views import Views
from frcnn.training.plan.input_size import input_size
from frcnn.training.plan.options import TrainOptions
from frcnn.training.plan.planner import mirroring, pixel_range
from frcnn.training.plan.train_plan import Choice, TrainPlan
from frcnn.training.procedure import Procedure
from frcnn.training.trainer import Hook, State, Trainer
from frcnn.training.validation import predict
from frcnn.utils.console import console, log
from frcnn.utils.errors import ImageError, ModelError, SettingError
from frcnn.weights.model_file import MODEL_NAME, load_model, read_header, save_model
from frcnn.weights.sources import BUILT_IN_PATH
from frcnn.weights.transfer import start_from

VIEWS_PER_ROUND = 32
_IMPLIED = {
    "input.tile": 0,
    "learning_rate": 1e-3,
    "augmentation.mirror_features": True,
    "repeat_factor_threshold": 0,
    "cache.disk_gb": 5,
}
_MAX_SIDE = 644  # a larger input would keep a person waiting for each photo's suggestions
_PLANNED_AT = (4, 16)  # photos. With more, the plan would hardly change
_VISITS_PER_VIEW = 16
_ENOUGH_VISITS = 48


@dataclass
class _AfterEachStep(Hook):
    call: Callable[[], None]

    def after_step(self, trainer: Trainer) -> None:
        self.call()


def quick_input(plan: TrainPlan) -> Choice | None:
    if plan.model.input.long_side <= _MAX_SIDE:
        return None
    return Choice({"input": plan.model.input.with_side(_MAX_SIDE)}, "Someone waits for each photo.")


class Learner:
    """It keeps its weights in `folder`, and goes on from those that it finds there."""

    # These come with the first plan.
    _recipe: Recipe
    _cached: CachedViews
    _loader: Loader
    _is_new: bool
    _backbone_sha256: str

    def __init__(self, folder: Path, features: Path, changes: Changes, runtime: Runtime) -> None:
        self._options = TrainOptions(changes=changes)
        self._runtime = runtime
        self._path = folder / MODEL_NAME
        self._features = features
        self._rng = np.random.default_rng(0)
        self._numbers: dict[int | str, int] = {}  # by each sample's id
        self._samples: dict[int, Sample] = {}
        self._visits = Counter[int]()
        self._planned_for: object = None
        self._network: Network | None = None
        preset = self._options.asked_preset()
        if preset.recipe.trained_stages or preset.needs_paper:
            raise SettingError("the page trains an everyday head on a frozen backbone, and no other design")
        if self._path.exists():
            try:
                self._network = load_model(self._path)
            except ModelError as error:
                log.warning("%s; the model learns afresh", error)
        self.is_restored = self._network is not None

    def take(self, dataset: Dataset, changed: Collection[str]) -> None:
        """Learn from these images from now on. Those whose ids are `changed` have new labels."""
        purpose = dataset.classes, np.searchsorted(_PLANNED_AT, len(dataset), "right")
        self._train = [self._number_of(sample) for sample in dataset.samples]
        self._samples.update(zip(self._train, dataset.samples, strict=True))
        for key in self._numbers.keys() & changed:
            self._visits.pop(self._numbers[key], None)
        if purpose != self._planned_for:
            with console.capture():  # a run's announcements mean nothing to someone who is labelling
                self._plan(dataset)
            self._planned_for = purpose

    @property
    def has_more_to_learn(self) -> bool:
        readable = set(self._train) - self._loader.unreadable
        return any(self._visits[image] < _ENOUGH_VISITS for image in readable)

    def learn(self, after_each_step: Callable[[], None]) -> None:
        """One round. The photos that it has seen least are the likeliest to be in it, and new ones surely."""
        recipe = self._recipe
        visits = np.array([self._visits[image] for image in self._train])
        waits = self._rng.exponential(visits)
        images = [self._train[index] for index in waits.argsort()[: VIEWS_PER_ROUND // 2]]
        for image in images:  # the loader computes a further view when it first comes up
            count = min(1 + self._visits[image] // _VISITS_PER_VIEW, recipe.cache.views)
            self._cached.counts[image] = max(count, self._cached.counts.get(image, 0))
        steps = math.ceil(len(images) / recipe.batch_size)
        budget = Budget(max(round(VIEWS_PER_ROUND / recipe.batch_size / steps), 1))
        # The visits decide which views come up. Without any, the trainer sets up a new network's classes.
        before = Counter[int]() if self._is_new else self._visits.copy()
        self._is_new = False
        state = State(images, self._train, visits=dict(before))
        Trainer(self._loader, recipe, state, budget, [_AfterEachStep(after_each_step)]).run()
        self._visits += Counter(state.visits) - before
        with suppress(OSError):  # the labels are what matters, and the page says if those cannot be saved
            save_model(self._loader.network, self._path, self._backbone_sha256)

    def detect(self, sample: Sample, *, keeps_features: bool) -> Detections:
        image = self._number_of(sample)
        self._samples.setdefault(image, sample)
        if keeps_features:
            self._cached.counts.setdefault(image, 1)
        found, _ = predict(self._detecting, [image])
        if not found:
            raise ImageError(f"{sample.path} cannot be read")
        return found[self._samples[image]]

    def _number_of(self, sample: Sample) -> int:
        return self._numbers.setdefault(sample.id, len(self._numbers))

    def _plan(self, dataset: Dataset) -> None:
        """Make the network for these classes and objects, with all that the last one had learned."""
        plan = TrainPlan.as_asked(dataset, replace(self._options, implied=_IMPLIED), Budget(), self._runtime)
        # The anchors stay, since a few rounds are too few for a pretrained RPN to get used to others.
        plan = plan.after(mirroring, pixel_range, input_size, quick_input)
        network = Procedure().first_network(plan)
        if self._network and self._network.spec.backbone == network.spec.backbone:
            start_from(network, self._network.to(self._runtime.device), "the last round")
        self._network = network
        self._is_new = True
        self._recipe = plan.recipe
        # With this checksum the file leaves the backbone out, and is small enough to write after every round.
        built_in = read_header(BUILT_IN_PATH)
        is_shared = built_in.spec.backbone.weights == network.spec.backbone.weights
        self._backbone_sha256 = built_in.backbone_sha256 if is_shared else ""
        views = Views(self._samples, dataset.classes, network.spec.input, plan.recipe.augmentation)
        self._cached = CachedViews(
            views, FeatureCache(plan.recipe.cache, self._features), network, self._runtime
        )
        self._loader = Loader(self._cached, network, self._runtime)
        self._detecting = Loader(
            self._cached, network, self._runtime
        )  # which may be needed between two steps
