"""Detections for every image from a head that never saw it. All heads share one cache of features."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from frcnn.config.changes import Changes, with_changes
from frcnn.config.presets import DEFAULT_PRESET, preset_named, without_edge_head
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.objects import is_ordinary
from frcnn.inference.detector import in_original
from frcnn.labelling.suspects import MIN_DETECTION_SCORE
from frcnn.model.runtime import Runtime
from frcnn.structures.boxes import MERGING_IOU, Size
from frcnn.structures.instances import ArrayInstances, Instances
from frcnn.structures.tiles import merge
from frcnn.structures.transform import Transform
from frcnn.training.budget import Budget, seconds_for
from frcnn.training.checkpoint import stopping
from frcnn.training.data.cache import FeatureCache
from frcnn.training.data.cached_views import CachedViews
from frcnn.training.data.loading import Loader
from frcnn.training.data.tiling import Tiler
from frcnn.training.data.views import Views
from frcnn.training.data.warming import warming
from frcnn.training.hooks import ProgressBar
from frcnn.training.plan.input_size import input_size
from frcnn.training.plan.options import TrainOptions
from frcnn.training.plan.planner import head, pixel_range
from frcnn.training.plan.train_plan import TrainPlan
from frcnn.training.procedure import Procedure
from frcnn.training.trainer import State, Trainer
from frcnn.training.validation import predict
from frcnn.utils.console import log, note
from frcnn.utils.errors import DatasetError, SettingError
from frcnn.utils.files import DRAFT_PREFIX
from frcnn.utils.iteration import grouped

# Covering every image matters more here than detail does, so the input may shrink further than in training.
# The ranking's odds were fitted to the scores of a head that does not weigh in how sharp a box's edges are.
_DEFAULT = preset_named(DEFAULT_PRESET)
_PRESET = with_changes(_DEFAULT, without_edge_head(_DEFAULT) | {"input.long_side": 392})
MIN_FOLDS = 2
MAX_FOLDS = 5
EPOCHS_PER_HEAD = 8  # until each head gets so many, longer training gains more than a further fold would
_CUTTING_FRACTION = 0.1  # of the time, for tiles
_TIMED_IMAGES = 8
_STEP_PER_PREDICTION = 3  # how much longer it takes to learn from an image than to detect in it
_FEW_STEPS = 50


def held_out_detections(
    dataset: Dataset, changes: Changes, budget: Budget, runtime: Runtime, folder: Path
) -> dict[Sample, ArrayInstances]:
    """Cross-validate on as many of a cleaned dataset's images as there is time for, from the first on."""
    preset = with_changes(_PRESET, changes)
    if preset.recipe.trained_stages or preset.needs_paper:
        raise SettingError(
            "a review trains an everyday head on a frozen backbone; "
            "for another design, train a model and give it with --model"
        )
    options = TrainOptions(DEFAULT_PRESET, changes)
    plan = TrainPlan(options, budget, runtime, preset, dataset, val=dataset.with_samples(()))
    # The caller's random state and gradient mode are its own.
    with _scratch_in(folder) as scratch, torch.random.fork_rng([]), torch.inference_mode(False), stopping():
        return _CrossValidation(plan.after(pixel_range, input_size, head), scratch).run(budget)


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """The features lie beside the results, since the system's temporary folder may be held in memory."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(prefix=DRAFT_PREFIX, dir=folder) as scratch:
            yield Path(scratch)
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()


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


class _CrossValidation:
    """The network sees *inputs*, which are the images themselves or else their tiles."""

    def __init__(self, plan: TrainPlan, scratch: Path) -> None:
        dataset = plan.train
        network = self._network = Procedure().first_network(plan)
        recipe = self._recipe = plan.recipe
        runtime = self._runtime = plan.runtime
        self._tiler = Tiler(network.spec.input, scratch / "tiles") if network.spec.input.tile else None
        # Most tiles without objects are left out of training, but each is searched.
        self._learned = set((self._tiler.tiled(dataset) if self._tiler else dataset).samples)
        self._inputs = dict(enumerate(self._tiler.all_tiles if self._tiler else dataset.samples))
        source_of = self._tiler.source_of if self._tiler else lambda part: part.path
        by_path = grouped((source_of(part), number) for number, part in self._inputs.items())
        self._numbers = {sample: by_path.get(sample.path, []) for sample in dataset.samples}
        views = Views(self._inputs, dataset.classes, network.spec.input, recipe.augmentation)
        cache = FeatureCache(recipe.cache, Path(recipe.cache.folder or scratch / "features"))
        self._cached = CachedViews(views, cache, network, runtime)
        self._loader = Loader(self._cached, network, runtime)
        self._first_weights = {part: deepcopy(part.state_dict()) for part in (network.neck, network.head)}

    def run(self, budget: Budget) -> dict[Sample, ArrayInstances]:
        caching = budget.share(self._recipe.cache.time_fraction)
        covered = self._cache_plain_views(budget, caching)
        if sum(is_ordinary(sample.objects).any() for sample in covered) < MIN_FOLDS:
            raise DatasetError(
                f"cross-validation needs at least {MIN_FOLDS} images with objects, and there are fewer among "
                f"the {len(covered)} that there is time for; label more, give more --minutes, or use --model"
            )
        numbers = self._inputs_of(covered)
        predicting = len(numbers) * self._seconds_to_predict(numbers[:_TIMED_IMAGES])

        def passes() -> float:
            if budget.epochs:
                return budget.epochs
            return (budget.seconds_left() - predicting) / (_STEP_PER_PREDICTION * predicting)

        for view in range(1, self._recipe.cache.views):
            if passes() > (MAX_FOLDS - 1) * EPOCHS_PER_HEAD:
                self._cache(self._learnable(covered), view, caching)
        folds = deal(covered, fold_count(passes(), len(covered)))
        found: dict[Sample, ArrayInstances] = {}
        for index, fold in enumerate(folds):
            held_out = set(fold)
            seconds = budget.seconds_left() / (len(folds) - index) - predicting / len(folds)
            learned = self._learnable([sample for sample in covered if sample not in held_out])
            self._train(learned, Budget(budget.epochs, seconds), f"Head {index + 1} of {len(folds)}")
            for sample in fold:
                if (detections := self._detect(sample)) is not None:
                    found[sample] = detections
        return found

    def _cache_plain_views(self, budget: Budget, caching: Budget) -> list[Sample]:
        """The images whose every input is now cached."""
        numbers = list(self._inputs)
        if self._tiler:
            cut = self._tiler.cut(self._tiler.all_tiles, budget.share(_CUTTING_FRACTION))
            numbers = [number for number in numbers if self._inputs[number] in cut]
        if self._cache(numbers, 0, caching) == "out of room":
            log.warning("the cache of features is full; free some disk space, or raise --set cache.disk_gb")
        return [s for s, own in self._numbers.items() if all(map(self._cached.counts.get, own))]

    def _cache(self, numbers: list[int], view: int, budget: Budget) -> str:
        with warming(self._cached, self._network, self._runtime, self._recipe) as warmer:
            return warmer.cache(numbers, view, budget, "Features")

    def _inputs_of(self, samples: Sequence[Sample]) -> list[int]:
        return [number for sample in samples for number in self._numbers[sample]]

    def _learnable(self, samples: Sequence[Sample]) -> list[int]:
        return [number for number in self._inputs_of(samples) if self._inputs[number] in self._learned]

    def _seconds_to_predict(self, numbers: list[int]) -> float:
        return float(np.median([seconds_for(predict, self._loader, [number]) for number in numbers]))

    def _train(self, numbers: list[int], budget: Budget, name: str) -> None:
        """Train a fresh head on these inputs."""
        for part, weights in self._first_weights.items():
            part.load_state_dict(weights)
        trainer = Trainer(self._loader, self._recipe, State(numbers), budget, [ProgressBar(name)])
        trainer.run()
        note(f"{name} learned for {trainer.epoch:.1f} epochs.")
        steps = math.ceil(sum(trainer.state.visits.values()) / self._recipe.batch_size)
        if steps < _FEW_STEPS and budget.timed:
            log.warning(
                "%s learned for only %d steps, so its suspects mean little; give more --minutes",
                name.lower(),
                steps,
            )

    def _detect(self, sample: Sample) -> ArrayInstances | None:
        """None if the image can no longer be read."""
        numbers = self._numbers[sample]
        by_input = predict(self._loader, numbers)[0]
        if len(by_input) < len(numbers):
            return None
        parts = [
            Instances(found.boxes, found.scores, found.labels)[found.scores >= MIN_DETECTION_SCORE]
            for found in by_input.values()
        ]
        if not self._tiler:
            return parts[0]
        assert sample.size is not None
        tiles = list(map(self._tiler.place_of, by_input))
        in_image = [
            in_original(part, Transform(tile.window, Size(found.width, found.height)), sample.size)
            for part, tile, found in zip(parts, tiles, by_input.values(), strict=True)
        ]
        return merge(tiles, in_image, MERGING_IOU)
